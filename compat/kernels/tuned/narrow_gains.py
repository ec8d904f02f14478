"""Gains in float32 on both sides of a convolution in 16 bits."""

import math

import torch
from torch import Tensor

from torchtfutil.compat.ir.kernel import Continuity, kernel


@kernel(
    continuity=Continuity.UNBOUNDED,
    pointwise=True,
    spelling=lambda s, x, gains: f"({s(x)} * {s(gains)}).to({s(x)}.dtype)",
)
def scaled(x: Tensor, gains: Tensor) -> Tensor:
    """In the type of `x`, in which the gains themselves need not fit."""
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or len(gains) != len(x):
        return (x * gains).to(x.dtype)
    return torch.mul(x, gains, out=torch.empty_like(x))


def filter_norms(w: Tensor, is_transposed: bool) -> Tensor:
    """For each output channel, a power of two that is at least the norm of its filter."""
    squares = w.detach().square().sum((0 if is_transposed else 1, 2, 3), keepdim=True)
    return power_of_two(squares.sqrt())


def headroom(before: Tensor, after: Tensor, taps: int) -> Tensor:
    """A factor for each sample, to divide the gains `before` a filter and multiply those `after`.

    No gain before the filter then exceeds 1. Either no gain after it is below 1, so that the filter
    gives no more than the final result. Or the filter, whose norm is 1 at the most, gives no more
    than the largest activation.
    """
    least = before.detach().abs().amax(1, keepdim=True)
    wanted = after.detach().abs().amin(1, keepdim=True).reciprocal()
    return power_of_two(torch.maximum(least, torch.minimum(wanted, least * math.sqrt(taps))))


def power_of_two(x: Tensor) -> Tensor:
    """The next one, which scales without rounding. It is 1 for 0 and for what is not finite."""
    return 2 ** x.log2().ceil().nan_to_num(0, 0, 0)
