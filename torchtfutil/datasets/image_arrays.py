"""Images that are stored as arrays: .npy, .npz, and the TFRecord sets of `dataset_tool.py`."""

import copy
import math
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Self

import numpy as np

from torchtfutil.base.errors import Error, listing
from torchtfutil.compat.formats.file_kinds import Kind, identify
from torchtfutil.compat.formats.tfrecords import RecordFile
from torchtfutil.datasets.file_trees import Archive, WatchedFile
from torchtfutil.datasets.fitting import Shape

_IMAGE_KEYS = ("images", "x", "x_train", "data")
_LABEL_KEYS = ("labels", "y", "y_train")


class _Arrays:
    """Images that are stored with one shape, in one file."""

    shape: Shape
    _file: WatchedFile

    def name(self, row: int) -> str:
        return f"image {row}"

    def shapes(self, rows: np.ndarray) -> dict[Shape, str]:
        return {self.shape: self.name(rows[0])}

    def stamp(self, rows: np.ndarray) -> Any:
        return self._file.stamp, self.shape

    def stored_bytes(self, rows: np.ndarray) -> int:
        return len(rows) * math.prod(self.shape)


class NumpyImages(_Arrays):
    """Reads one image at a time. Only a private copy of a file is read through a mapping, since
    a mapped file that shrinks kills the process.
    """

    def __init__(self, path: Path, wanted: Shape | None) -> None:
        self.path, self._file = path, WatchedFile(path)
        self._archive = None if identify(path).kind is Kind.NPY else Archive(path)
        images = _mapped(path, path) if self._archive is None else self._unpack(self._archive)
        self._is_copy = self._archive is not None
        if not self._is_copy and not images.flags.c_contiguous:  # Fortran order is slow to read
            with path.open("rb") as file:
                images, self._is_copy = _mapped_copy(file, path), True
        if images.dtype.kind not in "iu" or images.ndim not in (3, 4):
            raise Error(
                f"{path} holds {images.dtype} values of shape {list(images.shape)}. Store images "
                "as uint8 from 0 to 255: [count, height, width], with any channels second or last."
            )
        self._images = images
        rows = map(self._stored, range(len(images))) if images.dtype != np.uint8 else ()
        if any((row != row.astype(np.uint8)).any() for row in rows):
            raise Error(f"{path} has pixels outside 0 to 255. Scale them, and store them as uint8.")
        self._choose_axes(wanted)

    def __len__(self) -> int:
        return len(self._images)

    def picture(self, row: int, keeps_alpha: bool = False) -> np.ndarray:
        return np.array(np.atleast_3d(self._stored(row)).transpose(self._axes), np.uint8)

    def nearest_to(self, shape: Shape) -> Self:
        twin = copy.copy(self)
        twin._choose_axes(shape)
        return twin

    def labels(self) -> np.ndarray | None:
        if self._archive is None:
            return None
        names = _with_keys(self._archive, _LABEL_KEYS)
        if _with_keys(self._archive, ("x_train",)):  # `y` may be the labels before a split
            names = _with_keys(self._archive, ("y_train",)) or names
        found = [read_array(self.path / name, self._archive.open(name)) for name in names]
        if not all(np.array_equal(each, found[0]) for each in found[1:]):
            raise Error(f"{self.path} has different labels in {listing(names)}. Keep one of them.")
        return found[0] if found else None

    def _choose_axes(self, wanted: Shape | None) -> None:
        sizes = (*self._images.shape[1:], 1)[:3]
        layouts = [(2, 0, 1)] if self._images.ndim == 3 else [(0, 1, 2), (2, 0, 1)]
        shapes = {axes: tuple(sizes[axis] for axis in axes) for axes in layouts}
        fitting = [axes for axes in layouts if shapes[axes] == wanted]
        counts = (3, 1, 4, *(wanted or ())[:1])
        plausible = [axes for count in counts for axes in layouts if shapes[axes][0] == count]
        self._axes = (fitting or plausible or layouts)[0]
        self.shape = shapes[self._axes]

    def _stored(self, index: int) -> np.ndarray:
        images = self._images
        with self._file.reading():
            if self._is_copy:
                return images[index]
            count = math.prod(images.shape[1:])
            start = images.offset + index * count * images.itemsize
            return np.fromfile(self.path, images.dtype, count, "", start).reshape(images.shape[1:])

    def _unpack(self, archive: Archive) -> np.memmap:
        names = _with_keys(archive, _IMAGE_KEYS) or archive.names
        if len(names) != 1:
            raise Error(
                f"{self.path} holds {listing(map(_key, archive.names)) or 'nothing'}. Store the "
                "images under the key 'images', and any labels under 'labels'."
            )
        with archive.open(names[0]) as file:
            return _mapped_copy(file, self.path)


