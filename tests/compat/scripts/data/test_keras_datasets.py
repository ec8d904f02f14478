"""`keras.datasets`, from files that are in its folder already."""

import io
import tarfile

import numpy as np
import pytest
from program_support import stand_in

import torchtfutil as tfutil


def test_mnist_and_cifar10(tmp_path, monkeypatch):
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    (folder := tmp_path / "datasets").mkdir()
    np.savez(folder / "mnist.npz", x_train=[1], y_train=[2], x_test=[3], y_test=[4])
    pixels = np.random.RandomState(0).randint(256, size=[6, 32, 32, 3], dtype=np.uint8)
    with tarfile.open(folder / "cifar-10-binary.tar.gz", "w:gz") as archive:
        for index in reversed(range(6)):
            name = f"data_batch_{index + 1}" if index < 5 else "test_batch"
            member = tarfile.TarInfo(f"cifar-10-batches-bin/{name}.bin")
            member.size = 3073
            planes = pixels[index].transpose(2, 0, 1).tobytes()
            archive.addfile(member, io.BytesIO(bytes([index]) + planes))
    datasets = stand_in("keras.datasets")
    assert np.ravel(datasets.mnist.load_data()).tolist() == [1, 2, 3, 4]
    images, labels = map(np.concatenate, zip(*datasets.cifar10.load_data(), strict=True))
    np.testing.assert_array_equal(images, pixels, strict=True)
    assert labels.tolist() == [[each] for each in range(6)]
    (folder / "mnist.npz").write_text("<html>")
    with pytest.raises(tfutil.Error, match="Delete it"):
        datasets.mnist.load_data()
