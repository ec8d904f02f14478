"""Keyword arguments of a call: which become graph inputs, and what identifies their trace."""

import functools
from collections import defaultdict, deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import numpy as np
import torch

from torchtfutil.base import keywords
from torchtfutil.base.pickled_names import pickled_by_name
from torchtfutil.base.structures import Walker
from torchtfutil.compat.formats.pickles.plain_objects import NAMESPACES, PATHS_AND_TIMES
from torchtfutil.compat.ir import dtypes
from torchtfutil.compat.ir.dtypes import DType
from torchtfutil.compat.ir.shapes import Dimension, Shape, TensorShape
from torchtfutil.compat.trace.tensor import Tensor


@pickled_by_name
@dataclass(frozen=True)
class Slot:
    """Takes the place of a tensor, whose values the trace does not depend on."""

    shape: Shape
    dtype: DType


def _is_custom(container: Any) -> bool:
    """Other subclasses of list, tuple and dict stay closed, so that none of their code runs."""
    kind = type(container)
    if issubclass(kind, dict):
        return kind.__module__.partition(".")[0] not in _PLAIN_MODULES
    return kind not in (list, tuple) and not (issubclass(kind, tuple) and hasattr(kind, "_fields"))


def _rebuilt(container: Any, parts: list[Any]) -> Any:
    if not isinstance(container, dict):  # `tuple.__new__` runs no code of a named tuple's class
        return tuple.__new__(type(container), parts) if isinstance(container, tuple) else parts
    copied = container.copy() if hasattr(type(container), "default_factory") else type(container)()
    keywords.note_read(container)  # a `**kwargs` inside an argument is not followed further
    for key, each in zip(container, parts, strict=True):
        copied[str(key) if type(key) is keywords.Keyword else key] = each
    return copied


#: Walks the keyword arguments of a call.
KWARGS = Walker((list, tuple, dict), is_leaf=_is_custom, rebuild=_rebuilt)


def lift(kwargs: dict[str, Any], lifts_arrays: bool) -> tuple[dict[str, Any], list[Any]]:
    """The arguments with a `Slot` for each tensor, and those tensors in order."""
    lifted = []

    def replace(value: Any) -> Any:
        is_array = isinstance(value, np.ndarray) and value.ndim > 0 and value.dtype.kind in "biuf"
        if isinstance(value, Tensor):
            slot = Slot(value.static_shape, value.dtype)
        elif isinstance(value, torch.Tensor) or (lifts_arrays and is_array):
            dtype = dtypes.as_dtype(value.dtype)
            slot = Slot(tuple(value.shape), dtypes.float32 if dtype.is_floating else dtype)
        else:
            return value
        lifted.append(value)
        return slot

    return KWARGS.map(replace, dict(sorted(kwargs.items()))), lifted


def freeze(value: Any, by_identity: bool = False) -> Hashable:
    """Equal only for values that source cannot tell apart: `1`, `1.0` and `True` all differ.

    An object of unknown type may have changed unseen, so it equals nothing unless `by_identity`.
    """
    kind: Any = type(value)
    if isinstance(value, dict):
        factory = value.default_factory if isinstance(value, defaultdict) else None
        return kind, freeze([factory, *value.items()], by_identity)
    if kind in NAMESPACES:
        return kind, freeze(vars(value), by_identity)
    if isinstance(value, list | tuple | set | deque):
        return kind, tuple(freeze(each, by_identity) for each in value)
    if kind in (float, complex, Dimension, TensorShape, slice) or issubclass(kind, PATHS_AND_TIMES):
        return kind, repr(value)  # which tells 0.0 from -0.0, and NaN equals itself
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return kind, value.dtype, value.shape, value.tobytes()
    if isinstance(value, _IMMUTABLE):
        return kind, value
    return _Identity(id(value), value) if by_identity else object()


@dataclass(frozen=True)
class _Identity:
    address: int
    keeps_alive: Any = field(compare=False)


_PLAIN_MODULES = ("builtins", "collections", "torchtfutil")
_IMMUTABLE = (
    *(int, str, bytes, type(None), range, frozenset, type, FunctionType, functools.partial),
    *(np.dtype, torch.dtype, DType, Slot),
)
