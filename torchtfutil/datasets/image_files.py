"""A folder or zip of image files."""

import re
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image

from torchtfutil.base import picture_reader
from torchtfutil.base.errors import Error, listing
from torchtfutil.datasets import file_labels
from torchtfutil.datasets.file_trees import Archive, Folder, composed, ungarbled
from torchtfutil.datasets.fitting import Shape


class ImageFiles:
    def __init__(self, path: Path, wanted: Shape | None = None) -> None:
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

    def __len__(self) -> int:
        return len(self.names)

    def name(self, row: int) -> str:
        return composed(self.names[row])

    def header(self, row: int) -> picture_reader.Header:
        name = self.names[row]
        return picture_reader.header(self.path / name, partial(self._tree.open, name))

    def picture(self, row: int, keeps_alpha: bool = False) -> Image.Image:
        name = self.names[row]
        with self._tree.reading():
            return picture_reader.read(
                self.path / name, keeps_alpha, partial(self._tree.open, name)
            )

    def shapes(self, rows: np.ndarray) -> dict[Shape, str]:
        """All count as RGB unless all are grey. It decodes only where a header leaves doubt."""
        headers = {row: self.header(row) for row in rows}
        channels = 1 if all(each.is_grey for each in headers.values()) else 3
        width, height = self.picture(rows[0]).size
        shapes: dict[Shape, str] = {}
        for row, each in headers.items():
            # `header` misses a rotation tag that comes after the pixels.
            may_turn = width != height and each.size == (height, width) and len(shapes) < 2
            size = self.picture(row).size if may_turn else each.size
            shapes.setdefault((channels, size[1], size[0]), self.names[row])
        return shapes

    def nearest_to(self, shape: Shape) -> Self:
        return self

    def stamp(self, rows: np.ndarray) -> Any:
        return [(self.names[row], self._tree.stamp(self.names[row])) for row in rows]

    def stored_bytes(self, rows: np.ndarray) -> int:
        return sum(self._tree.stamp(self.names[row])[0] for row in rows)

    def labels(self) -> np.ndarray | None:
        labels = file_labels.listed_labels(self._tree, self.names)
        if labels is None:
            labels, self.class_names = file_labels.folder_labels(self._tree, self.names)
        return labels

    def numbered_as(self, classes: list[str], labels: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Renumbers the `labels` of `rows` for a run whose classes had the order of `classes`."""
        numbers = {ungarbled(name): number for number, name in enumerate(classes)}
        folders, _ = file_labels.sub_folders(self.names)
        before = np.array([numbers.get(ungarbled(each), -1) for each in folders])[rows]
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
        if changed := [self.names[row] for row in rows[(before >= 0) & (before != now)]]:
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
