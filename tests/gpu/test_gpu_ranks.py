"""Process groups on GPUs. Both tests need only one."""

import socket
import sys

import gpu_scenarios
import numpy as np
import pytest
import simulated_device
import simulated_ranks
import torch
import torch.distributed as dist
from support import finish, start

import torchtfutil as tfutil
from torchtfutil.base import process_group
from torchtfutil.training.replicas import Replicas


@pytest.fixture
def as_rank(gpu, monkeypatch):
    """Sets what torchrun would, which takes seconds to start."""
    if gpu.type == "mps":
        pytest.skip("ranks cannot exchange tensors on MPS")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def arrange(rank, count):
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        values = {"RANK": rank, "LOCAL_RANK": rank, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        values |= {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
        values |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
        for name, value in values.items():
            monkeypatch.setenv(name, str(value))

    return arrange


def test_training_with_loss_scaling_in_a_group_of_one(gpu, as_rank, tmp_path, monkeypatch, request):
    as_rank(0, 1)
    if gpu.type == simulated_device.NAME:
        simulated_ranks.install()
    monkeypatch.setattr(process_group, "_Shared", type("Own", (process_group._Shared,), {}))
    request.addfinalizer(process_group.leave)
    (G, _, _), state = gpu_scenarios.train(tmp_path, gpu.type, 8, precision="float16")
    own = {"cuda": "nccl" if dist.is_nccl_available() else "gloo", "sim": simulated_ranks.NAME}
    assert dist.get_backend() == own.get(gpu.type, "gloo")
    for each in state["optimizers"].values():
        assert 0 < each["loss_scaling_log2"] < 16.01
        assert each["slots"][0]["beta2_power"] < 1  # not every step was skipped

    # A lone rank sends nothing by itself, so the messages of a larger group are sent here.
    optimizer, variables = tfutil.Optimizer(), list(G.trainables.values())
    optimizer.register_gradients(sum(each.sum() for each in variables), variables)
    replicas = Replicas("T", optimizer._slots, optimizer._scale, None, G.device)
    for _ in range(2):
        counts = replicas.align(variables, {}, 2, False)
        means = replicas.average(variables, [2 * x.detach() for x in variables], counts)
        assert all(map(torch.equal, means, variables))
    mixed = [torch.arange(3, device=G.device), variables[0].bfloat16()]
    assert all(map(torch.equal, process_group.values_of(0, mixed, G.device), mixed))


def test_two_ranks(gpu, as_rank, tmp_path, request):
    processes = []
    for rank in range(2):
        as_rank(rank, 2)
        processes.append(start([sys.executable, gpu_scenarios.__file__, tmp_path, gpu.type]))
        request.addfinalizer(processes[-1].kill)
    for each in processes:
        finish(each)
    first, second = (torch.load(tmp_path / f"{rank}.pt", weights_only=False) for rank in range(2))

    if gpu.type != "cpu" and torch.get_device_module(gpu).device_count() > 1:
        assert (first["device"], second["device"]) == (0, 1)
    np.testing.assert_equal(first["built"][0], second["built"][0])
    assert first["built"][1] != second["built"][1]
    for outcomes, w, scale, waits in (first["queued"], second["queued"]):
        assert outcomes == [False, True, True]
        assert w == pytest.approx([-2, -2], rel=1e-5)  # Adam's steps have the length of the rate
        assert scale == pytest.approx(64 - 1 + 2 * 0.0005)
        assert len(waits) <= 1, waits  # for the checksums of the weights
    np.testing.assert_equal(first["trained"], second["trained"])
    assert first["trained"][0]["drift"] != 0
