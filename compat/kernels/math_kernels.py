"""Kernels of element-wise maths, reductions and running sums."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchtfutil.compat.ir.fx_nodes import is_float
from torchtfutil.compat.ir.kernel import Continuity, Speller, kernel, spells
from torchtfutil.compat.ir.shapes import Sizes
from torchtfutil.compat.kernels.torch_kernels import spell_reduction

_SELU_SCALE = 1.0507009873554805
_ACCUMULATORS = {
    "sum": (torch.cumsum, 0),
    "product": (torch.cumprod, 1),
    "logsumexp": (torch.logcumsumexp, -math.inf),
}


@kernel(continuity=Continuity.BOUNDED)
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


def floor_divide(x: Tensor, y: Tensor) -> Tensor:
    """TensorFlow floors the rounded quotient, so 1 // 0.1 is 10, where torch gives 9."""
    return (x / y).floor() if x.is_floating_point() else torch.floor_divide(x, y)


@kernel(pole=0, pointwise=True, in_place=torch.sqrt_, spelling=lambda s, x: s.call(torch.sqrt, x))
def sqrt(x: Tensor) -> Tensor:
    return _maskable(x.sqrt())


@kernel(pole=0, pointwise=True, in_place=torch.rsqrt_, spelling=lambda s, x: s.call(torch.rsqrt, x))
def rsqrt(x: Tensor) -> Tensor:
    return _maskable(x.rsqrt())


@kernel(pole=0, spelling=lambda s, x: s.call(torch.reciprocal, x))
def reciprocal(x: Tensor) -> Tensor:
    return _maskable(x.reciprocal())


def _maskable(y: Tensor) -> Tensor:
    """Where `y` is masked, TensorFlow 1 hands back a gradient of 0, and torch 0 times infinity."""
    if not torch.compiler.is_compiling() and y.grad_fn is not None:
        y.grad_fn.register_hook(_zero_where_masked)
    return y


def _zero_where_masked(results: tuple[Tensor], given: tuple[Tensor | None]) -> tuple[Tensor]:
    if given[0] is None:
        return results
    return (torch.where((given[0] == 0) & results[0].isnan(), 0, results[0]),)


@kernel(continuity=Continuity.UNBOUNDED)
def pass_through(x: Tensor, value: Tensor) -> Tensor:
    if not x.requires_grad:
        return value.detach()
    return value.detach() + torch.where(x.isfinite(), x - x.detach(), 0)


@kernel(continuity=Continuity.BOUNDED, pointwise=True, in_place=F.elu_)
def elu(x: Tensor) -> Tensor:
    """At 0 TensorFlow takes the derivatives from the right, and torch from the left."""
    return torch.where(x < 0, F.elu(x), x) if x.requires_grad else F.elu(x)


@kernel(continuity=Continuity.BOUNDED)
def selu(x: Tensor) -> Tensor:
    """See `elu`."""
    return torch.where(x < 0, F.selu(x), x * _SELU_SCALE) if x.requires_grad else F.selu(x)


@kernel(continuity=Continuity.BOUNDED)
def amax(x: Tensor, axes: Sizes, keepdims: bool) -> Tensor:
    return _candidates(x, axes, lowest(x)).amax(tuple(axes), keepdims)


def lowest(x: Tensor) -> float:
    return -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min


@kernel(continuity=Continuity.BOUNDED)
def amin(x: Tensor, axes: Sizes, keepdims: bool) -> Tensor:
    highest = math.inf if x.is_floating_point() else torch.iinfo(x.dtype).max
    return _candidates(x, axes, highest).amin(tuple(axes), keepdims)


def _candidates(x: Tensor, axes: Sizes, loser: float) -> Tensor:
    """TensorFlow 1 starts from `loser`, which is thus the result of no values, and skips NaN."""
    if any(x.shape[axis] == 0 for axis in axes):
        return x.sum(tuple(axes), True, dtype=x.dtype) + loser
    return without_nan(x, loser)


def argmax(x: Tensor, axis: int) -> Tensor:
    return without_nan(x, -math.inf).argmax(axis)


def argmin(x: Tensor, axis: int) -> Tensor:
    return without_nan(x, math.inf).argmin(axis)


@kernel(needs_float32=True)
def polygamma(order: Tensor, x: Tensor) -> Tensor:
    n = order.clamp(min=1)
    higher = (2 * (n % 2) - 1) * torch.lgamma(n + 1).exp() * torch.special.zeta(n + 1, x)
    return torch.where(order == 0, torch.digamma(x), higher)


@kernel(continuity=Continuity.BOUNDED, pointwise=True)
def maximum(x: Tensor, y: Tensor) -> Tensor:
    """As in TensorFlow 1, `x` wins a tie, with its gradient, and wins if either is NaN."""
    if torch.is_grad_enabled() and (x.requires_grad or y.requires_grad):
        return torch.where(x < y, y, x)
    return torch.maximum(x, without_nan(y, -math.inf))  # many times faster


@kernel(continuity=Continuity.BOUNDED, pointwise=True)
def minimum(x: Tensor, y: Tensor) -> Tensor:
    if torch.is_grad_enabled() and (x.requires_grad or y.requires_grad):
        return torch.where(x > y, y, x)
    return torch.minimum(x, without_nan(y, math.inf))


@spells(maximum, minimum)
def _spell_extreme(s: Speller, a: Any, b: Any) -> str:
    is_maximum = s.node.target is maximum
    if s.number(b) is not b:
        return f"{s(a)}.clamp({'min' if is_maximum else 'max'}={s(s.number(b))})"
    return f"torch.where({s(a)} {'<' if is_maximum else '>'} {s(b)}, {s(b)}, {s(a)})"


def without_nan(x: Tensor, value: float) -> Tensor:
    return x.nan_to_num(value, math.inf, -math.inf) if x.is_floating_point() else x


@kernel(continuity=Continuity.UNBOUNDED, measures=True)
def mean(x: Tensor, axes: Sizes, keepdims: bool) -> Tensor:
    if x.is_floating_point():
        return x.mean(tuple(axes), keepdims)
    count = math.prod(x.shape[axis] for axis in axes)
    return x.sum(tuple(axes), keepdims).div(max(count, 1), rounding_mode="trunc")


@spells(mean)
def _spell_mean(s: Speller, *args: Any) -> str | None:
    return spell_reduction(s, *args) if is_float(s.node) else None


@kernel(continuity=Continuity.UNBOUNDED)
def product(x: Tensor, axes: Sizes, keepdims: bool) -> Tensor:
    for axis in sorted(axes, reverse=True):
        x = x.prod(axis, keepdims)
    return x
