"""Copies to and from a GPU for which the host does not wait.

A plain `to`, `cpu` or `torch.tensor(device=)` waits until the GPU has done all its work, and the
GPU then idles until the host has queued more.
"""

import itertools
from collections.abc import Sequence

import torch

from torchtfutil.base.devices import module_of

_numbers = itertools.count()


def upload(tensor: torch.Tensor, device: torch.device, copy: bool = False) -> torch.Tensor:
    """`tensor.to(device)`. The caller may change or free the tensor at once."""
    # MPS would read the tensor later, without keeping it alive.
    if not tensor.is_cpu or device.type in ("cpu", "mps"):
        return tensor.to(device, copy=copy)
    if device.type == "cuda":  # from other memory, a large copy waits after all
        # `pin_memory()` would refuse an expanded tensor, and would not copy a pinned one.
        tensor = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    return tensor.to(device, non_blocking=True)


class Download:
    """Tensors on their way to the host. Those that are there already are not copied."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        streams = {
            x.device: module_of(x.device).current_stream(x.device)
            for x in tensors
            if not x.is_cpu and hasattr(module_of(x.device), "current_stream")
        }
        self._tensors = [x.detach().to("cpu", non_blocking=x.device in streams) for x in tensors]
        self._arrivals = {device: stream.record_event() for device, stream in streams.items()}
        self.size, self._number = sum(x.nbytes for x in tensors), next(_numbers)

    @property
    def has_arrived(self) -> bool:
        return not self._arrivals

    @property
    def needs_no_wait(self) -> bool:
        return all(event.query() for event in self._arrivals.values())

    def wait(self) -> list[torch.Tensor]:
        return arrived([self])[0]


def arrived(downloads: Sequence[Download]) -> list[list[torch.Tensor]]:
    """The tensors of each download, after one wait for each device."""
    in_order = sorted(downloads, key=lambda each: each._number)
    latest = {device: event for each in in_order for device, event in each._arrivals.items()}
    for event in latest.values():
        if not event.query():  # any later wait has brought them too
            event.synchronize()
    for each in downloads:
        each._arrivals = {}
    return [each._tensors for each in downloads]
