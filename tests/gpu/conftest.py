"""These tests run on the GPU that `--gpu` names: cuda, mps, or sim for a simulated one."""

from contextlib import nullcontext
from functools import partial

import gpu_waits
import pytest
import simulated_device
import torch


@pytest.fixture(autouse=True)
def gpu(request):
    if request.config.option.gpu is None:
        pytest.skip("needs --gpu cuda, mps or sim")
    return torch.empty(0, device=request.config.option.gpu).device


@pytest.fixture
def logged(gpu):
    """`with logged() as log` lists the calls, transfers and waits of a block."""
    if gpu.type != simulated_device.NAME:
        pytest.skip("only a simulated GPU keeps a log")
    return simulated_device.logged


@pytest.fixture
def waits(gpu):
    """After `with waits() as found`, that lists where the host has waited for the GPU."""
    if gpu.type not in ("cuda", simulated_device.NAME):
        pytest.skip(f"{gpu.type} does not report waits")
    return partial(gpu_waits.listed, gpu)


@pytest.fixture
def mps(gpu):
    """A GPU without float64."""
    if gpu.type not in ("mps", simulated_device.NAME):
        pytest.skip("needs MPS, or --gpu sim")
    with nullcontext() if gpu.type == "mps" else simulated_device.like_mps():
        yield gpu


@pytest.fixture
def strictest(request, gpu):
    """Any GPU. The simulated one refuses what either CUDA or MPS does."""
    return gpu if gpu.type == "cuda" else request.getfixturevalue("mps")
