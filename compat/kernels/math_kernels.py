"""Run-time primitives of element-wise and cumulative maths."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from torchtfutil.compat.kernels.kernels import Sizes, without_nan

_SELU_SCALE = 1.0507009873554805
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


def floor_divide(x: Tensor, y: Tensor) -> Tensor:
    """TensorFlow floors the rounded quotient, so 1 // 0.1 is 10, where torch gives 9."""
    return (x / y).floor() if x.is_floating_point() else torch.floor_divide(x, y)


def sqrt(x: Tensor) -> Tensor:
    return _maskable(x.sqrt())


def rsqrt(x: Tensor) -> Tensor:
    return _maskable(x.rsqrt())


def reciprocal(x: Tensor) -> Tensor:
    return _maskable(x.reciprocal())


def _maskable(y: Tensor) -> Tensor:
    """Where `y` is masked, TensorFlow 1 hands back a gradient of 0, and torch 0 times infinity."""
    if not torch.compiler.is_compiling() and y.grad_fn is not None:
        y.grad_fn.register_hook(_zero_where_masked)
    return y


# Not nested in `_maskable`: torch 2.9 cannot compile a nested function with `|` in its annotations.
def _zero_where_masked(results: tuple[Tensor], given: tuple[Tensor | None]) -> tuple[Tensor]:
    if given[0] is None:
        return results
    return (torch.where((given[0] == 0) & results[0].isnan(), 0, results[0]),)


def pass_through(x: Tensor, value: Tensor) -> Tensor:
    if not x.requires_grad:
        return value.detach()
    return value.detach() + torch.where(x.isfinite(), x - x.detach(), 0)


def elu(x: Tensor) -> Tensor:
    """At 0 TensorFlow takes the derivatives from the right, and torch from the left."""
    return torch.where(x < 0, F.elu(x), x) if x.requires_grad else F.elu(x)


def selu(x: Tensor) -> Tensor:
    """See `elu`."""
    return torch.where(x < 0, F.selu(x), x * _SELU_SCALE) if x.requires_grad else F.selu(x)


def amax(x: Tensor, axes: Sizes, keepdims: bool) -> Tensor:
    lowest = -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min
    return _candidates(x, axes, lowest).amax(tuple(axes), keepdims)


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


def polygamma(order: Tensor, x: Tensor) -> Tensor:
    n = order.clamp(min=1)
    higher = (2 * (n % 2) - 1) * torch.lgamma(n + 1).exp() * torch.special.zeta(n + 1, x)
    return torch.where(order == 0, torch.digamma(x), higher)
