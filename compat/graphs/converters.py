"""The table from a node's op to the function that traces it."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torchtfutil.base.errors import counted
from torchtfutil.compat import ops
from torchtfutil.compat.graphs.nodes import ASSIGNMENTS, VARIABLES, Node

#: As an attribute's default: it has none.
REQUIRED: Any = inspect.Parameter.empty


@dataclass(frozen=True)
class Converter:
    """`function` takes a node's inputs in order, and by keyword the attributes in `defaults`."""

    function: Callable[..., Any]
    defaults: dict[str, Any]

    def __call__(self, node: Node, inputs: list[Any]) -> list[Any]:
        attrs = {name: node.attr(name, default) for name, default in self.defaults.items()}
        if missing := [name for name, value in attrs.items() if value is REQUIRED]:
            raise ValueError(f"its attribute {missing[0]} is missing")
        try:
            inspect.signature(self.function).bind(*inputs, **attrs)
        except TypeError:
            raise ValueError(f"it cannot take {counted(len(inputs), 'input')}") from None
        result = self.function(*inputs, **attrs)
        return list(result) if isinstance(result, list | tuple) else [result]


CONVERTERS: dict[str, Converter] = {}
#: The ops that give a graph its structure, which `evaluation` handles itself.
STRUCTURAL = (
    *VARIABLES,
    *("Const", "Placeholder", "PlaceholderWithDefault", "NoOp", "Switch", "RefSwitch", "Merge"),
)
#: These matter even where nothing uses their result.
EFFECTS = (*ASSIGNMENTS, "Assert", "CheckNumerics")


def is_supported(op: str) -> bool:
    return op in CONVERTERS or op in STRUCTURAL


def member(name: str) -> Any:
    """What stored source would get as `tf.NAME`."""
    return ops.MEMBERS[f"tensorflow.{name}"]


def _register(names: str, converter: Converter) -> None:
    for name in names.split():
        if name in CONVERTERS:
            raise ValueError(f"{name} is defined twice")
        CONVERTERS[name] = converter


def op(names: str) -> Callable[[Any], Any]:
    """For a function whose keyword-only parameters are the op's attributes, with its defaults."""

    def register(function: Any) -> Any:
        parameters = inspect.signature(function).parameters.values()
        defaults = {p.name: p.default for p in parameters if p.kind == p.KEYWORD_ONLY}
        _register(names, Converter(function, defaults))
        return function

    return register


def same(names: str, function: str, **defaults: Any) -> None:
    """For an op that is `tf.FUNCTION` as it stands."""
    _register(names, Converter(member(function), defaults))
