"""`train` on a GPU."""

import random

import gpu_scenarios
import numpy as np
import pytest
import torch
from support import fixture_network
from tf32_support import rounds

import torchtfutil as tfutil
from torchtfutil.gan.losses import Losses


def counting(waits, counts):
    def around_step(step):
        with waits() as found:
            step()
        counts.append(found)

    return around_step


@pytest.mark.parametrize(
    "options",
    [
        {"precision": "float32", "augment_kinds": "blit,geometric,color"},
        {"precision": "float16", "accumulate": 2},
        {"precision": "bfloat16", "augment": "fixed", "loss": "wgan-gp"},
    ],
    ids=lambda options: options["precision"],
)
def test_a_step_waits_once(gpu, waits, tmp_path, options):
    counts = []
    networks, state = gpu_scenarios.train(tmp_path, gpu, 4, counting(waits, counts), **options)
    assert len(counts) == 4
    assert all(len(each) <= 1 for each in counts), counts
    assert {each.device for each in networks} == {gpu}
    if options["precision"] == "float16":
        assert any(each["loss_scaling_log2"] < 16 for each in state["optimizers"].values())
    else:
        assert state["progress"]["mean_path_length"] > 0
    if "augment" not in options:
        assert state["augmenter"]["strength"] < 0.3


def test_a_step_of_stored_source_waits_once(gpu, waits, tmp_path):
    counts, pair = [], (fixture_network("styled"), tfutil.Network("D", "critics.conditional"))
    options = {"fine_tune": pair, "pl_interval": 1, "r1_interval": 1}
    gpu_scenarios.train(tmp_path, gpu, 2, counting(waits, counts), **options)
    assert len(counts[1]) <= 1, counts[1]  # the first step traces the networks


def test_the_penalties_are_true_float32(gpu, tmp_path):
    seen, pair = [], (fixture_network("styled"), tfutil.Network("D", "critics.conditional"))
    options = {"fine_tune": pair, "pl_interval": 1, "r1_interval": 1}
    gpu_scenarios.train(tmp_path, gpu, 1, lambda step: seen.append(rounds(step)[0]), **options)
    assert seen == [{False}]


def test_a_step_that_fails_while_updates_are_queued_is_undone(gpu, tmp_path, monkeypatch):
    def fail(losses, *args, generator=Losses.generator):
        calls.append(1)
        if len(calls) == 3:  # D has taken two steps
            raise torch.OutOfMemoryError("No room")
        return generator(losses, *args)

    calls, (broken, whole) = [], (tmp_path / name for name in ("broken", "whole"))
    broken.mkdir(), whole.mkdir()
    options = {"precision": "float16", "fine_tune": gpu_scenarios.networks()}
    _, expected = gpu_scenarios.train(whole, gpu, 2, **options)
    monkeypatch.setattr(Losses, "generator", fail)
    with pytest.raises(tfutil.Error, match="The run is saved at 16 images"):
        gpu_scenarios.train(broken, gpu, 4, **options)
    got, wanted = (
        tfutil.load(each / "run/snapshot-000000016.safetensors", trust=True)
        for each in (broken, whole)
    )
    for role in ("G", "D", "Gs"):
        torch.testing.assert_close(got[role].vars, wanted[role].vars)
    for role in ("G", "D"):
        states = (
            each["optimizers"][role] | {"rule": 0, "names": 0}
            for each in (got["training"], expected)
        )
        torch.testing.assert_close(*states)


def test_a_run_needs_no_float64_and_leaves_the_generators_alone(strictest, tmp_path):
    def states():
        module = torch.get_device_module(strictest)
        own = [module.get_rng_state(index) for index in range(module.device_count())]
        return [each.tolist() for each in (torch.get_rng_state(), *own, np.random.get_state()[1])]

    options = {"fine_tune": gpu_scenarios.networks(), "augment_kinds": "geometric"}
    before = states(), random.getstate()
    _, state = gpu_scenarios.train(tmp_path, strictest, 1, precision="float16", **options)
    assert state["progress"]["steps"] == 1
    assert (states(), random.getstate()) == before
