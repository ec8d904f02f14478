"""Kernels for uint64 values whose bits are held as int64, where the two types disagree."""

import math

import torch
from torch import Tensor

from torchtfutil.compat.ir.kernel import kernel
from torchtfutil.compat.ir.shapes import Sizes
from torchtfutil.compat.kernels import array_kernels

_TOP_BIT = -(2**63)


def in_order(x: Tensor) -> Tensor:
    """Numbers that compare as the unsigned ones do. It is its own inverse."""
    return x + _TOP_BIT


def quotient(x: Tensor, y: Tensor) -> Tensor:
    """Half of `x` is a positive int64. Twice its quotient falls short by 1 at most."""
    half = torch.where(x < 0, x // 2 + _TOP_BIT, x // 2)
    nearly = torch.where(y < 0, 0, half // y * 2)
    return nearly + (in_order(x - nearly * y) >= in_order(y))


def remainder(x: Tensor, y: Tensor) -> Tensor:
    return x - quotient(x, y) * y


def right_shift(x: Tensor, places: Tensor) -> Tensor:
    return quotient(x, torch.ones_like(places) << places)


def power(x: Tensor, exponent: Tensor) -> Tensor:
    """From the 64th on, the lowest 64 bits of the powers repeat every 2**62 steps."""
    return x ** torch.where(exponent < 0, exponent % 2**62 + 2**62, exponent)


def mean(x: Tensor, axes: Sizes, keepdims: bool) -> Tensor:
    total, count = x.sum(tuple(axes), keepdims), math.prod(x.shape[axis] for axis in axes)
    return quotient(total, torch.full_like(total, max(count, 1)))


def sign(x: Tensor) -> Tensor:
    return (x != 0).long()


def relu6(x: Tensor) -> Tensor:
    return torch.where(x < 0, 6, x.clamp(max=6))


@kernel(lacking_on_mps=True)
def reduce_segments(x: Tensor, ids: Tensor, count: int, kind: str, empty: int) -> Tensor:
    if kind not in ("amax", "amin"):
        return array_kernels.reduce_segments(x, ids, count, kind, empty)
    found = in_order(array_kernels.reduce_segments(in_order(x), ids, count, kind, 0))
    members = array_kernels.reduce_segments(torch.ones_like(x), ids, count, "sum", 0)
    return torch.where(members > 0, found, empty)


@kernel(lacking_on_mps=True)
def scatter_reduced(x: Tensor, indices: Tensor, updates: Tensor, kind: str) -> Tensor:
    if kind == "prod":
        return array_kernels.scatter_reduced(x, indices, updates, kind)
    return in_order(array_kernels.scatter_reduced(in_order(x), indices, in_order(updates), kind))
