"""Which device a program's sessions get."""

from collections.abc import Mapping
from typing import Any

import torch

from torchtfutil.base.devices import gpu_count
from torchtfutil.state.session import create_session, get_default_session
from torchtfutil.towers.placement import chosen_gpu, gpu_kind


class _Option:
    device: torch.device | None = None  # that of `torchtfutil run --device`


def choose(name: str) -> None:
    """For all sessions from now on, in place of CUDA or the CPU."""
    _Option.device = get_default_session().device = create_session({"device": name}).device


def keep_choice() -> None:
    """Call it after closing a session. If that was the default one, a new one has replaced it."""
    if _Option.device is not None:
        vars(get_default_session()).setdefault("device", _Option.device)


def with_device(settings: Mapping[str, Any] | None) -> dict[str, Any]:
    """For a new session: the device of `--device`, or else the GPU of the session around it."""
    settings, gpu = dict(settings or {}), chosen_gpu()
    if settings.get("device_count", {}).get("GPU") == 0:
        return settings
    if gpu and gpu.type == "cuda" and settings.get("gpu_options.visible_device_list"):
        gpu = None  # the program has named its own
    device = _Option.device or gpu
    return settings if device is None else {"device": device, **settings}


def count_gpus() -> int:
    """Those that the program is told of."""
    return 0 if _Option.device and _Option.device.type == "cpu" else gpu_count(gpu_kind())
