"""Networks compute in true float32, and leave torch's switch for TF32 as it was."""

import pytest
import torch
from tf32_support import rounds
from torch import nn

import torchtfutil as tfutil

cudnn = torch.backends.cudnn


@pytest.fixture(params=["torch", "passes", "plain"])
def net(request, critic):
    if request.param == "torch":
        layers = nn.Sequential(nn.Conv2d(3, 2, 3), nn.Tanh(), nn.Conv2d(2, 1, 3), nn.Tanh())
        return tfutil.Network("N", layers, input_shapes=[[None, 3, 8, 12]])
    return critic.use_passes(request.param == "passes")


@pytest.mark.parametrize("by", ["leaf", "computed", "weight"])
def test_calls_and_their_derivatives_are_true_float32(net, by):
    x, weights = torch.randn(4, 3, 8, 12, requires_grad=True), list(net.trainables.values())
    assert rounds(lambda: net.run(x))[0] == {False}
    seen, y = rounds(lambda: net(x if by == "leaf" else x * 2, return_as_list=True)[0].sin().sum())
    assert seen == {False}
    for _ in range(2):
        source = weights[0] if by == "weight" else x
        seen, (slope,) = rounds(lambda: torch.autograd.grad(y, source, create_graph=True))  # noqa: B023
        assert seen == {False}
        y = slope.square().sum()
    assert rounds(y.backward)[0] == {False}
    assert rounds(lambda: nn.Conv2d(3, 1, 3)(x).sum().backward())[0] == {True}


def test_the_switch_is_put_back_after_a_failure(net):
    x = torch.randn(4, 3, 8, 12, requires_grad=True)
    x.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        net(x, return_as_list=True)[0].sum().backward()
    assert cudnn.allow_tf32


def test_the_user_can_ask_for_tf32(net):
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        assert rounds(lambda: net.run(torch.randn(4, 3, 8, 12)))[0] == {True}
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False
