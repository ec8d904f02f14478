"""`keras.datasets`, from which programs that use nothing else of Keras take MNIST and CIFAR-10."""

import os
import tarfile
from pathlib import Path

import numpy as np

from torchtfutil.compat.scripts.program_names import program
from torchtfutil.compat.scripts.system.mnist_tutorial import downloaded, idx_array

_GOOGLE = "https://storage.googleapis.com/tensorflow/tf-keras-datasets/"
Parts = tuple[tuple[np.ndarray, np.ndarray], ...]  # images and labels, for training and testing


def _cached(*names: str) -> Path:
    return Path(os.environ.get("KERAS_HOME", "~/.keras"), "datasets", *names).expanduser()


@program("keras.datasets.mnist.load_data")
def mnist(path: str = "mnist.npz") -> Parts:
    with downloaded(_cached(path), f"{_GOOGLE}mnist.npz") as file, np.load(file) as arrays:
        return tuple((arrays[f"x_{part}"], arrays[f"y_{part}"]) for part in ("train", "test"))


@program("keras.datasets.fashion_mnist.load_data")
def fashion_mnist() -> Parts:
    def read(name: str, rank: int) -> np.ndarray:
        return idx_array(_cached("fashion-mnist", f"{name}-idx{rank}-ubyte.gz"), rank, _GOOGLE)

    return tuple((read(f"{x}-images", 3), read(f"{x}-labels", 1)) for x in ("train", "t10k"))


@program("keras.datasets.cifar10.load_data")
def cifar10() -> Parts:
    """From the binary edition, since the one that Keras takes is made of pickles."""
    name = "cifar-10-binary.tar.gz"
    source = f"https://www.cs.toronto.edu/~kriz/{name}"
    with downloaded(_cached(name), source) as file, tarfile.open(file) as archive:
        opened = ((Path(each.name).stem, archive.extractfile(each)) for each in archive)
        files = {stem: content.read() for stem, content in opened if content}

        def part(*stems: str) -> tuple[np.ndarray, np.ndarray]:
            data = np.frombuffer(b"".join(files[each] for each in stems), np.uint8)
            labels, planes = np.split(data.reshape(-1, 1 + 3 * 32 * 32), [1], axis=1)
            return planes.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1).copy(), labels.copy()

        return part(*(f"data_batch_{n}" for n in range(1, 6))), part("test_batch")
