"""Run-time primitives of element-wise and cumulative maths."""

import math

import torch
from torch import Tensor

_ACCUMULATORS = {
    "sum": (torch.cumsum, 0),
    "product": (torch.cumprod, 1),
    "logsumexp": (torch.logcumsumexp, -math.inf),
}


def accumulate(x: Tensor, kind: str, axis: int, exclusive: bool, reverse: bool) -> Tensor:
    function, neutral = _ACCUMULATORS[kind]
    x = x.flip(axis) if reverse else x
    if exclusive and x.shape[axis]:
        first = torch.full_like(x.narrow(axis, 0, 1), neutral)
        x = torch.cat([first, x.narrow(axis, 0, x.shape[axis] - 1)], axis)
    y = function(x, axis).to(x.dtype)  # torch widens integers
    return y.flip(axis) if reverse else y


def divide_no_nan(x: Tensor, y: Tensor) -> Tensor:
    zero = y == 0
    return torch.where(zero, 0, x / torch.where(zero, 1, y))  # the inner one keeps gradients finite


def multiply_no_nan(x: Tensor, y: Tensor) -> Tensor:
    return torch.where((y == 0) & ~x.isfinite(), 0, x) * y


def xdivy(x: Tensor, y: Tensor) -> Tensor:
    zero = x == 0
    return torch.where(zero, 0, x / torch.where(zero, 1, y))


def xlogy(x: Tensor, y: Tensor) -> Tensor:
    return x * torch.where(x == 0, 1, y).log()


def truncating_divide(x: Tensor, y: Tensor) -> Tensor:
    return torch.div(x, y, rounding_mode="trunc")


def polygamma(order: Tensor, x: Tensor) -> Tensor:
    n = order.clamp(min=1)
    higher = (2 * (n % 2) - 1) * torch.lgamma(n + 1).exp() * torch.special.zeta(n + 1, x)
    return torch.where(order == 0, torch.digamma(x), higher)
