"""A folder or zip of image files."""

import json
import os
import re
import unicodedata
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from torchtfutil.errors import Error, listing, warn

EXTENSIONS = (
    *(".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif"),
    *(".tif", ".tiff", ".webp", ".ppm", ".pgm", ".avif"),
)
_UNREADABLE_EXTENSIONS = (".heic", ".heif", ".jxl", ".psd", ".svg", ".dng", ".cr2", ".nef")
_GREY_MODES = ("1", "L", "LA", "I", "I;16", "I;16B", "I;16L", "F")
_LABEL_FILE = "dataset.json"


class ImageFiles:
    """Only headers are read up front, unless colour has to be ruled out."""

    def __init__(self, path: Path, wanted: tuple[int, ...] | None) -> None:
        self.path = path
        self.class_names: list[str] = []  # set by `labels`, if it numbers named sub-folders
        self._zip = None if path.is_dir() else zipfile.ZipFile(path)
        self._files = sorted(filter(_is_visible, self._list()))
        self.names = [name for name in self._files if name.lower().endswith(EXTENSIONS)]
        if others := [n for n in self._files if n.lower().endswith(_UNREADABLE_EXTENSIONS)]:
            warn(f"Left out of {path}, as their format cannot be read: {listing(others, 3)}.")
        if not self.names:
            raise Error(f"{path} holds no images ({listing(EXTENSIONS, 4)}). Check the path.")
        sizes, modes = zip(*map(self._header, self.names), strict=True)
        channels = 1 if set(modes) <= set(_GREY_MODES) else 3
        self.shape = wanted or (channels, *sizes[0])
        if self.shape[0] not in (1, 3, 4):
            raise Error(
                f"Image files cannot give the network's {self.shape[0]} channels; use .npy."
            )
        if odd := [(n, s) for n, s in zip(self.names, sizes, strict=True) if s != self.shape[1:]]:
            found = listing((f"{name} is {width}x{height}" for name, (height, width) in odd), 3)
            basis = "the network" if wanted else self.names[0]
            raise Error(
                f"The images in {path} must be {self.shape[2]}x{self.shape[1]} to fit {basis}, but "
                f"{found}. Resize or crop them."
            )
        if self.shape[0] == 1:
            for index in (i for i, mode in enumerate(modes) if mode not in _GREY_MODES):
                self.read(index)

    def __len__(self) -> int:
        return len(self.names)

    def read(self, index: int) -> np.ndarray:
        name, channels = self.names[index], self.shape[0]
        with self._opened(name) as stored:
            pixels = np.asarray(upright(stored, channels == 4)).transpose(2, 0, 1)
        if channels == 1 and (pixels != pixels[0]).any():
            raise Error(
                f"{self.path / name} is in colour, but the network has 1 channel. Convert the "
                "images to grey."
            )
        return pixels[:channels]

    def labels(self) -> np.ndarray | None:
        """From `dataset.json`, or else each image's sub-folder as its class."""
        listed = [name for name in self._files if PurePosixPath(name).name == _LABEL_FILE]
        if listed and (labels := self._listed_labels(min(listed, key=len))) is not None:
            return labels
        depth = len(PurePosixPath(os.path.commonpath(self.names)).parts)
        inner = [PurePosixPath(name).parts[depth:] for name in self.names]
        if any(len(parts) < 2 for parts in inner):
            return None
        folders = [parts[0] for parts in inner]
        if all(folder.isascii() and folder.isdigit() for folder in folders):
            return np.array(list(map(int, folders)))
        self.class_names = sorted(set(folders))
        return np.searchsorted(self.class_names, folders)

    def require_one_order(self) -> None:
        """For labels that go by position."""
        padded = [re.sub(r"\d+", lambda number: number[0].zfill(20), name) for name in self.names]
        if padded != sorted(padded):
            raise Error(
                f"The files of {self.path} sort differently as text and by number (10 and 2), so "
                f"the order of --labels is unclear. Pad them with zeros, or use {_LABEL_FILE}."
            )

    def _listed_labels(self, file_name: str) -> np.ndarray | None:
        root, where = PurePosixPath(file_name).parent, self.path / file_name
        try:
            with self._open(file_name) as file:
                pairs = json.loads(file.read())["labels"]
            if pairs is None:
                return None
            table = {_normal(str(root / k.replace("\\", "/"))): v for k, v in dict(pairs).items()}
            if missing := [name for name in self.names if _normal(name) not in table]:
                raise Error(f"{where} has no label for {listing(missing, 3)}. Add or remove them.")
            return np.array([table[_normal(name)] for name in self.names])
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise Error(
                f'{where} must read {{"labels": [["file.png", label], ...]}}, with labels of one '
                f"width ({type(error).__name__}: {error})."
            ) from error

    def _list(self) -> list[str]:
        if self._zip is not None:
            return [each.filename for each in self._zip.infolist() if not each.is_dir()]
        walk = os.walk(self.path, followlinks=True)
        found = (Path(folder, name) for folder, _, names in walk for name in names)
        return [each.relative_to(self.path).as_posix() for each in found]

    def _open(self, name: str) -> IO[bytes]:
        return (self.path / name).open("rb") if self._zip is None else self._zip.open(name)

    @contextmanager
    def _opened(self, name: str) -> Iterator[Any]:
        try:
            with self._open(name) as file, Image.open(file) as image:
                yield image
        except Exception as error:  # decoders raise errors of many kinds
            reason = "it is no image" if isinstance(error, Image.UnidentifiedImageError) else error
            raise Error(
                f"Cannot read {self.path / name}: {reason}. Replace or remove it."
            ) from error

    def _header(self, name: str) -> tuple[tuple[int, int], str]:
        with self._opened(name) as image:
            if image.mode == "F":
                raise ValueError("its pixels are floats of unknown range")
            tags = image.getexif() if _is_photograph(image) else {}
            is_turned = tags.get(ExifTags.Base.Orientation, 1) in (5, 6, 7, 8)
            return image.size if is_turned else image.size[::-1], image.mode


def upright(stored: Any, keeps_alpha: bool) -> Image.Image:
    """In 8 bits, as RGBA or as RGB over white."""
    image = ImageOps.exif_transpose(stored) if _is_photograph(stored) else stored
    if image.mode.startswith("I"):  # 16 bits, which Pillow would clip
        image = Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8))
    if image.has_transparency_data and not keeps_alpha:  # what it hides is often garbage
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGBA" if keeps_alpha else "RGB")


def _is_photograph(image: Any) -> bool:
    """These store their rotation as a tag. Pillow applies a TIFF's by itself."""
    return image.format in ("JPEG", "MPO", "WEBP", "AVIF")


def _is_visible(name: str) -> bool:
    parts = PurePosixPath(name).parts
    return not any(part.startswith(".") or part == "__MACOSX" for part in parts)


def _normal(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS stores accents decomposed
