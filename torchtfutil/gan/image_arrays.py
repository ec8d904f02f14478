"""Images that are stored as arrays: .npy, .npz, and the TFRecord sets of `dataset_tool.py`."""

import math
import shutil
import tempfile
import zipfile
from pathlib import Path

import numpy as np

from torchtfutil.compat.tfrecords import RecordFile
from torchtfutil.errors import Error, listing

_IMAGE_KEYS = ("images", "x", "x_train", "data")
_LABEL_KEYS = ("labels", "y", "y_train")


class NumpyImages:
    """Memory-mapped. The images of an .npz are unpacked to a temporary file for that."""

    def __init__(self, path: Path, wanted: tuple[int, ...] | None) -> None:
        self.path, self._labels = path, None
        images = self._unpack() if zipfile.is_zipfile(path) else read_array(path)
        if images.dtype.kind not in "iu" or images.ndim not in (3, 4):
            raise Error(
                f"{path} holds {images.dtype} values of shape {list(images.shape)}. Store images "
                "as uint8 from 0 to 255: [count, height, width], with any channels second or last."
            )
        if images.dtype != np.uint8 and images.size and not 0 <= images.min() <= images.max() < 256:
            raise Error(f"{path} has pixels outside 0 to 255. Scale them, and store them as uint8.")
        layouts = [images[:, None]] if images.ndim == 3 else [images, np.moveaxis(images, 3, 1)]
        fitting = [each for each in layouts if each.shape[1:] == wanted]
        plausible = [each for count in (3, 1, 4) for each in layouts if each.shape[1] == count]
        self._images = (fitting or plausible or layouts)[0]
        self.shape = self._images.shape[1:]

    def __len__(self) -> int:
        return len(self._images)

    def read(self, index: int) -> np.ndarray:
        return np.array(self._images[index], np.uint8)

    def labels(self) -> np.ndarray | None:
        return self._labels

    def _unpack(self) -> np.ndarray:
        with zipfile.ZipFile(self.path) as archive:
            members = {name.removesuffix(".npy").lower(): name for name in archive.namelist()}
            keys = [key for key in _IMAGE_KEYS if key in members] or list(members)
            if len(keys) != 1:
                raise Error(
                    f"{self.path} holds {listing(members) or 'nothing'}. Store the images under "
                    "the key 'images', and any labels under 'labels'."
                )
            for key in reversed([key for key in _LABEL_KEYS if key in members]):
                with archive.open(members[key]) as file:
                    self._labels = np.load(file)
            # An open mapping outlives its file's name, except on Windows.
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                unpacked = Path(folder, "images.npy")
                with archive.open(members[keys[0]]) as source, unpacked.open("wb") as target:
                    shutil.copyfileobj(source, target)
                return read_array(unpacked, self.path)


class RecordImages:
    """A set has one file for each resolution; the one that fits is used, or else the largest."""

    def __init__(self, path: Path, wanted: tuple[int, ...] | None) -> None:
        self.path = path
        files = record_files(path) if path.is_dir() else [path]
        heads = [head for file in files if len(head := RecordFile(file, limit=1))]
        shapes = {head.path: _image(head, 0).shape for head in heads}
        if not shapes:
            raise Error(f"{path} holds no records. Make the set again.")
        self.shape = (
            wanted if wanted and wanted in shapes.values() else max(shapes.values(), key=math.prod)
        )
        chosen = [file for file, shape in shapes.items() if shape == self.shape]
        if len(chosen) > 1:
            names = listing(file.name for file in chosen)
            raise Error(f"{path} has several files of the same resolution ({names}). Name one.")
        self._records = RecordFile(chosen[0])

    def __len__(self) -> int:
        return len(self._records)

    def read(self, index: int) -> np.ndarray:
        image = _image(self._records, index)
        if image.shape != self.shape:
            raise Error(
                f"Record {index} of {self._records.path} has shape {list(image.shape)}, but the "
                f"first has {list(self.shape)}. Make the set again from images of one size."
            )
        return image

    def labels(self) -> np.ndarray | None:
        file = self._records.path
        found = sorted(each for each in file.parent.glob("*.labels") if each.name[0] != ".")
        own = [
            each for each in found if each.stem.rpartition("-")[0] == file.stem.rpartition("-")[0]
        ]
        return read_array(own[0] if own else found[0]) if own or len(found) == 1 else None


def record_files(folder: Path) -> list[Path]:
    return sorted(each for each in folder.iterdir() if is_record_file(each) and each.name[0] != ".")


def is_record_file(path: Path) -> bool:
    return path.suffix.lower() in (".tfrecords", ".tfrecord")


def read_array(path: Path, title: Path | None = None) -> np.ndarray:
    try:
        return np.lib.format.open_memmap(path, "r")
    except (ValueError, OSError) as error:
        raise Error(
            f"Cannot read {title or path} as a NumPy array ({error}). Write it with np.save."
        ) from error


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
