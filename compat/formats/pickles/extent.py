"""Bounds on the values in a file, so that any later walk over them is quick and small."""

import math
import time
from collections import Counter, deque
from collections.abc import Iterable
from itertools import chain
from types import NoneType
from typing import Any

import numpy as np
import torch

from torchtfutil.base.limits import limits
from torchtfutil.compat.formats.pickles.plain_objects import NAMESPACES
from torchtfutil.compat.formats.pickles.records import Call, StoredNetwork
from torchtfutil.compat.ir.supervisor import TRUST_HINT

MAX_DEPTH = 100
_MAX_INTEGER_BITS = 8192  # Python refuses to print much longer ones
_OBJECTS_IN_A_CALL = 5  # a dict, set or array takes that much longer than a number
_OBJECTS_IN_A_NETWORK = 1000  # each has its source run
_KEYS_BETWEEN_CLOCKS, _MAX_HASHING_SECONDS = 256, 2


class Excess(Exception):
    """The text completes a sentence that begins with the file's name."""


def too_many_objects() -> Excess:
    return Excess(
        f"holds more than {limits.unpickled_objects:,} objects, counting shared ones at each use, "
        "so it was not opened. If you trust it, raise torchtfutil.limits.unpickled_objects."
    )


def free_expansion() -> int:
    """The bytes that a file may unfold to, however small it is."""
    return limits.decompressed_bytes // 32


def check_extent(content: Any) -> None:
    """Walk `content` as a naive reader would, through shared values each time, within budgets."""
    _Walk().visit(content, 0, is_copied=True)


class _Walk:
    def __init__(self) -> None:
        self._objects_left, self._bytes_left = limits.unpickled_objects, free_expansion()
        self._seen: set[int] = set()

    def visit(self, value: Any, depth: int, is_copied: bool) -> None:
        if type(value) in (float, bool, NoneType):
            return self._count(1)
        self._count(_OBJECTS_IN_A_CALL if isinstance(value, Call) else 1)
        if depth > MAX_DEPTH:
            raise Excess(
                f"has values that contain themselves or are nested more than {MAX_DEPTH} deep, "
                f"which no network needs, so it was not opened. {TRUST_HINT}"
            )
        if isinstance(value, int) and value.bit_length() > _MAX_INTEGER_BITS:
            raise Excess(
                f"holds a number of {value.bit_length():,} bits, so it was not opened. {TRUST_HINT}"
            )
        if isinstance(value, Call) and value.name.make is range:
            value = range(*value.args)
        if isinstance(value, range):
            self._count(max(0, (value.stop - value.start) // value.step))
        elif isinstance(value, str | bytes | bytearray) and is_copied:
            self._weigh(value, len(value))
        elif isinstance(value, np.ndarray | torch.Tensor):
            if 0 in value.shape:  # it takes no memory, but may have any number of rows
                self._count(math.prod(filter(None, value.shape)))
            elif is_copied:
                self._weigh(value, value.nbytes)
        elif isinstance(value, StoredNetwork) or (
            isinstance(value, Call) and value.name.title == "Network"
        ):
            self._count(_OBJECTS_IN_A_NETWORK)
            is_copied = self._is_new(value)  # a network is built once, however often it is listed
        for part in parts_of(value):
            self.visit(part, depth + 1, is_copied)

    def _count(self, objects: int) -> None:
        self._objects_left -= objects
        if self._objects_left < 0:
            raise too_many_objects()

    def _weigh(self, value: Any, size: int) -> None:
        self._bytes_left += size if self._is_new(value) else -size
        if self._bytes_left < 0:
            raise Excess(
                f"repeats the same data for more than {free_expansion():,} bytes, so it was not "
                "opened. If you trust it, raise torchtfutil.limits.decompressed_bytes."
            )

    def _is_new(self, value: Any) -> bool:
        is_new = id(value) not in self._seen
        self._seen.add(id(value))
        return is_new


def parts_of(value: Any) -> Iterable[Any]:
    if isinstance(value, list | tuple | set | frozenset | deque):
        return value
    if type(value) in NAMESPACES:
        return [vars(value)]
    if isinstance(value, Call):
        return chain(value.args, value.items, [] if value.state is None else [value.state])
    if isinstance(value, dict):
        return chain(value, value.values())
    if isinstance(value, StoredNetwork):
        return [value.state]
    if isinstance(value, slice):
        return value.start, value.stop, value.step
    return value.flat if isinstance(value, np.ndarray) and value.dtype.hasobject else ()


class Tables:
    """Fills one file's dicts and sets. Keys that are chosen to collide would take hours."""

    def __init__(self) -> None:
        self._seconds = 0.0

    def fill(self, table: Any, entries: list[Any]) -> Any:
        """`entries` are members for a set, and pairs for a dict."""
        if isinstance(table, dict) and not all(isinstance(x, list | tuple) for x in entries):
            raise ValueError("a dict's entries are not pairs")
        update = dict.update if type(table) is Counter else type(table).update  # its own counts
        for start in range(0, len(entries), _KEYS_BETWEEN_CLOCKS):
            began = time.thread_time()
            update(table, entries[start : start + _KEYS_BETWEEN_CLOCKS])
            self._seconds += time.thread_time() - began if start else 0
            if self._seconds > _MAX_HASHING_SECONDS:
                raise Excess("has a dict or set whose keys collide, so it was not opened.")
        return table
