"""Augmentation on a GPU."""

import pytest
import torch
from support import assert_close

import torchtfutil as tfutil


def two_derivatives(x):
    torch.manual_seed(1)
    y = tfutil.Augmenter(0.8)(x.requires_grad_())
    (first,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
    return y, first, torch.autograd.grad(first.square().sum(), x)[0]


@pytest.mark.parametrize(
    ("shape", "kind"), [((4, 3, 40, 24), "gpu"), ((2, 1, 4, 4), "gpu"), ((4, 3, 9, 8), "mps")]
)
def test_values_and_two_derivatives_are_those_of_the_cpu(request, shape, kind):
    x, gpu = torch.randn(shape), request.getfixturevalue(kind)
    for got, expected in zip(two_derivatives(x.to(gpu)), two_derivatives(x), strict=True):
        assert_close(got, expected, 1e-3)


def test_it_never_waits_for_the_device(gpu, waits):
    x = torch.randn(4, 3, 19, 23, device=gpu)
    with waits() as found:
        results = two_derivatives(x)
    assert found == []
    assert all(each.device == gpu for each in results)
