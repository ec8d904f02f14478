"""Choosing the devices of a tower's variables and tensors."""

import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from torchtfutil.base.devices import counted_from, gpu_count, is_capturing, module_of
from torchtfutil.base.errors import Error
from torchtfutil.state import scopes
from torchtfutil.state.session import checked_device, get_default_session

_TENSORFLOW_DEVICE = re.compile(
    r"(?:/(?:job|replica|task):\w+)*/?(?:device:)?(cpu|gpu)(?::(\d+))?", re.IGNORECASE
)


class Request(NamedTuple):
    """What a device function is asked to place."""

    name: str
    type: str
    device: str = ""


def chosen_gpu() -> torch.device | None:
    """The session's, if it has chosen one yet. Asking does not start a GPU."""
    own = vars(get_default_session()).get("device")
    return None if own is None or own.type == "cpu" else own


def gpu_kind() -> torch.device:
    """What TensorFlow's word GPU stands for."""
    return torch.device((chosen_gpu() or torch.device("cuda")).type)


def seed_gpus_apart(device: torch.device) -> None:
    """`torch.manual_seed` gives all GPUs one seed, so their towers would draw the same numbers.

    `device` keeps its seed. Another GPU that shares a seed gets a new one, computed from the old.
    """
    module, seen = module_of(device), set[int]()
    if device.type == "cpu" or gpu_count(device) < 2 or is_capturing(device):
        return
    for number in range(gpu_count(device)):
        gpu = counted_from(device, number)
        generator = torch.Generator(gpu).set_state(module.get_rng_state(gpu))
        if (seed := generator.initial_seed()) in seen:
            generator.manual_seed(zlib.crc32(f"{seed}/{gpu.index}".encode()))
            module.set_rng_state(generator.get_state(), gpu)
        seen.add(seed)


def parse_device(name: Any, what: str) -> torch.device:
    """From torch's spelling or TensorFlow's, such as `/gpu:1`. The device need not exist."""
    if isinstance(name, str) and (match := _TENSORFLOW_DEVICE.fullmatch(name)):
        kind = gpu_kind().type if match[1].lower() == "gpu" else "cpu"
        name = kind if match[2] is None else f"{kind}:{match[2]}"
    try:
        return torch.device(name)
    except (RuntimeError, TypeError) as error:
        raise Error(f"{what} must be a device such as '/gpu:0' or 'cpu', not {name!r}.") from error


@contextmanager
def device(device_name_or_function: Any) -> Iterator[torch.device]:
    """Place new tensors and session variables, and yield the device of the tensors.

    A function, such as `local_device_setter` returns, chooses a device for each variable and one
    for all else. Existing tensors stay where they are.
    """

    def choose(name: str, kind: str = "VariableV2") -> torch.device:
        chosen = device_name_or_function
        chosen = chosen(Request(name, kind)) if callable(chosen) else chosen
        return checked_device(parse_device(chosen, "device_name_or_function"))

    scope = scopes.get_variable_scope()
    worker = choose(scope.name_scope, "NoOp")
    seed_gpus_apart(worker)
    with scopes.entered(replace(scope, _placement=choose)), worker:
        yield worker
