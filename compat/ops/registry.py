"""The tables of what is supported: functions for stored source, and ops for graph files."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

Member = TypeVar("Member")

#: As an attribute's default: it has none.
REQUIRED: Any = inspect.Parameter.empty


@dataclass(frozen=True)
class Converter:
    """`function` takes a node's inputs in order, and by keyword the attributes in `defaults`."""

    function: Callable[..., Any]
    defaults: dict[str, Any]


#: Full dotted name to function, class or value.
MEMBERS: dict[str, Any] = {}
#: By the op of a node in a graph file.
CONVERTERS: dict[str, Converter] = {}


def _register(table: dict[str, Any], names: Iterable[str], value: Any) -> None:
    for name in names:
        if name in table:
            raise ValueError(f"{name} is defined twice")
        table[name] = value


def provide(package: str, *names: str) -> Callable[[Member], Member]:
    def register(member: Member) -> Member:
        _register(MEMBERS, (f"{package}.{name}" for name in names), member)
        return member

    return register


def tf(*names: str) -> Callable[[Member], Member]:
    return provide("tensorflow", *names)


def tf_math(*names: str) -> Callable[[Member], Member]:
    """For names that are in both `tf` and `tf.math`."""
    return tf(*names, *(f"math.{name}" for name in names))


def member(name: str) -> Any:
    """What stored source would get as `tf.NAME`."""
    return MEMBERS[f"tensorflow.{name}"]


def graph_op(names: str) -> Callable[[Any], Any]:
    """For a function whose keyword-only parameters are the op's attributes, with its defaults."""

    def register(function: Any) -> Any:
        parameters = inspect.signature(function).parameters.values()
        defaults = {p.name: p.default for p in parameters if p.kind == p.KEYWORD_ONLY}
        _register(CONVERTERS, names.split(), Converter(function, defaults))
        return function

    return register


def same(names: str, function: str, **defaults: Any) -> None:
    """For a graph's op that is `tf.FUNCTION` as it stands."""
    _register(CONVERTERS, names.split(), Converter(member(function), defaults))


def either(new: Any, old: Any) -> Any:
    """For a parameter that TensorFlow renamed, such as `keep_dims` to `keepdims`."""
    if new is not None and old is not None:
        raise ValueError("an argument was given under both its old and its new name")
    return old if new is None else new
