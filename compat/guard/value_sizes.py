"""The size of values, so that work in C code, which nothing can interrupt, is refused first."""

import functools
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import PurePath
from typing import Any

import numpy as np

from torchtfutil.base.limits import limits
from torchtfutil.compat.formats.pickles.plain_objects import NAMESPACES
from torchtfutil.compat.ir import supervisor

ITEM_BYTES = 64  # charged for each item of a container; this also bounds the time to print one
_BOXED_BYTES = 128  # for an element of an array or a text that becomes an object of its own
# Each level of iterators around iterators takes C stack, so their number has to stay small.
ITERATOR_STEPS = 100
_SEQUENCES: tuple[Any, ...] = (list, tuple, set, frozenset, deque)
_DICTS: tuple[dict[Any, Any], ...] = ({}, OrderedDict())
_VIEWS = tuple(type(view) for d in _DICTS for view in (d.keys(), d.values(), d.items()))
_LIGHT = frozenset({float, bool, type(None)})


def weight(value: Any, boxed: bool = False) -> int:
    """Bytes for a deep copy in which nothing is shared: `[a, a]` weighs twice as much as `a`."""
    return _weight(value, boxed, {})


def _weight(value: Any, boxed: bool, known: dict[int, tuple[int, Any]]) -> int:
    kind = type(value)
    if kind in _LIGHT:
        return 0
    if kind is int:
        return value.bit_length() // 3
    if issubclass(kind, str | bytes):
        return len(value) * (_BOXED_BYTES if boxed else 4)
    if issubclass(kind, PurePath):
        return len(str(value)) * ITEM_BYTES
    if kind is range:
        return max((value.stop - value.start) // value.step, 0) * ITEM_BYTES
    if kind is np.ndarray and not value.dtype.hasobject:
        # An empty array may still have any number of rows.
        count = value.size or functools.reduce(lambda a, b: a * (b or 1), value.shape, 1)
        return count * (_BOXED_BYTES if boxed else max(value.itemsize, 8))
    if id(value) in known:
        return known[id(value)][0]
    if (parts := _parts(value, kind)) is None:
        return 0
    known[id(value)] = 0, value  # ends cycles; holding the value keeps its id unique
    total = 0
    for part in parts:
        total += ITEM_BYTES + _weight(part, False, known)
        if total > limits.source_bytes:
            break
    known[id(value)] = total, value
    return total


def _parts(value: Any, kind: type) -> Iterable[Any] | None:
    """A container's items, read through its base class, since source may override its methods."""
    if issubclass(kind, _SEQUENCES):
        return next(base for base in _SEQUENCES if issubclass(kind, base)).__iter__(value)
    if issubclass(kind, dict):
        return (*dict.keys(value), *dict.values(value))
    if kind in NAMESPACES:
        return [vars(value)]
    if kind is np.ndarray:
        return value.flat
    if kind is slice:
        return value.start, value.stop, value.step
    if kind is functools.partial:
        return value.args, value.keywords
    if issubclass(kind, BaseException):
        return value.args
    return value if kind in _VIEWS else None


def holds(value: Any, is_sought: Callable[[Any], bool]) -> bool:
    """Whether such a thing is anywhere in a value."""
    is_numeric = type(value) is np.ndarray and not value.dtype.hasobject
    parts = None if is_numeric else _parts(value, type(value))
    return is_sought(value) or any(holds(part, is_sought) for part in parts or ())


def afford(size: float) -> None:
    supervisor.spend(supervisor.ARRAY_BYTES, int(min(size, 2**100)))


def weighed(value: Any) -> Any:
    """The value, if there is room to copy, print, compare or hash it."""
    afford(weight(value))
    return value


def spread(value: Any) -> Any:
    """The value, if there is room for its elements as objects."""
    afford(weight(value, boxed=True))
    return value


def bounded(value: Any) -> Any:
    if type(value) is int:
        supervisor.require(supervisor.INTEGER_BITS, value.bit_length())
    return value


def ticking(iterator: Iterator[Any]) -> Iterator[Any]:
    """An iterator whose turns count, even where C code consumes it."""

    def turns() -> Iterator[Any]:
        for item in iterator:
            supervisor.spend(supervisor.STEPS)
            yield item

    supervisor.spend(supervisor.STEPS, ITERATOR_STEPS)
    return turns()
