"""Sorting, rolling, and moving blocks between space, depth and batch."""

import operator
from typing import Any

import torch

from torchtfutil.compat.ir import dtypes, shapes
from torchtfutil.compat.kernels import array_kernels
from torchtfutil.compat.ops import arrangement, types
from torchtfutil.compat.ops.nests import named_results
from torchtfutil.compat.ops.registry import either, tf, tf_math
from torchtfutil.compat.trace import Size, Tensor, conversion, convert, emit, emit_like, emit_many
from torchtfutil.compat.trace.conversion import as_int, as_ints, convert_alike, sizes_of


@tf("roll", "manip.roll")
def roll(input: Any, shift: Any, axis: Any, name: str | None = None) -> Tensor:
    x = convert(input)
    axes = conversion.as_axes(axis, x.rank)
    shifts = conversion.as_sizes(shift, len(axes) if isinstance(axis, list | tuple) else None)
    return emit_like("Roll", torch.roll, x, shifts, axes, shape=x.dims, name=name)


@tf("reverse_sequence")
def reverse_sequence(
    input: Any,
    seq_lengths: Any,
    seq_axis: Any = None,
    batch_axis: Any = None,
    name: str | None = None,
    seq_dim: Any = None,
    batch_dim: Any = None,
) -> Tensor:
    x = convert(input)
    axes = either(seq_axis, seq_dim), either(batch_axis, batch_dim) or 0
    args = (
        conversion.as_indices(seq_lengths),
        *(conversion.as_axis(axis, x.rank) for axis in axes),
    )
    return emit_like("ReverseSequence", array_kernels.reverse_sequence, x, *args, name=name)


@tf("sort")
def sort(
    values: Any, axis: Any = -1, direction: str = "ASCENDING", name: str | None = None
) -> Tensor:
    x = convert(values)
    args = (x, conversion.as_axis(axis, x.rank), _descends(direction))
    return emit_like("sort", array_kernels.sort, *args, name=name)


@tf("argsort")
def argsort(
    values: Any,
    axis: Any = -1,
    direction: str = "ASCENDING",
    stable: bool = False,
    name: str | None = None,
) -> Tensor:
    x = convert(values)
    args = (array_kernels.sort_order, x, conversion.as_axis(axis, x.rank), _descends(direction))
    return emit("argsort", *args, shape=x.dims, dtype=dtypes.int32, name=name)


def _descends(direction: str) -> bool:
    if direction not in ("ASCENDING", "DESCENDING"):
        raise ValueError(f"{direction!r} is neither 'ASCENDING' nor 'DESCENDING'")
    return direction == "DESCENDING"


@tf_math("invert_permutation")
def invert_permutation(x: Any, name: str | None = None) -> Tensor:
    x = conversion.as_indices(x)
    return types.cast(argsort(x, name=name), x.dtype)


@tf("searchsorted")
def searchsorted(
    sorted_sequence: Any,
    values: Any,
    side: str = "left",
    out_type: Any = dtypes.int32,
    name: str | None = None,
) -> Tensor:
    edges, x = convert_alike(sorted_sequence, values)
    args = (array_kernels.search_sorted, edges, x, side)
    found = emit("searchsorted", *args, shape=x.dims, dtype=dtypes.int64, name=name)
    return types.cast(found, out_type)


@tf("unique_with_counts")
def unique_with_counts(x: Any, out_idx: Any = dtypes.int32, name: str | None = None) -> Any:
    x, dtype = convert(x), dtypes.as_dtype(out_idx)
    results = [((None,), x.dtype), (shapes.merge(x.dims, (None,)), dtype), ((None,), dtype)]
    parts = emit_many("Unique", array_kernels.unique, x, dtype.torch, results=results, name=name)
    return _UniqueWithCounts(*parts)


@tf("unique")
def unique(x: Any, out_idx: Any = dtypes.int32, name: str | None = None) -> Any:
    return _Unique(*unique_with_counts(x, out_idx, name)[:2])


_Unique = named_results("Unique", "y idx")
_UniqueWithCounts = named_results("UniqueWithCounts", "y idx count")


@tf("depth_to_space", "nn.depth_to_space")
def depth_to_space(
    input: Any, block_size: Any, name: str | None = None, data_format: str = "NHWC"
) -> Tensor:
    x, k = convert(input), as_int(block_size)
    n, c, h, w = _image_sizes(x, data_format)
    c, rows, columns = _divided(c, k * k), _times(h, k), _times(w, k)
    if data_format == "NCHW":
        return _regrouped(x, [n, k, k, c, h, w], [0, 3, 4, 1, 5, 2], [n, c, rows, columns], name)
    return _regrouped(x, [n, h, w, k, k, c], [0, 1, 3, 2, 4, 5], [n, rows, columns, c], name)


