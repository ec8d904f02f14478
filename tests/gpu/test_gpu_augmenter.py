"""Augmentation and the path-length penalty on a GPU."""

import numpy as np
import pytest
import torch
from support import assert_close

import torchtfutil as tfutil
from torchtfutil.gan import snapshots


def two_derivatives(x):
    torch.manual_seed(1)
    y = tfutil.Augmenter(0.8)(x.requires_grad_())
    (first,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
    return y, first, torch.autograd.grad(first.square().sum(), x)[0]


@pytest.mark.parametrize("shape", [(4, 3, 40, 24), (2, 1, 4, 4)])
def test_values_and_two_derivatives_are_those_of_the_cpu(gpu, shape):
    x = torch.randn(shape)
    for got, expected in zip(two_derivatives(x.to(gpu)), two_derivatives(x), strict=True):
        assert_close(got, expected, 1e-3)


def test_it_never_waits_for_the_device(gpu, waits):
    x = torch.randn(4, 3, 19, 23, device=gpu)
    with waits() as found:
        results = two_derivatives(x)
    assert found == []
    assert all(each.device == gpu for each in results)


@pytest.mark.parametrize("precision", ["float32", "float16", "bfloat16"])
def test_a_run_adapts_and_measures_paths(gpu, styled, tmp_path, precision):
    images = np.random.randint(256, size=[21, 3, 8, 12]).astype(np.uint8)
    np.savez(tmp_path / "data.npz", images=images, labels=np.arange(21) % 2)
    options = {"data": tmp_path / "data.npz", "kimg": 0.16, "batch": 8, "precision": precision}
    options |= {"augment_strength": 0.5, "augment_target": 0.99, "pl_weight": 2, "pl_interval": 1}
    pair = styled, tfutil.Network("D", "critics.conditional")
    networks = tfutil.train(tmp_path / "run", fine_tune=pair, device=gpu, **options)
    assert {each.device.type for each in networks} == {gpu.type}
    state = snapshots.read(tmp_path / "run").state
    assert 0 < state["augmenter"]["strength"] < 0.5
    assert state["progress"]["mean_path_length"] > 0
