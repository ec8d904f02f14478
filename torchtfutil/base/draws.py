"""Blocks that leave the caller's random numbers as they were.

They touch only the CPU and the devices that are named. `torch.manual_seed` would also seed every
other GPU, and nothing would put those back.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

import torch

from torchtfutil.base.devices import module_of


def _with_generators(devices: tuple[torch.device, ...]) -> set[torch.device]:
    return {each for each in devices if hasattr(module_of(each), "get_rng_state")}


def saved_draws(*devices: torch.device) -> Callable[[], None]:
    """A function that puts the generators back as they are now."""
    undo = ExitStack()
    undo.callback(torch.set_rng_state, torch.get_rng_state())
    for device in _with_generators(devices):
        module = module_of(device)
        undo.callback(module.set_rng_state, module.get_rng_state(device), device)
    return undo.close


@contextmanager
def draws_undone(*devices: torch.device) -> Iterator[None]:
    put_back = saved_draws(*devices)
    try:
        yield
    finally:
        put_back()


def reseed(seed: int, *devices: torch.device) -> None:
    """For use inside such a block."""
    torch.default_generator.manual_seed(seed)
    for device in _with_generators(devices):
        state = torch.Generator(device).manual_seed(seed).get_state()
        module_of(device).set_rng_state(state, device)


@contextmanager
def seeded(seed: int, *devices: torch.device) -> Iterator[None]:
    with draws_undone(*devices):
        reseed(seed, *devices)
        yield


def own_draws(device: torch.device) -> AbstractContextManager[None]:
    """For a tower. After `torch.manual_seed`, all GPUs would draw the same numbers."""
    return seeded(int(torch.randint(2**62, (), device="cpu")), device)
