"""Turning what the source passes to an op into tensors, sizes and plain numbers."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from torchtfutil.base.arrays import as_tensor
from torchtfutil.base.structures import TUPLES, Walker
from torchtfutil.compat.ir import dtypes, shapes, supervisor
from torchtfutil.compat.ir.dtypes import DType, as_dtype
from torchtfutil.compat.ir.shapes import Dimension, Dims, TensorShape
from torchtfutil.compat.kernels import control_kernels, value_kernels
from torchtfutil.compat.kernels.string_values import strings
from torchtfutil.compat.trace import tracer
from torchtfutil.compat.trace.tensor import Size, Tensor, is_from_data
from torchtfutil.compat.trace.tracer import emit

_SEQUENCES = (list, tuple, range, TensorShape)
_MAX_RANK = 64


def convert(value: Any, dtype: Any = None) -> Tensor:
    """TensorFlow's rules: numbers and arrays take `dtype`, and a tensor must have it already."""
    dtype = None if dtype is None else as_dtype(dtype)
    if isinstance(value, torch.Tensor) and (trace := tracer.active()) and trace.lift:
        value = trace.lift(value)
    if isinstance(value, Tensor):
        if dtype is not None and value.dtype is not dtype:
            raise TypeError(f"expected a {dtype.name} tensor, got {value.dtype.name}; use tf.cast")
        return value
    if _first_tensor(value) is not None:
        if dtype is not None:  # TensorFlow casts the tensors in a list, though not a lone one
            value = [_cast(each, dtype) if isinstance(each, Tensor) else each for each in value]
        return stacked(convert_alike(*value, dtype=dtype), 0)
    if dtype is dtypes.string or (dtype is None and dtypes.has_strings() and _is_text(value)):
        texts = strings(value)
        return Tensor(tuple(texts.shape), dtypes.string, constant=texts)
    array = _as_array(value, dtype)
    dtype = dtype or as_dtype(array.dtype)
    supervisor.spend(supervisor.ARRAY_BYTES, array.size * dtype.size)
    # float16 constants keep their digits, because a CPU computes such layers in float32.
    stored = array.astype("float32" if dtype is dtypes.float16 else dtype.name)
    with torch.inference_mode(False):
        x = Tensor(stored.shape, dtype, constant=as_tensor(stored, "A constant"))
        if dtype.is_floating and tracer.keeps_exact_values():
            exact = _as_array(value, dtypes.float64)
            x.exact = as_tensor(exact.copy(), "A constant") if exact.dtype == "float64" else None
    return x


def _cast(x: Tensor, dtype: DType) -> Tensor:
    if x.dtype is dtype:
        return x
    args = (value_kernels.cast, tracer.CONTEXT, x, dtype.torch)
    return emit("Cast", *args, shape=x.static_shape, dtype=dtype, role="plumbing")


def convert_alike(*values: Any, dtype: DType | None = None) -> list[Tensor]:
    """All take the type of the first tensor among them, or else of the first value."""
    if dtype is None:
        first = _first_tensor(values)
        dtype = (convert(values[0]) if first is None else first).dtype
    return [convert(value, dtype) for value in values]


def stacked(parts: Sequence[Tensor], axis: int, name: str | None = None) -> Tensor:
    dtype, known = parts[0].dtype, [python_sizes(part) for part in parts]
    if all(part.static_shape == () for part in parts) and None not in known:
        return from_sizes([sizes[0] for sizes in known if sizes], dtype)
    shape = parts[0].static_shape
    for part in parts:
        shape = shapes.merge(shape, part.static_shape)
    dims = shapes.known_rank(shape)
    axis = shapes.positive_axis(axis, len(dims) + 1)
    dims = (*dims[:axis], len(parts), *dims[axis:])
    y = emit("stack", torch.stack, parts, axis, shape=dims, dtype=dtype, name=name)
    return joined_from(parts, y)


def joined_from(pieces: Sequence[Tensor], y: Tensor) -> Tensor:
    """Lets a shape keep its known sizes, although others are computed at run time."""
    if y.dtype.is_integer and y.static_shape is not None and y.rank == 1:
        y.pieces = pieces
    return y


def python_sizes(x: Tensor) -> tuple[Size, ...] | None:
    """The elements of a short integer vector or scalar, if no device is needed to know them."""
    count = shapes.element_count(x.static_shape)
    is_short = count is not None and count <= _MAX_RANK and x.rank <= 1
    if not is_short or x.dtype not in (dtypes.int32, dtypes.int64):
        return x.sizes
    value = tracer.static_value(x)
    return x.sizes if value is None else tuple(value.reshape(-1).tolist())


def from_sizes(sizes: Sequence[Size], dtype: DType = dtypes.int32, scalar: bool = False) -> Tensor:
    if all(isinstance(size, int) for size in sizes):
        return convert(np.array(sizes[0] if scalar else sizes, np.int64), dtype)
    return Tensor(() if scalar else (len(sizes),), dtype, "Shape:0", sizes=tuple(sizes))


def combine_sizes(function: Callable[..., Any], *sizes: Size) -> Size:
    if all(isinstance(size, int) for size in sizes):
        return function(*sizes)
    node = tracer.current().call(function, *sizes)
    node.meta["from_data"] = any(map(is_from_data, sizes))
    return node


def total(sizes: Sequence[Size]) -> Size:
    return functools.reduce(functools.partial(combine_sizes, operator.add), sizes)


def product(sizes: Sequence[Size]) -> Size:
    return functools.reduce(functools.partial(combine_sizes, operator.mul), sizes) if sizes else 1


