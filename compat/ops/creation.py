"""Constants, ranges and masks."""

import math
from typing import Any

import torch

from torchtfutil.compat.ir import dtypes, shapes, supervisor
from torchtfutil.compat.kernels import array_kernels, value_kernels
from torchtfutil.compat.ops import arithmetic, arrangement, reductions, types
from torchtfutil.compat.ops.registry import tf
from torchtfutil.compat.trace import (
    CONTEXT,
    Size,
    Tensor,
    bounded,
    conversion,
    emit,
    emit_like,
    tracer,
)
from torchtfutil.compat.trace.conversion import as_ints, as_sizes, convert, convert_alike, static


@tf("constant")
def constant(
    value: Any,
    dtype: Any = None,
    shape: Any = None,
    name: str | None = None,
    verify_shape: bool = False,
) -> Tensor:
    return tracer.as_operation_result(_shaped(convert(value, dtype), shape, verify_shape), name)


def _shaped(x: Tensor, shape: Any, verify_shape: bool) -> Tensor:
    if shape is None:
        return x
    sizes, given = as_ints(shape), shapes.element_count(x.dims) or 0
    if (verify_shape and x.dims != tuple(sizes)) or given > math.prod(sizes) + (x.rank == 0):
        raise ValueError(f"a constant of shape {x.shape} does not fit shape {sizes}")
    if (value := tracer.static_value(x)) is None:
        raise TypeError(f"tf.constant takes a value, not {x!r}")
    count = math.prod(sizes)
    if given == 1 and not tracer.in_program():  # so that a large one takes no memory until it runs
        return fill(sizes, _rearranged(x, value, lambda each: each.reshape(())))
    supervisor.spend(supervisor.ARRAY_BYTES, count * x.dtype.size)

    def padded(values: torch.Tensor) -> torch.Tensor:
        flat = values.reshape(-1)
        last = flat[-1:] if given else flat.new_zeros(1)  # TensorFlow repeats the last value
        return torch.cat([flat, last.expand(max(count - given, 0))])[:count].reshape(sizes)

    return _rearranged(x, value, padded)


def _rearranged(x: Tensor, value: torch.Tensor, change: Any) -> Tensor:
    value, exact = change(value), None if x.exact is None else change(x.exact)
    return Tensor(tuple(value.shape), x.dtype, constant=value, exact=exact)


@tf("fill")
def fill(dims: Any, value: Any, name: str | None = None) -> Tensor:
    x, sizes = convert(value), as_sizes(dims)
    if x.constant is None or x.dtype.is_complex or x.dtype is dtypes.string:
        return arrangement.broadcast_to(x, dims, name)
    args = (value_kernels.fill, CONTEXT, sizes, x.number(), x.dtype.torch)
    with bounded(x.dtype, sizes):
        return emit("Fill", *args, shape=static(sizes), dtype=x.dtype, name=name)


@tf("zeros")
def zeros(shape: Any, dtype: Any = dtypes.float32, name: str | None = None) -> Tensor:
    return fill(shape, convert(b"" if dtypes.string == dtype else 0, dtype), name)


@tf("ones")
def ones(shape: Any, dtype: Any = dtypes.float32, name: str | None = None) -> Tensor:
    return fill(shape, convert(1, dtype), name)


@tf("zeros_like")
def zeros_like(
    tensor: Any, dtype: Any = None, name: str | None = None, optimize: bool = True
) -> Tensor:
    return zeros(arrangement.shape_of(tensor), dtype or convert(tensor).dtype, name)


@tf("ones_like")
def ones_like(
    tensor: Any, dtype: Any = None, name: str | None = None, optimize: bool = True
) -> Tensor:
    return ones(arrangement.shape_of(tensor), dtype or convert(tensor).dtype, name)


