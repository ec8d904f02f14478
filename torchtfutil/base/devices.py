"""What differs between kinds of device. Other code asks here, and does not name CUDA or MPS."""

from collections.abc import Iterable
from typing import Any

import torch

from torchtfutil.base.arrays import dtype_name
from torchtfutil.base.errors import Error

HOST = torch.device("cpu")


def module_of(device: torch.device) -> Any:
    """Such as `torch.cuda`. It is `None` for a kind that has none, such as `meta`."""
    return getattr(torch, device.type, None)


def gpu_count(device: torch.device) -> int:
    """How many devices of this kind the process sees."""
    module = module_of(device)
    return module.device_count() if hasattr(module, "device_count") else 1


def counted_from(device: torch.device, number: int) -> torch.device:
    """The device `number` places after this one. Too high a number starts again at the first."""
    if device.index is None:
        return device
    return torch.device(device.type, (device.index + number) % gpu_count(device))


def is_capturing(device: torch.device) -> bool:
    """Whether calls are being recorded for a CUDA graph, and not run."""
    return getattr(module_of(device), "is_current_stream_capturing", bool)()


def has_type(device: torch.device, dtype: torch.dtype) -> bool:
    """Apple's GPUs have no float64 or complex128."""
    try:
        torch.empty(0, dtype=dtype, device=device)
    except TypeError:
        return False
    return True


def require_types(device: torch.device, dtypes: Iterable[torch.dtype], network: str) -> None:
    if lacking := [dtype_name(each) for each in set(dtypes) if not has_type(device, each)]:
        raise Error(
            f"{device.type} has no {lacking[0]}, which {network} needs. Keep the network on the "
            "device 'cpu', or convert it there with net.float() and then move it."
        )


def place_for_float64(device: torch.device) -> torch.device:
    """For sums and decompositions that float32 would spoil."""
    return device if has_type(device, torch.float64) else HOST


def home_of(dtype: torch.dtype, device: torch.device) -> torch.device:
    """Where a graph on this device keeps values of this type."""
    return place_for_float64(device) if dtype in (torch.float64, torch.complex128) else device


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float64 if has_type(device, torch.float64) else torch.float32


def memory_in_use(device: torch.device, is_peak: bool = False) -> int:
    """The bytes of a GPU's tensors, or 0 where torch does not count them. MPS keeps no peak."""
    module = module_of(device)
    if hasattr(module, "memory_allocated"):
        return (module.max_memory_allocated if is_peak else module.memory_allocated)(device)
    return getattr(module, "current_allocated_memory", int)()


def memory_limit(device: torch.device) -> int:
    module = module_of(device)
    if hasattr(module, "mem_get_info"):
        return module.mem_get_info(device)[1]
    return getattr(module, "recommended_max_memory", int)()