class RecordImages(_Arrays):
    """A set has one file for each resolution; the one that fits is used, or else the largest."""

    def __init__(self, path: Path, wanted: Shape | None, height: int | None = None) -> None:
        self.path = path
        files = record_files(path) if path.is_dir() else [path]
        heads = [head for file in files if len(head := RecordFile(file, limit=1))]
        shapes = {head.path: _image(head, 0).shape for head in heads}
        if not shapes:
            raise Error(f"{path} holds no records. Make the set again.")
        if height is not None:
            heights = listing(map(str, sorted({shape[1] for shape in shapes.values()})))
            if not (shapes := {file: x for file, x in shapes.items() if x[1] == height}):
                raise Error(f"{path} has no images of resolution {height}, only of {heights}.")
        self.shape = (
            wanted if wanted and wanted in shapes.values() else max(shapes.values(), key=math.prod)
        )
        chosen = [file for file, shape in shapes.items() if shape == self.shape]
        if len(chosen) > 1:
            names = listing(file.name for file in chosen)
            raise Error(f"{path} has several files of the same resolution ({names}). Name one.")
        self._file, self._records = WatchedFile(chosen[0]), RecordFile(chosen[0])

    def __len__(self) -> int:
        return len(self._records)

    def picture(self, row: int, keeps_alpha: bool = False) -> np.ndarray:
        with self._file.reading():
            return _image(self._records, row)

    def nearest_to(self, shape: Shape) -> "RecordImages":
        other = self if shape == self.shape else RecordImages(self.path, shape)
        return other if len(other) == len(self) else self

    def read(self, index: int) -> np.ndarray:
        """For a set that is not fitted."""
        if (image := self.picture(index)).shape != self.shape:
            raise Error(
                f"Record {index} of {self._records.path} has shape {list(image.shape)}, but the "
                f"first has {list(self.shape)}. Make the set again from images of one size."
            )
        return image

    def labels(self) -> np.ndarray | None:
        """From the .labels file named like the set, or any such file if the folder has one set."""
        folder, name = self._records.path.parent, _set_name(self._records.path)
        found = sorted(each for each in folder.glob("[!.]*") if each.suffix.lower() == ".labels")
        own = [each for each in found if _set_name(each) == name]
        if not own and {*map(_set_name, record_files(folder))} <= {name}:
            own = found
        if len(own) > 1:
            raise Error(
                f"{folder} has several files of labels ({listing(each.name for each in own)}). "
                "Name one with --labels."
            )
        return read_array(own[0]) if own else None


def record_files(folder: Path) -> list[Path]:
    return sorted(each for each in folder.iterdir() if is_record_file(each) and each.name[0] != ".")


def is_record_file(path: Path) -> bool:
    return path.suffix.lower() in (".tfrecords", ".tfrecord")


def read_array(path: Path, opened: IO[bytes] | None = None) -> np.ndarray:
    """Reads it all into memory, so that the file may change afterwards."""
    with _as_array(path), opened or path.open("rb") as file:
        return np.lib.format.read_array(file)


def _mapped(path: Path, title: Path) -> np.memmap:
    with _as_array(title):
        return np.lib.format.open_memmap(path, "r")


def _mapped_copy(source: IO[bytes], title: Path) -> np.memmap:
    # An open mapping outlives its file's name, except on Windows.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, _as_array(title):
        path = Path(folder, "images.npy")
        with path.open("wb") as target:
            shutil.copyfileobj(source, target)
        return _mapped(path, title)


@contextmanager
def _as_array(title: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Error(f"Cannot read {title}: {error.strerror or error}.") from error
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise Error(
            f"Cannot read {title} as a NumPy array ({error}). Write it with np.save."
        ) from error


def _key(name: str) -> str:
    return name.removesuffix(".npy").lower()


def _with_keys(archive: Archive, keys: tuple[str, ...]) -> list[str]:
    return [name for name in archive.names if _key(name) in keys]


def _set_name(file: Path) -> str:
    """`dataset_tool.py` writes NAME-r05.tfrecords and NAME-rxx.labels."""
    return re.sub(r"-r(\d+|xx)$", "", file.stem)


def _image(records: RecordFile, index: int) -> np.ndarray:
    features = records.features(index)
    try:
        channels, height, width = features["shape"]
        return np.frombuffer(features["data"][0], np.uint8).reshape(channels, height, width)
    except (KeyError, IndexError, ValueError, TypeError) as error:
        raise Error(
            f"Record {index} of {records.path} is not as dataset_tool.py writes them, with a "
            f"'shape' of three numbers and as many bytes of 'data'. It has {listing(features)}."
        ) from error
