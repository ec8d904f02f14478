"""Towers of torch code on several GPUs, against the mathematics."""

import pytest
import torch
from support import assert_close, randn

import torchtfutil as tfutil
from torchtfutil import towers, video
from torchtfutil.backend.operations import device_name

START, BATCHES = randn(3), randn(2, 4, 3, seed=1)
GRADIENT = (2 * START * BATCHES**2).sum(1).mean(0)


@pytest.fixture(autouse=True)
def names(gpu):
    """TensorFlow's, for two towers."""
    with tfutil.create_session({"device": gpu}):
        yield [f"/gpu:{k % torch.get_device_module(gpu).device_count()}" for k in range(2)]


@pytest.mark.parametrize("is_scaled", [False, True])
def test_towers_share_a_variable(gpu, names, is_scaled):
    losses, w = [], tfutil.get_variable("w", initializer=START)
    for index, (name, batch) in enumerate(zip(names, BATCHES, strict=True)):
        with towers.TowerContext(f"tower{index}", True), towers.device(name) as device:
            assert device == torch.device(gpu.type, int(name[-1]))
            losses.append((torch.tensor(batch) * w.to(device)).square())
            assert device_name(losses[-1].device) == f"/device:GPU:{name[-1]}"
    opt = tfutil.Optimizer("T", "tf.train.GradientDescentOptimizer", 0.1, is_scaled, 20)
    pairs = video.compute_averaged_gradients(opt, losses)
    assert_close(pairs[0][0], GRADIENT)
    assert video.apply_gradients(opt, pairs)
    assert_close(w, START - 0.1 * GRADIENT)


def test_towers_draw_numbers_of_their_own_after_a_seed(names):
    def draws():
        torch.manual_seed(1)
        for name in names * 2:
            with towers.device(name):
                yield from torch.randn(3).tolist()

    first = list(draws())
    assert len(set(first)) == 12
    assert list(draws()) == first


def test_towers_with_a_variable_each(names):
    pairs = []
    for index, (name, batch) in enumerate(zip(names, BATCHES, strict=True)):
        with towers.device(name):
            w = tfutil.get_variable(f"w{index}", initializer=START)
            pairs.append([(*torch.autograd.grad((torch.tensor(batch) * w).square().sum(), w), w)])
    grads, variables = video.split_grad_list(pairs)
    for ((gradient, w),) in video.merge_grad_list(video.allreduce_grads(grads, True), variables):
        assert gradient.device == w.device
        assert_close(gradient, GRADIENT)
    assert [each.device.index for (each,) in variables] == [int(name[-1]) for name in names]
