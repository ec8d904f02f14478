"""Calling the function that traces a node's op."""

import inspect
from typing import Any

from torchtfutil.base.errors import counted
from torchtfutil.compat.graphs.nodes import ASSIGNMENTS, VARIABLES, Node
from torchtfutil.compat.ops.registry import CONVERTERS, REQUIRED

#: The ops that give a graph its structure, which `frames` handles itself.
STRUCTURAL = (
    *VARIABLES,
    *("Const", "Placeholder", "PlaceholderWithDefault", "NoOp", "Switch", "RefSwitch", "Merge"),
)
#: Ops with side effects, which must run even if nothing uses their result.
EFFECTS = (*ASSIGNMENTS, "Assert", "CheckNumerics")


def is_supported(op: str) -> bool:
    return op in CONVERTERS or op in STRUCTURAL


def convert_node(node: Node, inputs: list[Any]) -> list[Any]:
    converter = CONVERTERS[node.op]
    attrs = {name: node.attr(name, default) for name, default in converter.defaults.items()}
    if missing := [name for name, value in attrs.items() if value is REQUIRED]:
        raise ValueError(f"its attribute {missing[0]} is missing")
    try:
        inspect.signature(converter.function).bind(*inputs, **attrs)
    except TypeError:
        raise ValueError(f"it cannot take {counted(len(inputs), 'input')}") from None
    result = converter.function(*inputs, **attrs)
    return list(result) if isinstance(result, list | tuple) else [result]
