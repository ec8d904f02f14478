"""A folder or zip of image files."""

import re
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from torchtfutil.base import picture_reader
from torchtfutil.base.errors import Error, listing
from torchtfutil.datasets import file_labels
from torchtfutil.datasets.file_trees import Archive, Folder, composed, ungarbled


class ImageFiles:
    """Checks every header up front. It decodes an image then only if its header leaves doubt."""

    def __init__(self, path: Path, wanted: tuple[int, ...] | None) -> None:
        self.path = path
        self.class_names: list[str] = []  # set by `labels`, if it numbers named sub-folders
        self._tree = Folder(path) if path.is_dir() else Archive(path)
        files = sorted(self._tree.names, key=lambda name: (composed(name), name))
        self.names = [
            n for n in files if picture_reader.is_picture(n) and not picture_reader.is_hidden(n)
        ]
        others = [n for n in {*files} - {*self.names} if not file_labels.is_label_file(n)]
        picture_reader.name_left_out(path, others)
        if not self.names:
            raise Error(f"{path} holds no images (PNG, JPEG and the like). Check the path.")
        headers = {
            name: picture_reader.header(path / name, partial(self._tree.open, name))
            for name in self.names
        }
        picture_reader.name_lost_frames({path / name: each for name, each in headers.items()})
        channels = 1 if all(each.is_grey for each in headers.values()) else 3
        self.shape = wanted or (channels, *self._picture(self.names[0]).size[::-1])
        if self.shape[0] not in (1, 3, 4):
            raise Error(
                f"Image files cannot give the network's {self.shape[0]} channels; use .npy."
            )
        self._check_sizes(headers, "the network" if wanted else self.names[0])
        for index, each in enumerate(headers.values()):
            if each.may_be_refused or (self.shape[0] == 1 and not each.is_grey):
                self.read(index)

    def __len__(self) -> int:
        return len(self.names)

    def read(self, index: int) -> np.ndarray:
        name, (channels, height, width) = self.names[index], self.shape
        image = self._picture(name, keeps_alpha=channels == 4)
        if image.size != (width, height):
            raise Error(
                f"{self.path / name} is now {image.width}x{image.height}, but the images must be "
                f"{width}x{height}. Resize or crop it."
            )
        if channels == 1 and picture_reader.has_colour(image):
            raise Error(
                f"{self.path / name} is in colour, but the network has 1 channel. Convert the "
                "images to grey."
            )
        return np.asarray(image).transpose(2, 0, 1)[:channels]

    def labels(self) -> np.ndarray | None:
        labels = file_labels.listed_labels(self._tree, self.names)
        if labels is None:
            labels, self.class_names = file_labels.folder_labels(self._tree, self.names)
        return labels

    def numbered_as(self, classes: list[str], labels: np.ndarray) -> np.ndarray:
        """Renumbers `labels` for a resumed run, whose sub-folders had the order of `classes`."""
        numbers = {ungarbled(name): number for number, name in enumerate(classes)}
        folders, _ = file_labels.sub_folders(self.names)
        before = np.array([numbers.get(ungarbled(each), -1) for each in folders])
        if self.class_names:
            if sorted(map(ungarbled, self.class_names)) != sorted(numbers):
                raise Error(
                    f"The run's classes were {listing(numbers)}, but are now "
                    f"{listing(self.class_names)}, which would number them anew. Restore the "
                    "sub-folders."
                )
            self.class_names = list(numbers)
            return before
        now = labels.argmax(1) if labels.ndim == 2 and labels.shape[1] > 1 else labels.ravel()
        if changed := [self.names[i] for i in np.flatnonzero((before >= 0) & (before != now))]:
            raise Error(
                f"The run's classes were the sub-folders {listing(numbers)}, but "
                f"{file_labels.LABEL_FILE} gives other labels to {listing(changed, 3)}. Remove "
                "that file to go on, or give the snapshot to --fine-tune for a new run."
            )
        return labels

    def require_one_order(self) -> None:
        """Refuses names whose order is ambiguous, since --labels goes by position."""
        padded = [re.sub(r"\d+", lambda number: number[0].zfill(20), name) for name in self.names]
        if self.names != sorted(self.names):
            raise Error(
                f"The files of {self.path} sort differently as macOS and as others store accents, "
                f"so the order of --labels is unclear. Use {file_labels.LABEL_FILE}."
            )
        if padded != sorted(padded):
            raise Error(
                f"The files of {self.path} sort differently as text and by number (10 and 2), so "
                f"the order of --labels is unclear. Pad them with zeros, or use "
                f"{file_labels.LABEL_FILE}."
            )

    def _picture(self, name: str, keeps_alpha: bool = False) -> Image.Image:
        with self._tree.reading():
            return picture_reader.read(
                self.path / name, keeps_alpha, partial(self._tree.open, name)
            )

    def _check_sizes(self, headers: dict[str, picture_reader.Header], basis: str) -> None:
        _, height, width = self.shape
        odd = []
        for name, each in headers.items():
            # `header` misses a rotation tag that comes after the pixels.
            may_turn = width != height and each.size == (height, width)
            size = self._picture(name).size if may_turn else each.size
            if size != (width, height):
                odd.append(f"{name} is {size[0]}x{size[1]}")
        if odd:
            raise Error(
                f"The images in {self.path} must be {width}x{height} to fit {basis}, but "
                f"{listing(odd, 3)}. Resize or crop them."
            )
