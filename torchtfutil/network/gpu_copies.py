"""A network's copies on other GPUs, for `run(num_gpus=)`.

Each call gets new Python objects, so a copy has the network's present attributes, modes and hooks.
What is costly is kept between calls: the tensors, and the traced modules with their plans.
"""

import threading
import weakref
from typing import Any

import torch
from torch import nn

from torchtfutil.base import modes
from torchtfutil.base.checksums import checksums
from torchtfutil.base.torch_internals import own_tensors, registered_modules
from torchtfutil.network.module_copies import deep_copy
from torchtfutil.network.speed_settings import Tunable
from torchtfutil.state.session import Session


class _Kept:
    """On one GPU. It must not refer to the network, or that could never be freed."""

    def __init__(self, tensors: list[torch.Tensor], device: torch.device) -> None:
        self.device = device
        self.tensors = [x.detach().to(device) for x in tensors]
        for index, x in enumerate(tensors):
            if isinstance(x, nn.Parameter):
                self.tensors[index] = nn.Parameter(self.tensors[index], x.requires_grad)
        self.traced: list[nn.Module] = []
        self.settings: list[Any] = []


_kept: weakref.WeakKeyDictionary[Any, dict[torch.device, _Kept]] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def forget(network: nn.Module) -> None:
    _kept.pop(network, None)


def copies_on(network: Any, devices: list[torch.device]) -> list[Any]:
    layers = registered_modules(network)
    held = {id(x): x for x in own_tensors(layers) if x.layout == torch.strided}
    tensors, traced = list(held.values()), [x for x in layers if isinstance(x, Tunable)]
    with _lock, torch.inference_mode(False), torch.no_grad():
        kept = _kept.setdefault(network, {})
        for device in devices:
            if device not in kept or not _are_alike(kept[device].tensors, tensors):
                kept[device] = _Kept(tensors, device)
        _refresh([kept[x] for x in devices], tensors, network.device)
        return [_around(kept[x], network, tensors, traced) for x in devices]


def _are_alike(copies: list[torch.Tensor], tensors: list[torch.Tensor]) -> bool:
    first, second = ([(type(x), x.shape, x.dtype) for x in each] for each in (copies, tensors))
    return first == second


def _refresh(places: list[_Kept], tensors: list[torch.Tensor], home: torch.device) -> None:
    """By value, since no counter sees a write through `.data`, or one of a batch norm."""
    if not tensors:
        return
    sums = torch.stack([checksums(each.tensors, each.device).to(home) for each in places])
    for place, changes in zip(places, (sums != checksums(tensors, home)).tolist(), strict=True):
        for copy, x, has_changed in zip(place.tensors, tensors, changes, strict=True):
            copy.requires_grad_(x.requires_grad)
            if has_changed:
                copy.copy_(x)


def _around(kept: _Kept, network: Any, tensors: list[torch.Tensor], traced: list[Any]) -> Any:
    memo: dict[int, Any] = dict(zip(map(id, tensors), kept.tensors, strict=True))
    memo[id(network._exact_averages)] = {}
    places = {id(x): index for index, x in enumerate(tensors)}
    settings = [(x.settings(), [places[id(y)] for y in own_tensors([x])]) for x in traced]
    if settings == kept.settings:
        memo |= dict(zip(map(id, traced), kept.traced, strict=True))
    with Session().as_default(), modes.holding(modes.tower, None):  # to stay out of collections
        twin = deep_copy(network, memo).to(kept.device)
    kept.traced, kept.settings = [memo[id(x)] for x in traced], settings
    for copy, x in zip(kept.traced, traced, strict=True):
        copy.training = x.training
    return twin
