"""Operations that reduce an axis, or accumulate along it."""

from collections.abc import Callable
from typing import Any

import torch

from torchtfutil.compat.ir import dtypes
from torchtfutil.compat.kernels import math_kernels
from torchtfutil.compat.ops import arithmetic, types
from torchtfutil.compat.ops.registry import either, tf, tf_math
from torchtfutil.compat.trace import Tensor, convert, emit, emit_like
from torchtfutil.compat.trace.conversion import as_axes, as_axis


def reduction(op: str, function: Any) -> Callable[..., Tensor]:
    def apply(
        input_tensor: Any,
        axis: Any = None,
        keepdims: Any = None,
        name: str | None = None,
        reduction_indices: Any = None,
        keep_dims: Any = None,
    ) -> Tensor:
        x, axis = convert(input_tensor), either(axis, reduction_indices)
        keep = bool(either(keepdims, keep_dims))
        axes = sorted(set(as_axes(range(x.rank) if axis is None else axis, x.rank)))
        if not axes:  # torch would read an empty list as all axes
            return types.identity(x, name)
        sizes = enumerate(x.dims)
        shape = tuple(1 if i in axes else size for i, size in sizes if keep or i not in axes)
        kernel = torch.mean if function is math_kernels.mean and x.dtype.is_complex else function
        result = emit_like(op, kernel, x, axes, keep, shape=shape, name=name)
        # torch widens integer sums to 64 bits.
        return types.retyped(result, x.dtype) if x.dtype.is_integer else result

    return apply


reduce_sum = tf_math("reduce_sum")(reduction("Sum", torch.sum))
reduce_mean = tf_math("reduce_mean")(reduction("Mean", math_kernels.mean))
reduce_prod = tf_math("reduce_prod")(reduction("Prod", math_kernels.product))
reduce_max = tf_math("reduce_max")(reduction("Max", math_kernels.amax))
reduce_min = tf_math("reduce_min")(reduction("Min", math_kernels.amin))
reduce_all = tf_math("reduce_all")(reduction("All", torch.all))
reduce_any = tf_math("reduce_any")(reduction("Any", torch.any))
reduce_logsumexp = tf_math("reduce_logsumexp")(reduction("ReduceLogSumExp", torch.logsumexp))


@tf("math.reduce_variance")
def reduce_variance(
    input_tensor: Any, axis: Any = None, keepdims: bool = False, name: str | None = None
) -> Tensor:
    x = convert(input_tensor)
    squares = arithmetic.squared_difference(x, reduce_mean(x, axis, True))
    return reduce_mean(squares, axis, keepdims, name)


@tf("math.reduce_std")
def reduce_std(
    input_tensor: Any, axis: Any = None, keepdims: bool = False, name: str | None = None
) -> Tensor:
    return arithmetic.sqrt(reduce_variance(input_tensor, axis, keepdims), name)


@tf("math.reduce_euclidean_norm")
def reduce_euclidean_norm(
    input_tensor: Any, axis: Any = None, keepdims: bool = False, name: str | None = None
) -> Tensor:
    x = convert(input_tensor)
    return arithmetic.sqrt(reduce_sum(x * types.conj(x), axis, keepdims), name)


@tf_math("count_nonzero")
def count_nonzero(
    input_tensor: Any = None,
    axis: Any = None,
    keepdims: Any = None,
    dtype: Any = dtypes.int64,
    name: str | None = None,
    reduction_indices: Any = None,
    keep_dims: Any = None,
    input: Any = None,
) -> Tensor:
    hits = types.cast(arithmetic.not_equal(convert(either(input, input_tensor)), 0), dtypes.int64)
    return types.cast(reduce_sum(hits, axis, keepdims, name, reduction_indices, keep_dims), dtype)


def _register_position(kind: str) -> Callable[..., Tensor]:
    def position(
        input: Any,
        axis: Any = None,
        name: str | None = None,
        dimension: Any = None,
        output_type: Any = dtypes.int64,
    ) -> Tensor:
        x, axis = convert(input), either(axis, dimension)
        axis = 0 if axis is None else as_axis(axis, x.rank)
        shape = x.dims[:axis] + x.dims[axis + 1 :]
        op, function = f"Arg{kind.title()}", getattr(math_kernels, f"arg{kind}")
        found = emit(op, function, x, axis, shape=shape, dtype=dtypes.int64, name=name)
        return types.cast(found, output_type)

    @tf(f"arg_{kind}")
    def older(
        input: Any, dimension: Any, output_type: Any = dtypes.int64, name: str | None = None
    ) -> Tensor:
        return position(input, dimension, name, output_type=output_type)

    return tf_math(f"arg{kind}")(position)


argmax, argmin = _register_position("max"), _register_position("min")


def _running(op: str, kind: str) -> Callable[..., Tensor]:
    def apply(
        x: Any,
        axis: Any = 0,
        exclusive: bool = False,
        reverse: bool = False,
        name: str | None = None,
    ) -> Tensor:
        x = convert(x)
        args = (x, kind, as_axis(axis, x.rank), bool(exclusive), bool(reverse))
        return emit_like(op, math_kernels.accumulate, *args, name=name)

    return apply


cumsum = tf_math("cumsum")(_running("Cumsum", "sum"))
cumprod = tf_math("cumprod")(_running("Cumprod", "product"))
tf("math.cumulative_logsumexp")(_running("CumulativeLogsumexp", "logsumexp"))
