"""Copies between arrays and a device. For a GPU they are pinned, and the host does not wait."""

import functools
from typing import Any

import numpy as np
import torch

from torchtfutil.base.arrays import as_tensor, view_as_numpy


def runs_ahead(device: torch.device) -> bool:
    """Whether the device keeps computing while the host collects an earlier result."""
    return device.type == "cuda"


def upload(array: np.ndarray, device: torch.device) -> Any:
    """Always a copy, because a module may change its input in place. Strings stay as they are."""
    if array.dtype == object:
        return array
    tensor = as_tensor(array, "An input")
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device, copy=True)


class Download:
    """A result that is copied to the host while the GPU computes the next one."""

    def __init__(self, tensor: Any) -> None:
        self._tensor, self._arrival = tensor, None
        if torch.is_tensor(tensor) and tensor.is_cuda:
            # A module may return a buffer, which its next call overwrites.
            source = tensor.clone(memory_format=torch.contiguous_format)
            stream = _copying_stream(tensor.device)
            stream.wait_stream(torch.cuda.current_stream(tensor.device))
            self._tensor = torch.empty_like(source, device="cpu", pin_memory=True)
            with torch.cuda.stream(stream):
                self._tensor.copy_(source, non_blocking=True)
            source.record_stream(stream)
            self._arrival = stream.record_event()

    def wait(self) -> np.ndarray:
        if self._arrival is not None:
            self._arrival.synchronize()
        if not torch.is_tensor(self._tensor):
            return np.asarray(self._tensor, object)  # strings
        return view_as_numpy(self._tensor)


@functools.cache
def _copying_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
