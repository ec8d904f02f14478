"""Copies to and from a GPU for which the host does not wait.

A plain `to`, `cpu` or `torch.tensor(device=)` waits until the GPU has done all its work, and the
GPU then idles until the host has queued more.
"""

import itertools
from collections.abc import Sequence

import torch

from torchtfutil.base.devices import is_capturing, module_of
from torchtfutil.base.errors import Error

_numbers = itertools.count()


def upload(tensor: torch.Tensor, device: torch.device, copy: bool = False) -> torch.Tensor:
    """`tensor.to(device)`. The caller may change or free the tensor at once."""
    # MPS would read the tensor later, without keeping it alive.
    if not tensor.is_cpu or device.type in ("cpu", "mps"):
        return tensor.to(device, copy=copy)
    if is_capturing(device):
        raise Error(
            "A CUDA graph cannot capture a copy from the host: its replays would not see new "
            f"values. Give the call its inputs and arrays as tensors on {device}."
        )
    if device.type == "cuda":  # a large copy waits unless it comes from pinned memory
        # `pin_memory()` would refuse an expanded tensor, and would not copy a pinned one.
        tensor = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    return tensor.to(device, non_blocking=True)


class Download:
    """Tensors on their way to the host. If all are there already, they are not copied."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        streams = {
            x.device: module_of(x.device).current_stream(x.device)
            for x in tensors
            if not x.is_cpu and hasattr(module_of(x.device), "current_stream")
        }
        # One that is on the host may be overwritten before the others have arrived.
        self._tensors = [
            x.detach().to("cpu", non_blocking=x.device in streams, copy=bool(streams))
            for x in tensors
        ]
        self._arrivals = [stream.record_event() for stream in streams.values()]
        self.size, self._number = sum(x.nbytes for x in tensors), next(_numbers)

    @property
    def has_arrived(self) -> bool:
        return not self._arrivals

    @property
    def needs_no_wait(self) -> bool:
        return all(event.query() for event in self._arrivals)

    def wait(self) -> list[torch.Tensor]:
        return arrived([self])[0]


def arrived(downloads: Sequence[Download]) -> list[list[torch.Tensor]]:
    """The tensors of each download, after one wait for each stream that they are on."""
    for each in sorted(downloads, key=lambda each: each._number, reverse=True):
        for event in each._arrivals:
            if not event.query():  # the wait for a later one has usually brought it too
                event.synchronize()
        each._arrivals = []
    return [each._tensors for each in downloads]
