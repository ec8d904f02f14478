"""The type in which each node really computes, which need not be the one that it declares."""

from typing import Any

import torch
from torch import fx

from torchtfutil.compat.ir import dtypes
from torchtfutil.compat.ir.fx_nodes import arguments, calls, context_of
from torchtfutil.compat.kernels import value_kernels
from torchtfutil.compat.passes.edits import insert

_NARROW = (torch.float16, torch.bfloat16)
_CONVERTIBLE = (*_NARROW, torch.float32)  # all that autocast changes


def settle(graph: fx.Graph, widens_float16: bool, autocast: torch.dtype | None) -> None:
    """Notes the autocast type, and relabels the float16 nodes that a CPU computes in float32.

    An input may really be float16. It keeps its label, as does what follows from it up to a cast.
    """
    context_of(graph).meta = {**context_of(graph).meta, "autocast": autocast}
    unwidened: set[fx.Node] = set()
    for node in graph.nodes if widens_float16 else ():
        dtype = node.meta.get("dtype")
        if node.op == "placeholder":
            if dtype is dtypes.float16:
                unwidened.add(node)
        elif calls(node, value_kernels.size_of) or dtype not in (None, dtypes.float16):
            continue
        elif not (calls(node, value_kernels.cast) or unwidened.isdisjoint(node.all_input_nodes)):
            unwidened.add(node)
        elif dtype is not None:
            node.meta["dtype"] = dtypes.float32


def autocast_type(node: fx.Node) -> torch.dtype | None:
    return context_of(node.graph).meta.get("autocast")


def of_products(node: fx.Node) -> torch.dtype:
    """The type that it would compute in if it were a convolution or a matrix product."""
    declared = node.meta["dtype"].torch
    return (autocast_type(node) or declared) if declared in _CONVERTIBLE else declared


def is_narrow(node: fx.Node) -> bool:
    """Whether it has 16 bits, or may have under autocast."""
    return "dtype" in node.meta and of_products(node) in _NARROW


def only_rounds(value: Any) -> bool:
    """Whether it is a cast between float32 and the narrower floats."""
    if not calls(value, value_kernels.cast):
        return False
    types = (each.meta.get("dtype") for each in (value, arguments(value)[1]))
    return all(each is not None and each.torch in _CONVERTIBLE for each in types)


def before_rounding(value: Any) -> Any:
    while only_rounds(value):
        value = value.args[1]
    return value


def insert_cast(place: fx.Node, x: fx.Node, dtype: dtypes.DType) -> fx.Node:
    if x.meta.get("dtype") is dtype and autocast_type(place) is None:
        return x
    args = context_of(place.graph), x, dtype.torch
    return typed(insert(place, value_kernels.cast, *args, shape=x.meta.get("shape")), dtype)


def typed(node: fx.Node, dtype: dtypes.DType) -> fx.Node:
    node.meta["dtype"] = dtype
    return node
