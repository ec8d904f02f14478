"""What the host knows of a graph's small values on a GPU: constants, feeds, sizes and counters.

Unlike the variables of `host_copies`, these are out of a user's reach, so a copy is no guess.
"""

import weakref
from collections.abc import Hashable
from typing import Any

import torch

from torchtfutil.base import torch_internals
from torchtfutil.base.devices import home_of
from torchtfutil.base.host_copies import MAX_ELEMENTS, can_be_copied
from torchtfutil.base.transfers import upload

# By storage, so that `detach` loses nothing.
_known = weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[Hashable, torch.Tensor]]()


def upload_known(value: Any, device: torch.device, copy: bool = False) -> Any:
    """`upload`, for a value that only a graph will use. One of a type that the GPU lacks stays."""
    if not isinstance(value, torch.Tensor):
        return value
    device, source = home_of(value.dtype, device), known(value)
    is_small = source.is_cpu and source.numel() <= MAX_ELEMENTS and not value.requires_grad
    if not is_small or device.type == "cpu" or value.device == device:
        return upload(value, device, copy)
    with torch.inference_mode(False):  # so that it counts versions
        if _can_be_known(result := upload(source, device)):
            _known[result.untyped_storage()] = _stamp(result), source.clone()
    return result


def known(value: Any) -> Any:
    """The host's copy of what `upload_known` has given, and anything else as it is."""
    if not _can_be_known(value) or value.requires_grad:
        return value
    found = _known.get(value.untyped_storage())
    return found[1] if found and found[0] == _stamp(value) else value


def _can_be_known(x: Any) -> bool:
    """The tensors of `torch.func` have no storage."""
    return can_be_copied(x) and not torch_internals.in_func_transform()


def _stamp(x: torch.Tensor) -> Hashable:
    return x.storage_offset(), x.shape, x.stride(), x.dtype, torch_internals.version(x)
