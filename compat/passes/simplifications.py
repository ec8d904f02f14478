"""Drops calls that change nothing, and writes equal calls in one way for later rules."""

import operator
from typing import Any

import torch
from torch import fx

from torchtfutil.compat.ir.fx_nodes import arguments, calls, dims, is_float
from torchtfutil.compat.kernels import shape_kernels, value_kernels
from torchtfutil.compat.passes import edits, number_types
from torchtfutil.compat.passes.edits import Rules, insert, number

rules = Rules()

_ALL = slice(None)

rules.on(value_kernels.identity)(edits.first_operand)


@rules.on(value_kernels.cast)
def drop_cast(node: fx.Node, context: fx.Node, x: fx.Node, dtype: Any) -> fx.Node | None:
    is_same = edits.is_single(x) and edits.is_single(node)
    return x if is_same and number_types.autocast_type(node) is None else None


@rules.on(operator.getitem)
def drop_full_slice(node: fx.Node, x: fx.Node, key: Any) -> fx.Node | None:
    return x if isinstance(key, tuple) and all(each == _ALL for each in key) else None


@rules.on(torch.tile)
def drop_single_tile(node: fx.Node, x: fx.Node, counts: Any) -> fx.Node | None:
    return x if all(count == 1 for count in counts) else None


@rules.on(shape_kernels.reshape)
def drop_round_trip(node: fx.Node, x: Any, sizes: Any) -> fx.Node | None:
    """With at most one free size, equal static shapes are equal shapes."""
    shape = dims(node)
    if not shape or shape.count(None) > 1 or 0 in shape or (None in shape and -1 not in sizes):
        return None
    for _ in range(edits.REACH):
        if dims(x) == shape or not only_reshapes(x):
            break
        x = x.args[0]
    return x if dims(x) == shape else None


def only_reshapes(node: fx.Node) -> bool:
    if calls(node, operator.getitem) and isinstance(key := node.args[1], tuple):
        return all(each in (None, _ALL) for each in key)
    return calls(node, shape_kernels.reshape, torch.unsqueeze)


@rules.on(torch.permute)
def join_permutations(node: fx.Node, x: fx.Node, axes: Any) -> fx.Node | None:
    if list(axes) == sorted(axes):
        return x
    if not calls(x, torch.permute):
        return None
    source, first = arguments(x)
    return insert(node, torch.permute, source, [first[axis] for axis in axes])


@rules.on(torch.mul, torch.add)
def number_last(node: fx.Node, a: Any, b: Any) -> fx.Node | None:
    if isinstance(a, fx.Node) and isinstance(b, fx.Node) and is_float(node):
        for x, other in edits.either_order(a, b):
            if (value := number(other)) is not None:
                return insert(node, node.target, x, value)
    return None


@rules.on(torch.mul)
def plain_products(node: fx.Node, x: fx.Node, y: Any) -> fx.Node | None:
    if x is y and is_float(node):
        return insert(node, torch.square, x)
    return x if y == 1 else None


@rules.on(torch.pow)
def second_power(node: fx.Node, x: fx.Node, exponent: Any) -> fx.Node | None:
    return insert(node, torch.square, x) if exponent == 2 else None
