"""Shapes, and operations that move elements without changing them."""

from typing import Any

import torch

from torchtfutil.compat.ir import dtypes, shapes
from torchtfutil.compat.kernels import array_kernels, control_kernels, shape_kernels
from torchtfutil.compat.ops import types
from torchtfutil.compat.ops.registry import either, tf
from torchtfutil.compat.trace import Tensor, bounded, conversion, emit, emit_like, emit_many, tracer
from torchtfutil.compat.trace.conversion import (
    as_int,
    as_ints,
    as_sizes,
    convert,
    convert_alike,
    static,
)


@tf("shape")
def shape_of(input: Any, name: str | None = None, out_type: Any = dtypes.int32) -> Tensor:
    return conversion.from_sizes(conversion.sizes_of(convert(input)), dtypes.as_dtype(out_type))


@tf("shape_n")
def shape_n(input: Any, out_type: Any = dtypes.int32, name: str | None = None) -> list[Tensor]:
    return [shape_of(x, out_type=out_type) for x in input]


@tf("size")
def size_of(input: Any, name: str | None = None, out_type: Any = dtypes.int32) -> Tensor:
    count = conversion.product(conversion.sizes_of(convert(input)))
    return conversion.from_sizes([count], dtypes.as_dtype(out_type), scalar=True)


@tf("rank")
def rank_of(input: Any, name: str | None = None) -> Tensor:
    return convert(convert(input).rank)


@tf("broadcast_static_shape")
def broadcast_static_shape(shape_x: Any, shape_y: Any) -> shapes.TensorShape:
    return shapes.TensorShape(shapes.broadcast(shapes.as_shape(shape_x), shapes.as_shape(shape_y)))


@tf("broadcast_dynamic_shape")
def broadcast_dynamic_shape(shape_x: Any, shape_y: Any) -> Tensor:
    x, y = convert_alike(shape_x, shape_y)
    return shape_of(broadcast_to(0, x) + broadcast_to(0, y), out_type=x.dtype)


@tf("reshape", "manip.reshape")
def reshape(tensor: Any, shape: Any, name: str | None = None) -> Tensor:
    x, sizes = convert(tensor), as_sizes(shape)
    others = static([size for size in sizes if size != -1])
    have, fixed = shapes.element_count(x.static_shape), shapes.element_count(others)
    free, has_free = None, len(others) < len(sizes)
    if have is not None and fixed:
        free = have // fixed
    misfit = have is not None and fixed and (have % fixed if has_free else have != fixed)
    if misfit or len(sizes) - len(others) > 1:
        raise ValueError(f"cannot reshape {x.shape} to {sizes}")
    dims = tuple(free if size == -1 else static([size])[0] for size in sizes)
    return emit_like("Reshape", shape_kernels.reshape, x, sizes, shape=dims, name=name)


@tf("transpose")
def transpose(a: Any, perm: Any = None, name: str | None = None, conjugate: bool = False) -> Tensor:
    x = types.conj(a) if conjugate else convert(a)
    axes = conversion.as_axes(range(x.rank)[::-1] if perm is None else perm, x.rank)
    if sorted(axes) != list(range(x.rank)):
        raise ValueError(f"{axes} is no permutation of the axes of {x.shape}")
    dims = tuple(x.dims[axis] for axis in axes)
    return emit_like("transpose", torch.permute, x, axes, shape=dims, name=name, role="plumbing")


@tf("expand_dims")
def expand_dims(input: Any, axis: Any = None, name: str | None = None, dim: Any = None) -> Tensor:
    x = convert(input)
    axis = shapes.positive_axis(as_ints(either(axis, dim))[0], x.rank + 1)
    dims = (*x.dims[:axis], 1, *x.dims[axis:])
    return emit_like("ExpandDims", torch.unsqueeze, x, axis, shape=dims, name=name)


@tf("squeeze")
def squeeze(
    input: Any, axis: Any = None, name: str | None = None, squeeze_dims: Any = None
) -> Tensor:
    x, axis = convert(input), either(axis, squeeze_dims)
    axes = conversion.as_axes([] if axis is None else axis, x.rank)
    if not axes and None in x.dims:  # the rank then depends on the batch size
        return emit_like("Squeeze", torch.squeeze, x, shape=None, name=name)
    axes = axes or [i for i, size in enumerate(x.dims) if size == 1]
    if any(x.dims[i] not in (1, None) for i in axes):
        raise ValueError(f"cannot squeeze axes {axes} of {x.shape}")
    kept = [size for i, size in enumerate(conversion.sizes_of(x)) if i not in axes]
    return emit_like("Squeeze", shape_kernels.reshape, x, kept, shape=static(kept), name=name)


@tf("tile", "manip.tile")
def tile(input: Any, multiples: Any, name: str | None = None) -> Tensor:
    x = convert(input)
    counts = as_sizes(multiples, x.rank)
    if len(counts) != x.rank:
        raise ValueError(f"tile needs {x.rank} multiples for shape {x.shape}, got {len(counts)}")
    dims = tuple(shapes.element_count(pair) for pair in zip(x.dims, static(counts), strict=True))
    with bounded(x.dtype, counts, copies_of=x):
        return emit_like("Tile", torch.tile, x, counts, shape=dims, name=name)


def repeat_samples(x: Tensor, axes: Any, counts: Any) -> Tensor:
    """Upsamples by repeating elements. There is one count for each of the axes."""
    for axis, count in zip(axes, as_ints(counts), strict=True):
        if count < 1:
            raise ValueError(f"upsampling factors must be positive, got {counts}")
        if count > 1:
            shape = tuple(n and n * count if i == axis else n for i, n in enumerate(x.dims))
            x = emit_like("repeat", torch.repeat_interleave, x, count, axis, shape=shape)
    return x


