"""Telling what stored source has made from what it was given."""

import weakref
from types import FunctionType
from typing import Any

from torchtfutil.compat.ir.supervisor import GUARD_KEY

_source_classes: weakref.WeakSet[type] = weakref.WeakSet()


def own_class(created: Any) -> Any:
    """Let the source read and change a class and its instances."""
    _source_classes.add(created)
    return created


def is_source_class(value: Any) -> bool:
    return type(value) is type and value in _source_classes


def is_source_function(value: Any) -> bool:
    return type(value) is FunctionType and GUARD_KEY in value.__globals__


def belongs_to_source(value: Any) -> bool:
    return is_source_function(value) or is_source_class(type(value)) or is_source_class(value)
