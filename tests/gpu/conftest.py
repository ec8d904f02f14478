"""These tests run on a real GPU if there is one, and on a simulated one with `--gpu sim`."""

import warnings
from contextlib import contextmanager, nullcontext

import pytest
import simulated_device
import torch


@pytest.fixture(autouse=True)
def gpu(request):
    if request.config.option.gpu is None:
        pytest.skip("needs a GPU, or --gpu sim")
    return torch.empty(0, device=request.config.option.gpu).device


@pytest.fixture
def logged(gpu):
    """`with logged() as log` lists the calls, transfers and waits of a block."""
    if gpu.type != simulated_device.NAME:
        pytest.skip("only a simulated GPU keeps a log")
    return simulated_device.logged


@contextmanager
def _simulated_waits():
    with simulated_device.logged() as log:
        yield log.waits


@contextmanager
def _cuda_waits():
    """torch reports the waits that copies and reads imply, and not those for an event."""
    found = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield found
        finally:
            torch.cuda.set_sync_debug_mode("default")
    for each in caught:
        if "called a synchronizing" in str(each.message):
            found.append(("wait", f"{each.filename}:{each.lineno}"))


@pytest.fixture
def waits(gpu):
    """After `with waits() as found`, that lists where the host has waited for the GPU."""
    if gpu.type not in ("cuda", simulated_device.NAME):
        pytest.skip(f"{gpu.type} does not report waits")
    return _cuda_waits if gpu.type == "cuda" else _simulated_waits


@pytest.fixture
def mps(gpu):
    """A GPU without float64."""
    if gpu.type not in ("mps", simulated_device.NAME):
        pytest.skip("needs MPS, or --gpu sim")
    with nullcontext() if gpu.type == "mps" else simulated_device.like_mps():
        yield gpu
