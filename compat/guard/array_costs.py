"""What a NumPy call will cost, worked out before it starts."""

import math
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from torchtfutil.base.structures import TUPLES
from torchtfutil.compat.guard import ownership
from torchtfutil.compat.guard.value_sizes import afford, weight
from torchtfutil.compat.ir import supervisor
from torchtfutil.compat.ir.exposed import names
from torchtfutil.compat.trace.tensor import Tensor

_ELEMENT_BYTES = 8
_PRODUCTS_PER_STEP = 2000
# Arrays of Python objects compute outside the guard. Real source has them only for shapes.
_MAX_OBJECT_WEIGHT = 2**14
_UNBOUNDED_ON_OBJECTS = names("power left_shift matrix_power polyval round around")
_REDUCTIONS = names("all any amax amin max min mean prod std sum var")
_CUBIC = names("inv pinv det slogdet solve lstsq svd qr eig eigh eigvals eigvalsh cholesky")


def count(shape: Any) -> int:
    return math.prod(max(int(n), 1) for n in shape) if np.iterable(shape) else int(shape)


def broadcast_count(*shapes: tuple[int, ...]) -> int:
    try:
        return count(np.broadcast_shapes(*shapes))
    except ValueError:  # then the call either fails or does not broadcast
        return 0


def spend_products(products: float) -> None:
    supervisor.spend(supervisor.STEPS, int(products // _PRODUCTS_PER_STEP))


def _contracted(a: Any, b: Any, shared: int) -> int:
    products = np.size(a) * np.size(b) // max(shared, 1)
    spend_products(products)
    return products // shared if shared else count(np.shape(a)) * count(np.shape(b))


def _dot(a: Any, b: Any, *_: Any, **__: Any) -> int:
    return _contracted(a, b, np.shape(a)[-1] if np.ndim(a) and np.ndim(b) else 1)


def _matmul(a: Any, b: Any, *_: Any, **__: Any) -> int:
    left, right = np.shape(a), np.shape(b)
    columns = right[-1] if len(right) > 1 else 1
    size = broadcast_count(left[:-2], right[:-2]) * count(left[-2:-1]) * columns
    spend_products(size * count(left[-1:]))
    return size


def _tensordot(a: Any, b: Any, axes: Any = 2) -> int:
    summed = np.ravel(axes[0]) if isinstance(axes, list | tuple) else range(-axes, 0)
    return _contracted(a, b, math.prod(np.shape(a)[axis] for axis in summed))


def _einsum(subscripts: str, *operands: Any, **_: Any) -> int:
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    sizes: dict[str, int] = {}
    batches = []
    for labels, shape in zip(inputs.split(","), map(np.shape, operands), strict=True):
        before, _dots, after = labels.partition("...")
        end = len(shape) - len(after)
        batches.append(shape[len(before) : end])
        for label, size in zip(before + after, shape[: len(before)] + shape[end:], strict=True):
            sizes[label] = max(sizes.get(label, 1), size)
    batch = broadcast_count(*batches)
    spend_products(batch * count(sizes.values()))
    kept = [n for k, n in sizes.items() if (k in output if arrow else inputs.count(k) == 1)]
    return batch * count(kept)


def _convolve(a: Any, v: Any, *_: Any, **__: Any) -> int:
    spend_products(np.size(a) * np.size(v))
    return np.size(a) + np.size(v)


def _pad(array: Any, pad_width: Any, *_: Any, **__: Any) -> int:
    widths = np.broadcast_to(pad_width, (np.ndim(array), 2)).tolist()
    return count([size + sum(pair) for size, pair in zip(np.shape(array), widths, strict=True)])


def _arange(start: Any = 0, stop: Any = None, step: Any = None, *_: Any, **__: Any) -> float:
    return abs((float(0 if stop is None else stop) - float(start)) / float(step or 1))


def _linspace(start: Any, stop: Any, num: Any = 50, *_: Any, **__: Any) -> int:
    return np.size(start) * np.size(stop) * int(num)


def _like(a: Any, *args: Any, shape: Any = None, **_: Any) -> int:
    return count(shape if shape is not None else args[-1] if len(args) > 3 else 0)


def _take(a: Any, indices: Any, axis: Any = None, *_: Any, **__: Any) -> int:
    return np.size(indices) * (1 if axis is None else np.size(a) // max(np.shape(a)[axis], 1))


def _fft(a: Any, n: Any = None, *_: Any, s: Any = None, **__: Any) -> int:
    lengths = np.ravel(s if s is not None else n if n is not None else []).tolist()
    growth = count([-(-length // max(min(np.shape(a)), 1)) for length in lengths])
    return 4 * np.size(a) * growth


# For functions whose result can be far larger than their arguments: its number of elements.
_ELEMENTS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(names("zeros ones full"), lambda shape, *_, **__: count(shape)),
    **dict.fromkeys(names("zeros_like ones_like full_like"), _like),
    **dict.fromkeys(names("eye tri"), lambda N, M=None, *_, **__: count([N, M or N])),
    **dict.fromkeys(names("linspace logspace geomspace"), _linspace),
    **dict.fromkeys(names("hanning hamming blackman bartlett"), lambda M: 4 * M),
    **dict.fromkeys(names("outer kron"), lambda a, b: np.size(a) * np.size(b)),
    **dict.fromkeys(names("dot inner"), _dot),
    **dict.fromkeys(names("convolve correlate"), _convolve),
    **dict.fromkeys(names("fft ifft fft2 ifft2 rfft irfft rfft2 irfft2"), _fft),
    **dict.fromkeys(names("fftfreq rfftfreq"), lambda n, d=1: 2 * n),
    **dict.fromkeys(names("tril triu"), lambda m, k=0: np.size(m) ** (2 if np.ndim(m) < 2 else 1)),
    **dict.fromkeys(names("nonzero argwhere"), lambda a: np.size(a) * np.ndim(a)),
    "arange": _arange,
    "broadcast_to": lambda array, shape, **_: count(shape),
    "diag": lambda v, k=0: (np.size(v) + abs(k)) ** 2 if np.ndim(v) == 1 else 0,
    "einsum": _einsum,
    "identity": lambda n, *_, **__: count([n, n]),
    "indices": lambda dimensions, *_, **__: len(dimensions) * count(dimensions),
    "kaiser": lambda M, beta: 8 * M,
    "matmul": _matmul,
    "meshgrid": lambda *xi, **_: len(xi) * count(map(np.size, xi)),
    "pad": _pad,
    "repeat": lambda a, repeats, axis=None: np.size(a) * int(np.max(repeats)),
    "take": _take,
    "tensordot": _tensordot,
    "tile": lambda A, reps: np.size(A) * count(reps),
    **dict.fromkeys(
        names("split array_split"),
        lambda ary, indices_or_sections, axis=0: (
            32 * np.max(indices_or_sections, initial=0) if np.ndim(indices_or_sections) == 0 else 0
        ),
    ),
}


def admit(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Refuse a call of a NumPy function, or of a method with its array first, that is too large."""
    if supervisor.current().trusted:
        return
    if "where" in kwargs and name not in _REDUCTIONS and type(kwargs.get("out")) is not np.ndarray:
        supervisor.unsupported(f"np.{name} with where= and no out=")  # leaves memory unwritten
    values = (*args, *kwargs.values())
    afford(weight(values))
    shapes = [_checked_shape(name, value) for value in values]
    size = broadcast_count(*shapes)
    if name in _ELEMENTS:
        size = _ELEMENTS[name](*args, **kwargs)
    elif name in _CUBIC or (name in ("norm", "matrix_power") and len(values) > 1):
        sides = shapes[0][-2:]
        spend_products(4 * count(shapes[0]) * min(sides, default=1))
        if name in ("svd", "qr") and kwargs.get("full_matrices", True) and "mode" not in kwargs:
            sides = (max(sides, default=1),) * 2
        size = 4 * count(shapes[0][:-2]) * count(sides)
    afford(_ELEMENT_BYTES * size)


def _checked_shape(name: str, value: Any) -> tuple[int, ...]:
    if type(value) in (float, bool, type(None)) or isinstance(value, Tensor):
        return ()
    if isinstance(value, str | type | np.dtype | dict) or _starts_like_dtype(value):
        _check_dtype(value)
    if type(value) is np.ndarray and value.dtype.kind in "biufc":
        return value.shape
    if all(map(_is_numeric, TUPLES.leaves(value))):
        with suppress(ValueError):  # a list of arrays of several shapes
            return np.shape(value)
        return ()
    if isinstance(value, str | type | np.dtype):
        return ()
    if weight(value) > _MAX_OBJECT_WEIGHT or name in _UNBOUNDED_ON_OBJECTS:
        supervisor.forbid(f"give np.{name} more than plain numbers")
    objects = value.flat if isinstance(value, np.ndarray) and value.dtype.hasobject else ()
    if any(isinstance(x, list | tuple | str) for x in objects):
        supervisor.forbid(f"give np.{name} an array of lists or text")
    if any(
        ownership.is_source_class(type(x)) and hasattr(x, "__len__") for x in TUPLES.leaves(value)
    ):
        supervisor.forbid(f"give np.{name} a sequence of its own making")
    return np.shape(value) if isinstance(value, np.ndarray) else ()


def _is_numeric(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biufc"
    if isinstance(value, int):
        return abs(value) < 2**63
    return isinstance(value, float | complex | range)


def _starts_like_dtype(value: Any) -> bool:
    first = next(TUPLES.leaves(value), None) if isinstance(value, list | tuple) else None
    return isinstance(first, str | type | np.dtype)


def _check_dtype(value: Any) -> None:
    """One element of a text or record type can have any size."""
    if isinstance(value, str) and re.fullmatch(r"[a-z_]{2,}", value) and "object" not in value:
        return  # a mode, or a type without a length
    try:
        dtype = np.dtype(value)
    except (TypeError, ValueError, SyntaxError):
        return
    if dtype.kind not in "biufc" and dtype.itemsize:
        supervisor.forbid(f"make an array of type {dtype}")
