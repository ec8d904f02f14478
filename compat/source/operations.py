"""Python's binary operators for stored source: budgeted, and with NumPy 1's result types."""

import math
import operator
from typing import Any

import numpy as np

from torchtfutil.compat.source.stand_ins import Inert
from torchtfutil.compat.trace import supervisor

_MAX_INTEGER_BITS = 2**16
_SEQUENCES = (list, tuple, str, bytes)


def binary(name: str, a: Any, b: Any) -> Any:
    """`name` is that of the special method: `add`, `imul` and so on."""
    if isinstance(a, np.ndarray | np.generic) or isinstance(b, np.ndarray | np.generic):
        a, b = _as_in_numpy_1(a, b), _as_in_numpy_1(b, a)
    for operand in (a, b):
        if isinstance(operand, Inert):
            operand.use()
    _spend_for(name.removeprefix("i"), a, b)
    return getattr(operator, f"__{name}__")(a, b)


def _as_in_numpy_1(value: Any, other: Any) -> Any:
    """There, a float64 scalar did not widen a float32 array, but any number widened a scalar."""
    if isinstance(other, np.ndarray) and other.ndim:
        is_number = isinstance(value, np.number) and value.dtype.kind == other.dtype.kind
        return value.item() if is_number or isinstance(value, np.integer) else value
    if isinstance(other, np.number) and type(value) in (int, float) and abs(value) < 2**63:
        return np.asarray(value)[()]
    return value


def _spend_for(name: str, a: Any, b: Any) -> None:
    size = 0
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray | list | tuple):
        shapes = a.shape, np.shape(b) if isinstance(b, np.ndarray) else (len(b),)
        size = 8 * _broadcast_count(name, *shapes)
    elif isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
        size = (a if isinstance(a, np.ndarray) else b).nbytes
    elif name == "mul" and (isinstance(a, _SEQUENCES) or isinstance(b, _SEQUENCES)):
        items, times = (a, b) if isinstance(a, _SEQUENCES) else (b, a)
        size = 8 * len(items) * operator.index(times) if hasattr(times, "__index__") else 0
    elif name == "add" and isinstance(a, _SEQUENCES) and isinstance(b, _SEQUENCES):
        size = 8 * (len(a) + len(b))
    elif isinstance(a, int) and isinstance(b, int) and not supervisor.current().trusted:
        bits = {"pow": (a.bit_length() - 1) * b, "lshift": b, "mul": a.bit_length()}.get(name, 0)
        if bits > _MAX_INTEGER_BITS:
            supervisor.forbid(f"make an integer of more than {_MAX_INTEGER_BITS:,} bits")
    if size:
        supervisor.spend(supervisor.ARRAY_BYTES, size)


def _broadcast_count(name: str, a: tuple[int, ...], b: tuple[int, ...]) -> int:
    if name == "matmul":
        return math.prod(a[:-1]) * math.prod(b[-1:])
    rank = max(len(a), len(b))
    return math.prod(map(max, (1,) * (rank - len(a)) + a, (1,) * (rank - len(b)) + b))
