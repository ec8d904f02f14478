"""Calls on integers of a type that torch has no kernel for. They are made in int64.

A cast back keeps the lowest bits, so the result wraps round as TensorFlow's does.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from torchtfutil.base.structures import TUPLES
from torchtfutil.compat.ir import dtypes
from torchtfutil.compat.ir.dtypes import DType, int64
from torchtfutil.compat.ir.kernel import Cost, kernel_of
from torchtfutil.compat.kernels import (
    array_kernels,
    math_kernels,
    neural_kernels,
    unsigned_kernels,
    value_kernels,
    window_kernels,
)
from torchtfutil.compat.trace.tensor import Tensor

_UINT64 = dtypes.BY_NAME["uint64"]
# torch stores these, and has hardly any kernel for them.
_UNSIGNED = frozenset(dtypes.BY_NAME[f"uint{bits}"] for bits in (16, 32, 64))
# What single kernels lack besides.
_LACKING = {
    math_kernels.argmax: dtypes.bool_,
    math_kernels.argmin: dtypes.bool_,
    window_kernels.convolve_transposed: dtypes.int32,
}

# A uint64 keeps its bits in an int64, which suits any kernel that moves, adds or multiplies.
# These compare values, and hand some of them on.
_COMPARING = (
    *(torch.lt, torch.le, torch.gt, torch.ge, math_kernels.maximum, math_kernels.minimum),
    *(math_kernels.amax, math_kernels.amin, math_kernels.argmax, math_kernels.argmin),
    *(array_kernels.sort, array_kernels.sort_order, array_kernels.search_sorted),
    *(neural_kernels.top_indices, neural_kernels.first_maximum),
    *(neural_kernels.positions_of_maxima, window_kernels.pool),
)
_FOR_UINT64: dict[Any, Callable[..., Any]] = {
    math_kernels.floor_divide: unsigned_kernels.quotient,
    math_kernels.truncating_divide: unsigned_kernels.quotient,
    torch.remainder: unsigned_kernels.remainder,
    torch.fmod: unsigned_kernels.remainder,
    torch.bitwise_right_shift: unsigned_kernels.right_shift,
    torch.pow: unsigned_kernels.power,
    math_kernels.mean: unsigned_kernels.mean,
    torch.abs: value_kernels.identity,
    torch.relu: value_kernels.identity,
    torch.sign: unsigned_kernels.sign,
    F.relu6: unsigned_kernels.relu6,
    array_kernels.reduce_segments: unsigned_kernels.reduce_segments,
    array_kernels.scatter_reduced: unsigned_kernels.scatter_reduced,
}


@dataclass(frozen=True)
class Widening:
    """One call. `emit` and `context` are the tracer's, which imports this file."""

    emit: Callable[..., Tensor]
    context: Any
    function: Callable[..., Any]
    narrow: frozenset[DType]

    @property
    def kernel(self) -> Callable[..., Any]:
        has_own = _UINT64 in self.narrow and self.function in _FOR_UINT64
        return _FOR_UINT64[self.function] if has_own else self.function

    def operand(self, x: Any) -> Any:
        if type(x) is int and x >= 2**63:
            return x - 2**64
        if not (isinstance(x, Tensor) and x.dtype in self.narrow):
            return x
        return self._ordered(self._cast("widened", x, int64, role="plumbing"), x.dtype)

    def dtype(self, declared: DType) -> DType:
        return int64 if declared in self.narrow else declared

    def result(self, op: str, y: Tensor, declared: DType, name: str | None) -> Tensor:
        return self._cast(op, self._ordered(y, declared), declared, name=name)

    def _cast(self, op: str, x: Tensor, dtype: DType, **given: Any) -> Tensor:
        args = (value_kernels.cast, self.context, x, dtype.torch)
        return self.emit(op, *args, shape=x.static_shape, dtype=dtype, **given)

    def _ordered(self, x: Tensor, declared: DType) -> Tensor:
        if declared is not _UINT64 or self.function not in _COMPARING:
            return x
        kind = {"shape": x.static_shape, "dtype": int64, "role": "plumbing"}
        return self.emit("widened", unsigned_kernels.in_order, x, **kind)


def widening_for(
    emit: Any, context: Any, function: Any, args: Sequence[Any], results: Sequence[DType]
) -> Widening | None:
    """None where torch has the kernel, or where the kernel must see the type itself.

    That holds for views, for casts and all else that takes the context, and for encoders.
    """
    leaves = list(TUPLES.leaves(args))
    given = {x.dtype for x in leaves if isinstance(x, Tensor)}
    narrow = frozenset(x for x in given if x in _UNSIGNED or x is _LACKING.get(function))
    if not narrow or kernel_of(function).cost is Cost.FREE or function is value_kernels.identity:
        return None
    if any(x is context for x in leaves) or dtypes.string in given.union(results):
        return None
    return Widening(emit, context, function, narrow)