@tf("broadcast_to")
def broadcast_to(input: Any, shape: Any, name: str | None = None) -> Tensor:
    x, sizes = convert(input), as_sizes(shape)
    dims = shapes.merge(static(sizes), shapes.broadcast(x.static_shape, static(sizes)))
    with bounded(x.dtype, sizes):
        return emit_like("BroadcastTo", torch.broadcast_to, x, sizes, shape=dims, name=name)


@tf("concat")
def concat(values: Any, axis: Any, name: str | None = None) -> Tensor:
    parts = convert_alike(*(values if isinstance(values, list | tuple) else [values]))
    if len(parts) == 1:
        return types.identity(parts[0], name)
    dtype, axis = parts[0].dtype, shapes.positive_axis(as_ints(axis)[0], parts[0].rank)
    others: shapes.Shape = None
    for part in parts:
        others = shapes.merge(others, (*part.dims[:axis], None, *part.dims[axis + 1 :]))
    known = [conversion.python_sizes(part) for part in parts]
    if None not in known:
        return conversion.from_sizes([size for sizes in known for size in sizes or ()], dtype)
    dims = list(shapes.known_rank(others))
    dims[axis] = _total([part.dims[axis] for part in parts])
    y = emit("concat", torch.cat, parts, axis, shape=tuple(dims), dtype=dtype, name=name)
    return conversion.joined_from(parts, y)


@tf("stack")
def stack(values: Any, axis: Any = 0, name: str | None = None) -> Tensor:
    return conversion.stacked(convert_alike(*values), as_int(axis), name)


@tf("parallel_stack")
def parallel_stack(values: Any, name: str | None = None) -> Tensor:
    return stack(values, 0, name)


@tf("unstack")
def unstack(value: Any, num: Any = None, axis: Any = 0, name: str | None = None) -> list[Tensor]:
    x = convert(value)
    axis = conversion.as_axis(axis, x.rank)
    (count,) = shapes.known_rank(shapes.merge((x.dims[axis],), shapes.as_shape([num])))
    if count is None:
        raise ValueError(f"unstack needs num= for axis {axis} of {x.shape}")
    if x.dims[axis] is None:  # check the size at run time, or rows beyond `num` would be lost
        dims = (*x.dims[:axis], count, *x.dims[axis + 1 :])
        x = emit_like("EnsureShape", control_kernels.require_shape, x, dims, shape=dims)
    return tracer.as_one_op([x[(slice(None),) * axis + (index,)] for index in range(count)])


@tf("split")
def split(
    value: Any, num_or_size_splits: Any, axis: Any = 0, num: Any = None, name: str | None = None
) -> list[Tensor]:
    x, spec = convert(value), convert(num_or_size_splits)
    axis = shapes.positive_axis(as_ints(axis)[0], x.rank)
    size, parts = x.dims[axis], as_sizes(spec) if spec.rank else as_ints(spec)[0]
    if isinstance(parts, int):
        lengths = [None if size is None else size // parts] * min(parts, 2**20)
    else:
        taken = _total(static([part for part in parts if part != -1]))
        rest = None if size is None or taken is None else size - taken
        lengths = [rest if part == -1 else static([part])[0] for part in parts]
    if None not in (size, _total(lengths)) and size != _total(lengths):
        raise ValueError(f"cannot split axis {axis} of {x.shape} into {parts}")
    results = [((*x.dims[:axis], length, *x.dims[axis + 1 :]), x.dtype) for length in lengths]
    return emit_many("split", shape_kernels.split, x, parts, axis, results=results, name=name)


@tf("pad")
def pad(
    tensor: Any,
    paddings: Any,
    mode: str = "CONSTANT",
    name: str | None = None,
    constant_values: Any = 0,
) -> Tensor:
    x, mode = convert(tensor), mode.upper()
    if isinstance(paddings, Tensor):
        paddings = conversion.with_sizes(paddings, (x.rank, 2))
    widths = [as_sizes(pair, 2) for pair in paddings]
    if [len(pair) for pair in widths] != [2] * x.rank:
        raise ValueError(f"pad needs a pair of widths for each axis of {x.shape}")
    if mode not in ("CONSTANT", "REFLECT", "SYMMETRIC"):
        raise ValueError(f"{mode} is not a padding mode")
    widths = [
        [conversion.combine_sizes(shape_kernels.checked_width, n, 0) for n in w] for w in widths
    ]
    dims = tuple(_total((n, *static(pair))) for n, pair in zip(x.dims, widths, strict=True))
    function: Any
    option: Any
    function, option = shape_kernels.mirror_pad, mode == "REFLECT"
    is_computed = isinstance(constant_values, Tensor) and constant_values.constant is None
    if x.dtype is dtypes.string:
        constant_values, is_computed = b"" if constant_values == 0 else constant_values, True
    # torch takes the value as a float64, which holds neither a complex number nor every int64.
    is_wide = x.dtype.is_complex or x.dtype.name in ("int64", "uint64")
    if mode == "CONSTANT" and (is_computed or is_wide):
        function, option = array_kernels.pad_with, convert(constant_values, x.dtype)
    elif mode == "CONSTANT":
        function, option = shape_kernels.pad, conversion.as_number(constant_values)
    padded: list[Any] = []
    if any(conversion.is_from_data(width) for pair in widths for width in pair):
        axes = zip(conversion.sizes_of(x), widths, strict=True)
        padded = [conversion.total([size, *pair]) for size, pair in axes]
    with bounded(x.dtype, padded):
        return emit_like("Pad", function, x, widths, option, shape=dims, name=name)


def _total(sizes: Any) -> int | None:
    return None if None in sizes else sum(sizes)
