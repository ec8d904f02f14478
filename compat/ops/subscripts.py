"""Indexing and slicing."""

import operator
from typing import Any

import numpy as np
import torch
from torch import fx

from torchtfutil.compat.ir import dtypes, shapes
from torchtfutil.compat.kernels import shape_kernels
from torchtfutil.compat.ops import gathers, types
from torchtfutil.compat.ops.registry import tf
from torchtfutil.compat.trace import Tensor, conversion, convert, emit_like
from torchtfutil.compat.trace.conversion import as_axes, as_size, as_sizes


def getitem(x: Tensor, key: Any) -> Tensor:
    if isinstance(key, Tensor | np.ndarray) and convert(key).dtype.is_bool:
        return gathers.boolean_mask(x, key)
    # TensorFlow reads a list as a tuple, where NumPy would gather.
    entries = [_entry(each) for each in (key if isinstance(key, tuple | list) else [key])]
    used = sum(each is not None and each is not ... for each in entries)
    if used > x.rank or entries.count(...) > 1:
        raise ValueError(f"too many indices for shape {x.shape}")
    gap = entries.index(...) if ... in entries else len(entries)
    entries[gap : gap + 1] = [slice(None)] * (x.rank - used)
    if x.sizes is not None and x.rank == len(entries) == 1 and _is_static(entries[0]):
        if isinstance(entries[0], int):
            shapes.positive_axis(entries[0], len(x.sizes))
        chosen = x.sizes[entries[0]]
        scalar = not isinstance(chosen, tuple)
        return conversion.from_sizes([chosen] if scalar else chosen, x.dtype, scalar)

    dims: list[int | None] = []
    backwards, sizes = {}, iter(x.dims)
    for position, entry in enumerate(entries):
        size = 1 if entry is None else next(sizes)
        if entry is None:
            dims.append(1)
        elif not isinstance(entry, slice):
            if isinstance(entry, int) and size is not None and not -size <= entry < size:
                raise ValueError(f"index {entry} is out of range for shape {x.shape}")
        else:
            length = len(range(size)[entry]) if size is not None and _is_static(entry) else None
            if isinstance(entry.step, fx.Node) or (entry.step or 1) < 0:
                backwards[len(dims)], entries[position] = (entry, length), slice(None)
            dims.append(size if len(dims) in backwards else length)
    y = emit_like("strided_slice", operator.getitem, x, entries, shape=tuple(dims))
    for axis, (window, length) in backwards.items():
        dims[axis] = length
        shape = tuple(dims)
        take = shape_kernels.slice_backwards if type(window.step) is int else shape_kernels.slice_by
        y = emit_like("strided_slice", take, y, axis, window, shape=shape)
    return y


@tf("slice")
def slice_(input_: Any, begin: Any, size: Any, name: str | None = None) -> Tensor:
    x = convert(input_)
    starts, lengths, dims = as_sizes(begin, x.rank), as_sizes(size, x.rank), list(x.dims)
    if not len(starts) == len(lengths) == x.rank:
        raise ValueError(f"a slice of {x.shape} needs a beginning and a size for each axis")
    for axis, (start, length) in enumerate(zip(starts, lengths, strict=True)):
        is_plain = isinstance(start, int) and start >= 0 and isinstance(length, int)
        narrow = torch.narrow if is_plain else shape_kernels.narrow
        if length == -1:
            length = conversion.combine_sizes(operator.sub, conversion.sizes_of(x)[axis], start)
        (dims[axis],) = conversion.static([length])
        x = emit_like("Slice", narrow, x, axis, start, length, shape=tuple(dims))
    return types.identity(x, name) if name else x


@tf("strided_slice")
def strided_slice(
    input_: Any,
    begin: Any,
    end: Any,
    strides: Any = None,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
    var: Any = None,
    name: str | None = None,
) -> Tensor:
    starts, stops, steps = (
        [conversion.from_sizes([size], dtypes.int64, scalar=True) for size in as_sizes(each)]
        for each in (begin, end, [1] * len(as_sizes(begin)) if strides is None else strides)
    )
    key: list[Any] = []
    for position, (start, stop, step) in enumerate(zip(starts, stops, steps, strict=True)):
        bit = 1 << position
        if ellipsis_mask & bit:
            key.append(...)
        elif new_axis_mask & bit:
            key.append(None)
        elif shrink_axis_mask & bit:
            key.append(start)
        else:
            bounds = None if begin_mask & bit else start, None if end_mask & bit else stop
            key.append(slice(*bounds, step))
    y = getitem(convert(input_), key)
    return types.identity(y, name) if name else y


@tf("reverse", "reverse_v2", "manip.reverse")
def reverse(tensor: Any, axis: Any, name: str | None = None) -> Tensor:
    x = convert(tensor)
    axes = as_axes(axis, x.rank)
    y = getitem(x, [slice(None, None, -1 if each in axes else 1) for each in range(x.rank)])
    return types.identity(y, name) if name else y


def _entry(entry: Any) -> Any:
    if entry is None or entry is ...:
        return entry
    if isinstance(entry, slice):
        parts = entry.start, entry.stop, entry.step
        return slice(*(None if each is None else as_size(each) for each in parts))
    return as_size(entry)


def _is_static(entry: Any) -> bool:
    parts = (entry.start, entry.stop, entry.step) if isinstance(entry, slice) else (entry,)
    return entry is not None and all(part is None or isinstance(part, int) for part in parts)
