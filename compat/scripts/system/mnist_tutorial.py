"""`tensorflow.examples.tutorials.mnist.input_data`."""

import gzip
import math
import tarfile
import zipfile
import zlib
from collections import namedtuple
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from torchtfutil.base.errors import Error
from torchtfutil.base.files import atomic_write
from torchtfutil.compat.ir import dtypes, supervisor
from torchtfutil.compat.scripts.graph.program_graph import default_graph
from torchtfutil.compat.scripts.library.downloads import open_url
from torchtfutil.compat.scripts.program_names import offer

_SOURCE = "https://storage.googleapis.com/cvdf-datasets/mnist/"
_PACKAGES = (
    "tensorflow.examples.tutorials.mnist.input_data tensorflow.contrib.learn.datasets.mnist "
    "tensorflow.contrib.learn.python.learn.datasets.mnist"
)
_DAMAGE: tuple[type[Exception], ...] = (ValueError, KeyError, EOFError, zlib.error)
_DAMAGE += (gzip.BadGzipFile, zipfile.BadZipFile, tarfile.TarError)
Datasets = namedtuple("Datasets", "train validation test")


@offer(_PACKAGES)
class DataSet:
    def __init__(
        self,
        images: np.ndarray,
        labels: np.ndarray,
        fake_data: bool = False,
        one_hot: bool = False,
        dtype: Any = dtypes.float32,
        reshape: bool = True,
        seed: int | None = None,
    ) -> None:
        if fake_data:
            supervisor.unsupported("MNIST with fake_data")
        if (dtype := dtypes.as_dtype(dtype)).name not in ("uint8", "float32"):
            raise TypeError(f"MNIST comes as uint8 or float32, not {dtype.name}.")
        if len(images) != len(labels):
            raise ValueError(f"There are {len(images)} images, but {len(labels)} labels.")
        if (seed := default_graph().seed if seed is None else seed) is not None:
            np.random.seed(seed % (2**31 - 1))  # as in TensorFlow, which gives the same batches
        if reshape:
            images = images.reshape(len(images), math.prod(images.shape[1:]))
        if dtype == dtypes.float32:
            images = images.astype(np.float32) * (1 / 255)
        # Programs read and set these private names too.
        self._images, self._labels, self._num_examples = images, labels, len(images)
        self._epochs_completed = self._index_in_epoch = 0

    images = property(lambda self: self._images)
    labels = property(lambda self: self._labels)
    num_examples = property(lambda self: self._num_examples)
    epochs_completed = property(lambda self: self._epochs_completed)

    def next_batch(
        self, batch_size: int, fake_data: bool = False, shuffle: bool = True
    ) -> tuple[np.ndarray, np.ndarray]:
        if fake_data:
            supervisor.unsupported("MNIST with fake_data")
        if not (self._epochs_completed or self._index_in_epoch):
            self._start_epoch(shuffle)
        images, labels = self._take(batch_size)
        if len(images) == batch_size:
            return images, labels
        self._epochs_completed += 1
        self._start_epoch(shuffle)
        more_images, more_labels = self._take(batch_size - len(images))
        return np.concatenate([images, more_images]), np.concatenate([labels, more_labels])

    def _start_epoch(self, shuffle: bool) -> None:
        order = np.random.permutation(self._num_examples) if shuffle else slice(None)
        self._images, self._labels = self._images[order], self._labels[order]
        self._index_in_epoch = 0

    def _take(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        rows = slice(self._index_in_epoch, self._index_in_epoch + count)
        self._index_in_epoch += count
        return self._images[rows], self._labels[rows]


@offer(_PACKAGES)
def read_data_sets(
    train_dir: str,
    fake_data: bool = False,
    one_hot: bool = False,
    dtype: Any = dtypes.float32,
    reshape: bool = True,
    validation_size: int = 5000,
    seed: int | None = None,
    source_url: str | None = _SOURCE,
) -> Datasets:
    """Downloads those of the four files that `train_dir` lacks."""
    if fake_data:
        supervisor.unsupported("MNIST with fake_data")

    def read(part: str) -> tuple[np.ndarray, np.ndarray]:
        images, labels = (
            idx_array(
                Path(train_dir, f"{part}-{kind}-idx{rank}-ubyte.gz"), rank, source_url or _SOURCE
            )
            for kind, rank in (("images", 3), ("labels", 1))
        )
        return images[..., None], np.eye(10)[labels] if one_hot else labels

    (images, labels), test, held = read("train"), read("t10k"), validation_size
    if not 0 <= held <= len(images):
        raise ValueError(f"validation_size must be from 0 to {len(images)}, not {held}.")
    parts = (images[held:], labels[held:]), (images[:held], labels[:held]), test
    return Datasets(*(DataSet(*each, dtype=dtype, reshape=reshape, seed=seed) for each in parts))


@contextmanager
def downloaded(path: Path, source: str) -> Iterator[Path]:
    """Around the reading of a file, which is fetched from `source` if it is missing."""
    if not path.exists():
        with open_url(source, cache=False) as stream, atomic_write(path) as temporary:
            temporary.write_bytes(stream.read())
    try:
        yield path
    except _DAMAGE as error:
        raise Error(f"{path} is damaged ({error}). Delete it to download it again.") from None


def idx_array(path: Path, rank: int, source: str) -> np.ndarray:
    with downloaded(path, source + path.name):
        data = gzip.decompress(path.read_bytes())
        magic, *shape = np.frombuffer(data, ">u4", rank + 1).tolist()
        if magic != 0x800 + rank:
            raise ValueError(f"it is no MNIST file, since its magic number is {magic}")
        return np.frombuffer(data, np.uint8, offset=4 * (rank + 1)).reshape(shape)
