"""Views that only add, move or drop axes of size 1. Each costs the host as much as a small sum."""

import operator
from typing import Any

import torch
from torch import fx

from torchtfutil.compat.ir.fx_nodes import arguments, calls, dims
from torchtfutil.compat.ir.shapes import Dims
from torchtfutil.compat.kernels import shape_kernels
from torchtfutil.compat.passes import edits, simplifications
from torchtfutil.compat.passes.edits import Rules, insert

rules = Rules()


def squeezed(value: Any) -> Dims:
    return tuple(size for size in dims(value) if size != 1)


def is_view(value: Any) -> bool:
    if not (isinstance(value, fx.Node) and dims(value)):
        return False
    if calls(value, torch.permute):
        moved = [
            axis for axis in arguments(value)[1] if dims(value.args[0])[axis : axis + 1] != (1,)
        ]
        if moved != sorted(moved):
            return False
    elif not simplifications.only_reshapes(value):
        return False
    sizes = squeezed(value)
    is_settled = bool(dims(value.args[0])) and sizes.count(None) < 2 and 0 not in sizes
    return is_settled and sizes == squeezed(value.args[0])


def without_views(value: Any) -> Any:
    for _ in range(edits.REACH):
        if not is_view(value):
            break
        value = value.args[0]
    return value


@rules.on(shape_kernels.reshape, torch.permute, torch.unsqueeze, operator.getitem)
def join_views(node: fx.Node, x: Any, *options: Any) -> fx.Node | None:
    if not is_view(node):
        return None
    if dims(origin := without_views(x)) == dims(node):
        return origin
    # torch makes a call for each new axis of an index.
    is_several = origin is not x or (calls(node, operator.getitem) and options[0].count(None) > 1)
    return edits.insert_reshape(node, origin, dims(node)) if is_several else None


@rules.on(torch.square)
def square_before_view(node: fx.Node, x: fx.Node) -> fx.Node | None:
    if not is_view(x):
        return None
    squares = insert(node, torch.square, x.args[0], shape=dims(x.args[0]))
    return edits.insert_reshape(node, squares, dims(node))