@tf("range")
def range_(
    start: Any, limit: Any = None, delta: Any = 1, dtype: Any = None, name: str | None = None
) -> Tensor:
    bounds = [convert(x) for x in ((0, start, delta) if limit is None else (start, limit, delta))]
    widest = max((x.dtype for x in bounds), key=lambda each: (each.is_floating, each.size))
    dtype = dtypes.as_dtype(dtype or widest)
    bounds = [types.cast(x, dtype) for x in bounds]
    if bounds[2].constant is not None and not bounds[2].constant:
        raise ValueError("a range's step cannot be 0")
    if dtype.is_floating:
        return _float_range(bounds[0], bounds[1], bounds[2], name)
    args: list[Any] = [conversion.as_size(x) for x in bounds]
    is_known = all(isinstance(each, int) for each in args)
    length = max(0, -((args[0] - args[1]) // args[2])) if is_known else None
    turns = []
    if any(map(conversion.is_from_data, args)):
        low, high, stride = (types.cast(x, dtypes.float64) for x in bounds)
        turns = [_count((high - low) / stride)]
    args = [CONTEXT, *args, dtype.torch]
    with bounded(dtypes.int64, turns):
        return emit("range", value_kernels.arange, *args, shape=(length,), dtype=dtype, name=name)


def _float_range(first: Tensor, limit: Tensor, step: Tensor, name: str | None) -> Tensor:
    """The length is computed in the precision of the bounds, as in TensorFlow."""
    count = _count((limit - first) / step)
    args = (array_kernels.progression, first, step, count)
    with bounded(first.dtype, [count]):
        return emit_like("range", *args, shape=static([count]), name=name)


def _count(steps: Tensor) -> Size:
    whole = arithmetic.ceil(arithmetic.minimum(steps, 2.0**62))
    return conversion.as_size(types.cast(whole, dtypes.int64))


@tf("linspace", "lin_space")
def linspace(start: Any, stop: Any, num: Any, name: str | None = None) -> Tensor:
    (first, last), count = convert_alike(start, stop), conversion.as_size(num)
    shapes.merge(shapes.merge(first.static_shape, last.static_shape), ())
    if not first.dtype.is_floating:
        raise TypeError(f"linspace needs floating-point bounds, got {first.dtype.name}")
    args = (array_kernels.linspace, first, last, count)
    with bounded(first.dtype, [count]):
        return emit_like("LinSpace", *args, shape=static([count]), name=name)


@tf("eye", "linalg.eye")
def eye(
    num_rows: Any,
    num_columns: Any = None,
    batch_shape: Any = None,
    dtype: Any = dtypes.float32,
    name: str | None = None,
) -> Tensor:
    rows, columns = (
        range_(count, dtype=dtypes.int64)
        for count in (num_rows, num_rows if num_columns is None else num_columns)
    )
    matrix = types.cast(arithmetic.equal(rows[:, None], columns), dtype, name)
    if batch_shape is None:
        return matrix
    sizes = [*as_sizes(batch_shape), *conversion.sizes_of(matrix)]
    return arrangement.broadcast_to(matrix, conversion.from_sizes(sizes))


@tf("meshgrid")
def meshgrid(*args: Any, indexing: str = "xy", name: str | None = None) -> list[Tensor]:
    if indexing not in ("xy", "ij"):
        raise ValueError("indexing must be 'xy' or 'ij'")
    lines = [arrangement.reshape(each, [-1]) for each in args]
    axes = list(range(len(lines)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    shape = conversion.from_sizes([conversion.sizes_of(lines[axis])[0] for axis in axes])
    return [
        arrangement.broadcast_to(line[[slice(None) if a == i else None for a in axes]], shape)
        for i, line in enumerate(lines)
    ]


@tf("sequence_mask")
def sequence_mask(
    lengths: Any, maxlen: Any = None, dtype: Any = dtypes.bool_, name: str | None = None
) -> Tensor:
    x = convert(lengths)
    maxlen = arithmetic.maximum(reductions.reduce_max(x), 0) if maxlen is None else maxlen
    positions = range_(maxlen)
    inside = arithmetic.less(positions, types.cast(x[..., None], positions.dtype), name)
    return types.cast(inside, dtype)


@tf("one_hot")
def one_hot(
    indices: Any,
    depth: Any,
    on_value: Any = None,
    off_value: Any = None,
    axis: Any = None,
    dtype: Any = None,
    name: str | None = None,
) -> Tensor:
    x = types.cast(indices, dtypes.int64)
    axis = shapes.positive_axis(-1 if axis is None else axis, x.rank + 1)
    given = [value for value in (on_value, off_value) if value is not None]
    dtype = dtype or (convert(given[0]).dtype if given else dtypes.float32)
    on = convert(1 if on_value is None else on_value, dtype)
    off = convert(0 if off_value is None else off_value, dtype)
    classes = range_(depth, dtype=dtypes.int64)[(slice(None),) + (None,) * (x.rank - axis)]
    hits = arithmetic.equal(arrangement.expand_dims(x, axis), classes)
    return arithmetic.where_v2(hits, on, off, name)
