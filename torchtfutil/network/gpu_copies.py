"""A network's copies on other GPUs, for `run(num_gpus=)`.

Each call gets new Python objects, so a copy has the network's present attributes, modes and hooks.
What is costly is kept between calls: the tensors, and the traced modules with their plans.
"""

import gc
import random
import threading
from typing import Any

import numpy as np
import torch
from torch import nn

from torchtfutil.base import modes
from torchtfutil.base.checksums import checksums
from torchtfutil.base.torch_internals import own_tensors, registered_modules
from torchtfutil.network.module_copies import deep_copy
from torchtfutil.network.speed_settings import Tunable
from torchtfutil.state.session import Session

_ATTRIBUTE = "_gpu_copies"  # of a network
_GENERATORS = torch.Generator, np.random.Generator, np.random.RandomState, random.Random
_lock = threading.Lock()


class _Kept:
    """What one GPU keeps between calls."""

    def __init__(self, tensors: list[torch.Tensor], device: torch.device) -> None:
        self.device = device
        self.tensors = [x.detach().to(device) for x in tensors]
        for index, x in enumerate(tensors):
            if isinstance(x, nn.Parameter):
                self.tensors[index] = nn.Parameter(self.tensors[index], x.requires_grad)
        self.traced: list[nn.Module] = []
        self.settings: list[Any] = []


class _KeptByDevice(dict[torch.device, _Kept]):
    def __deepcopy__(self, memo: dict[int, Any]) -> "_KeptByDevice":
        return _KeptByDevice()  # a copy of the network starts with none


def forget(network: nn.Module) -> None:
    if vars(network).pop(_ATTRIBUTE, None):
        gc.collect()  # a traced module is in a cycle, and the next collection may be far off


def copies_on(network: Any, devices: list[torch.device]) -> list[Any]:
    layers = registered_modules(network)
    tensors = list({id(x): x for x in own_tensors(layers) if _is_plain(x)}.values())
    with _lock, torch.inference_mode(False), torch.no_grad():
        kept = vars(network).setdefault(_ATTRIBUTE, _KeptByDevice())
        for device in devices:
            if device not in kept or not _are_alike(kept[device].tensors, tensors):
                kept[device] = _Kept(tensors, device)
        _refresh([kept[x] for x in devices], tensors, network.device)
        return [_copy_around(kept[x], network, layers, tensors) for x in devices]


def _is_plain(x: torch.Tensor) -> bool:
    """Only these are kept. A subclass or a sparse tensor is copied in each call."""
    return type(x) in (torch.Tensor, nn.Parameter) and x.layout == torch.strided


def _are_alike(copies: list[torch.Tensor], tensors: list[torch.Tensor]) -> bool:
    first, second = ([(type(x), x.shape, x.dtype) for x in each] for each in (copies, tensors))
    return first == second


def _refresh(places: list[_Kept], tensors: list[torch.Tensor], home: torch.device) -> None:
    """Send what has changed. Version counters would miss a write by `.data` or a batch norm."""
    if not tensors:
        return
    sums = torch.stack([checksums(each.tensors, each.device).to(home) for each in places])
    for place, changes in zip(places, (sums != checksums(tensors, home)).tolist(), strict=True):
        for copy, x, has_changed in zip(place.tensors, tensors, changes, strict=True):
            copy.requires_grad_(x.requires_grad)
            copy.__dict__ = dict(vars(x))  # such as a gain that the module has put on a weight
            if has_changed:
                copy.copy_(x)


def _copy_around(
    kept: _Kept, network: Any, layers: list[nn.Module], tensors: list[torch.Tensor]
) -> Any:
    """A deep copy on the GPU of `kept`, which takes from there all that it can."""
    memo: dict[int, Any] = dict(zip(map(id, tensors), kept.tensors, strict=True))
    memo[id(network._exact_averages)] = {}
    # A copy of a layer's own generator would repeat the numbers of the original.
    memo |= {id(x): x for each in layers for x in vars(each).values() if isinstance(x, _GENERATORS)}
    traced: list[Any] = [x for x in layers if isinstance(x, Tunable)]
    places = {id(x): index for index, x in enumerate(tensors)}
    settings = [(x.settings(), [places.get(id(y)) for y in own_tensors([x])]) for x in traced]
    if settings == kept.settings and all(map(_is_plain, own_tensors(traced))):
        memo |= dict(zip(map(id, traced), kept.traced, strict=True))
    with Session().as_default(), modes.holding(modes.tower, None):  # to stay out of collections
        twin = deep_copy(network, memo).to(kept.device)
    home = network.device
    for original, x in memo.items():  # `to` leaves out a tensor that is a plain attribute
        if torch.is_tensor(x) and id(x) != original and x.device == home:
            x.data = x.data.to(kept.device)
    kept.traced, kept.settings = [memo[id(x)] for x in traced], settings
    for copy, x in zip(kept.traced, traced, strict=True):
        copy.training = x.training
    return twin
