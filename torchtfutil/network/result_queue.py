"""The results of `run`'s minibatches, while they are on their way from a GPU."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from torchtfutil.base.arrays import view_as_numpy
from torchtfutil.base.transfers import Download, arrived

#: Up to here, a `run` waits for a GPU only once. The memory is pinned, so it must have a limit.
MAX_BYTES = 2**28


class _Entry(NamedTuple):
    download: Download
    strings: list[np.ndarray | None]  # with `None` in the place of each tensor
    rows: range


class ResultQueue:
    def __init__(self, towers: int) -> None:
        self._entries: list[_Entry] = []
        self._towers, self._size = towers, 0

    def put(self, outputs: Sequence[Any], rows: range) -> None:
        download = Download(list(filter(torch.is_tensor, outputs)))
        strings = [None if torch.is_tensor(y) else np.asarray(y, object) for y in outputs]
        self._entries.append(_Entry(download, strings, rows))
        self._size += download.size

    def take(self, is_last: bool = False) -> Iterator[tuple[list[np.ndarray], range]]:
        """Those that have arrived, and older ones if too many wait. The last call gives all."""
        held = len(self._entries)
        ready = itertools.takewhile(lambda each: each.download.needs_no_wait, self._entries)
        count = held if is_last else len(list(ready))
        if self._size > MAX_BYTES:  # each tower keeps some work to go on with
            count = max(count, min(held // 2, held - self._towers))
        due = self._entries[:count]
        del self._entries[:count]
        for entry, tensors in zip(due, arrived([each.download for each in due]), strict=True):
            self._size -= entry.download.size
            arrays = map(view_as_numpy, tensors)
            yield [next(arrays) if each is None else each for each in entry.strings], entry.rows
