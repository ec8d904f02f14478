"""Moves the transpositions around channels-last layers towards each other, so that they cancel.

The layers then see `[N, C, H, W]` throughout, while the memory stays channels-last.
"""

from typing import Any

import torch
from torch import fx

from torchtfutil.compat.ir.fx_nodes import arguments, calls, dims, has_rank
from torchtfutil.compat.kernels import math_kernels, shape_kernels, value_kernels, window_kernels
from torchtfutil.compat.passes.edits import Rules, insert, insert_leading_axes, insert_permute

rules = Rules()

_TO_LAST, _TO_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


def _is_moved(value: Any) -> bool:
    return calls(value, torch.permute) and arguments(value)[1] == _TO_LAST


def _channels_first(place: fx.Node, value: Any) -> Any:
    if _is_moved(value):
        return value.args[0]
    if not dims(value):
        return value
    return insert_permute(place, insert_leading_axes(place, value, 4), _TO_FIRST)


def _ahead_of_the_move(node: fx.Node, *args: Any) -> fx.Node:
    inner = insert(node, node.target, *args, shape=[dims(node)[axis] for axis in _TO_FIRST])
    return insert_permute(node, inner, _TO_LAST)


@rules.on(where=lambda record: record.pointwise)
def pointwise_first(node: fx.Node, *operands: Any) -> fx.Node | None:
    is_ranked = all(map(has_rank, operands)) and len(dims(node)) == 4
    if not (is_ranked and any(map(_is_moved, operands))):
        return None
    return _ahead_of_the_move(node, *(_channels_first(node, each) for each in operands))


@rules.on(torch.cat)
def concatenate_first(node: fx.Node, parts: Any, axis: int) -> fx.Node | None:
    if not (any(map(_is_moved, parts)) and all(len(dims(each)) == 4 for each in (node, *parts))):
        return None
    return _ahead_of_the_move(node, [_channels_first(node, x) for x in parts], _TO_LAST[axis])


@rules.on(math_kernels.mean, torch.sum)
def reduce_first(node: fx.Node, x: fx.Node, axes: Any, keepdims: bool) -> fx.Node | None:
    if not (keepdims and _is_moved(x)):
        return None
    return _ahead_of_the_move(node, x.args[0], sorted(_TO_LAST[axis] for axis in axes), True)


@rules.on(value_kernels.size_of)
def measure_first(node: fx.Node, x: fx.Node, axis: int) -> fx.Node | None:
    return insert(node, value_kernels.size_of, x.args[0], _TO_LAST[axis]) if _is_moved(x) else None


@rules.on(shape_kernels.reshape)
def filter_channels_together(node: fx.Node, moved: fx.Node, sizes: Any) -> fx.Node | None:
    """StyleGAN2's op is channels-last, so its graphs make each channel an image of its own."""
    if not (_is_moved(moved) and calls(filtered := moved.args[0], window_kernels.upfirdn)):
        return None
    planes, *options = arguments(filtered)
    if not calls(planes, torch.permute) or arguments(planes)[1] != _TO_FIRST:
        return None
    if not calls(split := planes.args[0], shape_kernels.reshape):
        return None
    x, area = split.args[0], dims(planes)[2:]
    if None in area or dims(x)[2:] != area or dims(planes)[1] != 1:
        return None
    shape = (*dims(x)[:2], *dims(filtered)[2:])
    y = insert(node, window_kernels.upfirdn, x, *options, shape=shape)
    return insert(node, shape_kernels.reshape, y, sizes)
