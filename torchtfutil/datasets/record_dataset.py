"""A set that `dataset_tool.py` has made, as a torch dataset."""

import os
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import Dataset

from torchtfutil.base.errors import Error, whole_number
from torchtfutil.datasets.data import all_labels
from torchtfutil.datasets.image_arrays import RecordImages


class TFRecordDataset(Dataset[tuple[torch.Tensor, torch.Tensor]]):
    """The images of a `dataset_tool.py` set, which are read one at a time.

    An item is a uint8 image [channels, height, width] and its label. That is a float32 row, which
    is empty if there are no labels, or an int64 if the file of labels holds class numbers.

    `path` is the set's folder, or one of its .tfrecords files. `resolution` is the height of the
    images; by default the largest. `labels` is a .labels or .npy file, `True` for the set's own
    if it has any, or `False` for none. The attribute `shape` is that of an image.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        resolution: int | None = None,
        labels: bool | str | os.PathLike[str] = True,
    ) -> None:
        height = None if resolution is None else whole_number(resolution, "resolution", 1)
        try:
            self._images = RecordImages(Path(path).absolute(), None, height)
        except OSError as error:
            raise Error(f"Cannot read the set {path}: {error.strerror or error}.") from error
        self.shape = self._images.shape
        file = None if isinstance(labels, bool) else Path(labels)
        own = self._images.labels() if labels is True else None
        if file is None and (own is None or not own.size):
            self._labels = np.zeros([len(self), 0], np.float32)
        else:
            found = all_labels(self._images, file)
            self._labels = found.astype(np.float32) if found.ndim == 2 else found

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        place = range(len(self))[index]
        return torch.tensor(self._images.read(place)), torch.tensor(self._labels[place])
