"""Python's operators and indexing for stored source: budgeted, and with NumPy 1's result types."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from torchtfutil.base import keywords
from torchtfutil.compat.guard import array_costs, texts
from torchtfutil.compat.guard.numpy_facade import promoted
from torchtfutil.compat.guard.stand_ins import Inert
from torchtfutil.compat.guard.value_sizes import afford, bounded, spread, weighed, weight
from torchtfutil.compat.ir import supervisor
from torchtfutil.compat.trace.tensor import Tensor

_SEQUENCES = (list, tuple, str, bytes)
_ARRAYS = (np.ndarray, np.generic)
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


def binary(name: str, a: Any, b: Any) -> Any:
    """`name` is that of the special method: `add`, `imul`, `eq` and so on."""
    for operand in (a, b):
        if isinstance(operand, Inert):
            operand.use()
    function, plain = getattr(operator, f"__{name}__"), name.removeprefix("i")
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return function(weighed(a), weighed(b))
    if (isinstance(a, _ARRAYS) and not isinstance(a, str)) or isinstance(b, np.ndarray):
        return _on_arrays(plain, function, a, b)
    if isinstance(b, np.generic) and not isinstance(a, _SEQUENCES):
        return _on_arrays(plain, function, a, b)
    _admit(plain, a, b)
    return bounded(function(a, b))


def _on_arrays(name: str, function: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    if isinstance(a, str) or (isinstance(a, np.generic) and isinstance(b, _SEQUENCES)):
        _admit(name, a, b)
    array_costs.admit(name, (a, b), {})
    has_objects = any(type(x) is np.ndarray and x.dtype.hasobject for x in (a, b))
    if has_objects and name not in ("matmul", *_COMPARISONS) and not isinstance(a, str):
        return np.frompyfunc(lambda x, y: binary(name, x, y), 2, 1)(a, b)
    return function(promoted(a, b), promoted(b, a))


def _admit(name: str, a: Any, b: Any) -> None:
    if isinstance(a, int) and isinstance(b, int):
        if name == "pow":
            supervisor.require(supervisor.INTEGER_BITS, (a.bit_length() - 1) * b)
        elif name == "lshift" and a:
            supervisor.require(supervisor.INTEGER_BITS, b)
    elif name == "mod" and isinstance(a, str | bytes):
        texts.admit_percent(a, b)
    elif name == "mul" and (isinstance(a, _SEQUENCES) or isinstance(b, _SEQUENCES)):
        items, times = (a, b) if isinstance(a, _SEQUENCES) else (b, a)
        afford(8 * len(items) * operator.index(times) if hasattr(times, "__index__") else 0)
    elif name == "add" and isinstance(a, list | tuple) and isinstance(b, list | tuple):
        afford(8 * (len(a) + len(b)))
    elif not (isinstance(a, int | float) and isinstance(b, int | float)):
        afford(weight(a) + weight(b, boxed=isinstance(a, list)))


def compared(value: Any) -> Any:
    """An operand of a chain of comparisons, which may be broadcast against its neighbour."""
    afford(value.size**2 if isinstance(value, np.ndarray) else weight(value))
    return value


class Items:
    """`Items(owner)[key]` is `owner[key]`."""

    __slots__ = ("_owner",)

    def __init__(self, owner: Any) -> None:
        self._owner = owner

    def __getitem__(self, key: Any) -> Any:
        return self._owner[self._admitted(key)]

    def __setitem__(self, key: Any, value: Any) -> None:
        if isinstance(self._owner, np.ndarray):
            array_costs.admit("put", (value,), {})
        self._owner[self._admitted(key)] = spread(value) if isinstance(key, slice) else value

    def __delitem__(self, key: Any) -> None:
        del self._owner[self._admitted(key)]

    def _admitted(self, key: Any) -> Any:
        owner = self._owner
        if type(key) is int:
            return key
        weighed(key)
        keywords.note_read([key])  # a dict finds its own key without comparing it
        if isinstance(owner, np.ndarray):
            afford(8 * _picked_count(owner, key if isinstance(key, tuple) else (key,)))
        elif isinstance(key, slice) and isinstance(owner, _SEQUENCES):
            afford(8 * len(owner))
        return key


def _picked_count(array: np.ndarray, key: tuple[Any, ...]) -> int:
    """A bound on the result of indexing by arrays. Slices give views."""
    indices = [
        np.asarray(each) for each in key if isinstance(each, list | tuple | range | np.ndarray)
    ]
    if not indices:
        return 0
    shapes = [(int(x.sum()),) if x.dtype == bool else x.shape for x in indices]
    rest = sorted(array.shape)[len(indices) :]
    return array_costs.broadcast_count(*shapes) * array_costs.count(rest)