def sizes_of(x: Tensor) -> list[Size]:
    """The run-time shape."""
    return [
        tracer.current().call(value_kernels.size_of, x, axis) if size is None else size
        for axis, size in enumerate(x.dims)
    ]


def as_sizes(value: Any, length: int | None = None) -> list[Size]:
    """A shape, or any other list of integers, that may depend on the inputs.

    `length` is what the op needs, for a tensor whose own length is unknown.
    """
    if isinstance(value, _SEQUENCES):
        return [as_size(_as_integer(each)) for each in value]
    x = convert(value) if length is None else with_sizes(convert(value), (length,))
    count = shapes.element_count(x.static_shape)
    if not x.dtype.is_integer or x.rank > 1 or count is None:
        raise TypeError(f"expected a list of integers of known length, got {x!r}")
    if (sizes := python_sizes(x)) is not None:
        return list(sizes)
    if x.node is not None and any(each.pieces or python_sizes(each) for each in x.pieces):
        x.node.meta["is_fixed"] = True  # a feed would go unseen
        return [size for each in x.pieces for size in as_sizes(each)]
    trace = tracer.current()
    unpacked = trace.call(value_kernels.unpack_sizes, x)
    nodes = [trace.call(operator.getitem, unpacked, index) for index in range(count)]
    for node in nodes:
        node.meta["from_data"] = True
    return list(nodes)


def with_sizes(x: Tensor, dims: Dims) -> Tensor:
    """`x`, whose shape is checked at run time if it is not fully known now."""
    if shapes.element_count(x.static_shape) is not None:
        return x
    shape = shapes.merge(x.static_shape, dims)
    return emit("EnsureShape", control_kernels.require_shape, x, dims, shape=shape, dtype=x.dtype)


def _as_integer(value: Any) -> Any:
    is_real = isinstance(value, Tensor) and value.dtype.is_floating
    return _cast(value, dtypes.int32) if is_real else value


def as_size(value: Any) -> Size:
    if not isinstance(value, Tensor):
        if not hasattr(value, "__index__"):
            raise TypeError(f"expected an integer, got {value!r:.80}")
        return operator.index(value)
    if value.static_shape not in ((), None):
        raise TypeError(f"expected an integer, got {value!r}")
    return as_sizes(with_sizes(value, ()))[0]


def as_ints(value: Any) -> list[int]:
    """Axes, strides and the like, which must be known at trace time."""
    is_open = isinstance(value, Tensor) and shapes.element_count(value.static_shape) is None
    sizes = [] if is_open else as_sizes(value)
    if is_open or not all(isinstance(size, int) for size in sizes):
        try:
            supervisor.unsupported("an axis or a count that is only known at run time")
        except supervisor.Unsupported as error:
            error.needed = [x for x in TUPLES.leaves(value) if isinstance(x, Tensor)]
            raise
    return sizes  # type: ignore[return-value]


def as_int(value: Any) -> int:
    (number,) = as_ints(value)
    return number


def as_axis(value: Any, rank: int) -> int:
    return shapes.positive_axis(as_int(value), rank)


def as_axes(value: Any, rank: int) -> list[int]:
    return [shapes.positive_axis(axis, rank) for axis in as_ints(value)]


def as_indices(value: Any) -> Tensor:
    x = convert(value)
    if not x.dtype.is_integer:
        raise TypeError(f"indices must be integers, not {x.dtype.name}")
    return x


def as_number(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return float(value)
    if (known := tracer.static_value(value)) is None:
        supervisor.unsupported("a tensor where a fixed number is expected")
    return known.item()


def static(sizes: Sequence[Size]) -> Dims:
    if any(isinstance(size, int) and size < 0 for size in sizes):
        raise ValueError(f"a size is negative in {list(sizes)}")
    return tuple(size if isinstance(size, int) else None for size in sizes)


def _first_tensor(value: Any) -> Tensor | None:
    return next((each for each in TUPLES.leaves(value) if isinstance(each, Tensor)), None)


def _is_text(value: Any) -> bool:
    first = next(TUPLES.leaves(value), None)
    if isinstance(first, np.ndarray) and first.dtype == object:
        return not first.size or _is_text(first.flat[0])
    if isinstance(first, np.ndarray):
        return first.dtype.kind in "SU"
    return isinstance(first, bytes | str)


def _as_array(value: Any, dtype: DType | None) -> np.ndarray:
    if isinstance(value, np.ndarray | np.generic) and value.dtype != object:
        return np.asarray(value)
    array = np.array(_ELEMENTS.map(_plain, value))
    if array.dtype.kind not in "biufc":
        raise TypeError(f"{value!r:.80} cannot be converted to a tensor")
    if dtype is not None and dtype.is_integer and array.dtype.kind == "f" and array.size:
        raise TypeError(f"expected {dtype.name}, got {value!r:.80}")
    if dtype is None and array.dtype == np.float64:
        return array.astype(np.float32)
    if dtype is None and array.dtype == np.int64 and np.array_equal(array, array.astype(np.int32)):
        return array.astype(np.int32)
    return array


def _charge(value: Any) -> None:
    if isinstance(value, _SEQUENCES):
        supervisor.spend(supervisor.STEPS, 1 + len(value) // 16)


_ELEMENTS = Walker(_SEQUENCES, visit=_charge, rebuild=TUPLES.rebuild)


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype == object:
        return _ELEMENTS.map(_plain, value.tolist())
    return int(value) if isinstance(value, Dimension) else value