@tf("space_to_depth", "nn.space_to_depth")
def space_to_depth(
    input: Any, block_size: Any, name: str | None = None, data_format: str = "NHWC"
) -> Tensor:
    x, k = convert(input), as_int(block_size)
    n, c, h, w = _image_sizes(x, data_format)
    depth, h, w = _times(c, k * k), _divided(h, k), _divided(w, k)
    if data_format == "NCHW":
        return _regrouped(x, [n, c, h, k, w, k], [0, 3, 5, 1, 2, 4], [n, depth, h, w], name)
    return _regrouped(x, [n, h, k, w, k, c], [0, 1, 3, 2, 4, 5], [n, h, w, depth], name)


@tf("space_to_batch_nd", "manip.space_to_batch_nd")
def space_to_batch_nd(
    input: Any, block_shape: Any, paddings: Any, name: str | None = None
) -> Tensor:
    x, block = convert(input), as_ints(block_shape)
    count = len(block)
    x = arrangement.pad(x, [[0, 0], *paddings, *[[0, 0]] * (x.rank - 1 - count)])
    n, *sizes = sizes_of(x)
    tiles, rest = list(map(_divided, sizes, block)), sizes[count:]
    parts = [n, *(size for pair in zip(tiles, block, strict=True) for size in pair), *rest]
    order = [*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count, 2)]
    return _regrouped(x, parts, order, [conversion.product([n, *block]), *tiles, *rest], name)


@tf("batch_to_space_nd", "manip.batch_to_space_nd")
def batch_to_space_nd(input: Any, block_shape: Any, crops: Any, name: str | None = None) -> Tensor:
    x, block = convert(input), as_ints(block_shape)
    x.shape.with_rank_at_least(len(block) + 1)
    count, (n, *sizes) = len(block), sizes_of(x)
    n = _divided(n, conversion.product(block))
    order = [count, *(axis for i in range(count) for axis in (count + 1 + i, i))]
    merged = [n, *map(_times, sizes, block), *sizes[count:]]
    y = _regrouped(x, [*block, n, *sizes], order, merged, name)
    ends = arrangement.shape_of(y)
    windows = (
        slice(first, ends[1 + i] - types.cast(last, dtypes.int32))
        for i, (first, last) in enumerate(crops)
    )
    return y[(slice(None), *windows)]


@tf("space_to_batch", "nn.space_to_batch")
def space_to_batch(
    input: Any,
    paddings: Any,
    block_size: Any = None,
    name: str | None = None,
    block_shape: Any = None,
) -> Tensor:
    return space_to_batch_nd(input, [either(block_shape, block_size)] * 2, paddings, name)


@tf("batch_to_space")
def batch_to_space(
    input: Any, crops: Any, block_size: Any, name: str | None = None, block_shape: Any = None
) -> Tensor:
    return batch_to_space_nd(input, [either(block_shape, block_size)] * 2, crops, name)


def _image_sizes(x: Tensor, data_format: str) -> list[Size]:
    """In the order N, C, H, W."""
    if data_format not in ("NHWC", "NCHW") or x.rank != 4:
        raise ValueError(f"expected NHWC or NCHW images, got {data_format} of shape {x.shape}")
    sizes = sizes_of(x)
    return [sizes[data_format.index(axis)] for axis in "NCHW"]


def _regrouped(
    x: Tensor, parts: list[Size], order: list[int], merged: list[Size], name: str | None
) -> Tensor:
    """Split axes into `parts`, put the leading ones in `order`, and merge them again."""
    x = arrangement.reshape(x, conversion.from_sizes(parts))
    x = arrangement.transpose(x, [*order, *range(len(order), len(parts))])
    return arrangement.reshape(x, conversion.from_sizes(merged), name)


def _times(size: Size, factor: Size) -> Size:
    return conversion.combine_sizes(operator.mul, size, factor)


def _divided(size: Size, factor: Size) -> Size:
    if isinstance(factor, int) and (factor < 1 or (isinstance(size, int) and size % factor)):
        raise ValueError(f"a size of {size} does not divide into blocks of {factor}")
    return conversion.combine_sizes(operator.floordiv, size, factor)
