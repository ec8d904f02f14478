"""Blocks that leave the caller's random numbers as they were.

They touch only the CPU and the devices that are named. `torch.manual_seed` would also seed every
other GPU, and nothing would put those back.
"""

import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

import torch

from torchtfutil.base.devices import module_of

# For each open block of `repeatable_draws`: whether no other one has overlapped with it.
_is_alone: dict[object, bool] = {}
_lock = threading.Lock()


def _with_generators(devices: tuple[torch.device, ...]) -> set[torch.device]:
    return {each for each in devices if hasattr(module_of(each), "get_rng_state")}


def _saved_draws(*devices: torch.device) -> Callable[[], None]:
    """A function that puts the generators back as they are now."""
    undo = ExitStack()
    undo.callback(torch.set_rng_state, torch.get_rng_state())
    for device in _with_generators(devices):
        module = module_of(device)
        undo.callback(module.set_rng_state, module.get_rng_state(device), device)
    return undo.close


@contextmanager
def draws_undone(*devices: torch.device) -> Iterator[None]:
    put_back = _saved_draws(*devices)
    try:
        yield
    finally:
        put_back()


@contextmanager
def repeatable_draws(*devices: torch.device) -> Iterator[Callable[[], None]]:
    """For a call that may be made again. Yields a function that rewinds the generators for that.

    It does nothing if two such blocks have overlapped, or a thread would get its noise twice.
    """
    with _lock:
        _is_alone[block := object()], put_back = True, _saved_draws(*devices)
        if len(_is_alone) > 1:
            _is_alone.update(dict.fromkeys(_is_alone, False))

    def rewind() -> None:
        with _lock:
            if _is_alone[block]:
                put_back()

    try:
        yield rewind
    finally:
        with _lock:
            del _is_alone[block]


def reseed(seed: int, *devices: torch.device) -> None:
    """Seed the CPU and these devices. Call it inside `draws_undone`."""
    torch.default_generator.manual_seed(seed)
    _seed_gpus(seed, devices)


def _seed_gpus(seed: int, devices: tuple[torch.device, ...]) -> None:
    for device in _with_generators(devices):
        state = torch.Generator(device).manual_seed(seed).get_state()
        module_of(device).set_rng_state(state, device)


@contextmanager
def seeded(seed: int, *devices: torch.device) -> Iterator[None]:
    with draws_undone(*devices):
        reseed(seed, *devices)
        yield


def draws_aside(*devices: torch.device) -> AbstractContextManager[None]:
    """`draws_undone` for a block whose numbers do not matter, while other threads may be drawing.

    It has a seed of its own, so what those threads draw meanwhile does not come again afterwards.
    """
    return seeded(secrets.randbits(63), *devices)


def seed_apart(device: torch.device) -> None:
    """Seed a GPU from the CPU's generator. After `torch.manual_seed`, all GPUs would draw alike.

    The old state is not put back, since threads that overlap could then get the same numbers.
    """
    _seed_gpus(int(torch.randint(2**62, (), device="cpu")), (device,))
