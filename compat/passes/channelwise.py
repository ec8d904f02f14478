"""Gathers biases, gains, styles and norms into one step, and that step into a convolution.

On a large image each element-wise step costs a trip through memory, and the sums and products of
their per-channel operands cost next to nothing.
"""

import math
import operator
from typing import Any

import torch
from torch import fx

from torchtfutil.compat.fast import bands, convolution, pointwise
from torchtfutil.compat.fast.affine import NOTHING, scale_and_shift
from torchtfutil.compat.passes import editing
from torchtfutil.compat.passes.editing import Rules, arguments, calls, dims, feeds_one, insert
from torchtfutil.compat.trace import kernels

MIN_PIXELS = 32 * 32

#: For `prepare_filters`' convolutions, on a CPU and without autograd.
rules = Rules()
#: These follow, so that a whole chain goes into its convolution at once.
absorbing_rules = Rules()

_INVERSES: dict[Any, Any] = {torch.sub: torch.neg, torch.div: torch.reciprocal}


def _is_large(x: Any) -> bool:
    if len(dims(x)) != 4 or not editing.is_single(x):
        return False
    return math.prod(size or MIN_PIXELS for size in dims(x)[2:]) >= MIN_PIXELS


def _is_per_channel(value: Any) -> bool:
    if not isinstance(value, fx.Node):
        return isinstance(value, int | float)
    return editing.has_rank(value) and editing.is_single(value) and {*dims(value)[-2:]} <= {1}


def _coefficient(place: fx.Node, value: Any) -> fx.Node:
    if not isinstance(value, fx.Node):
        fixed = torch.full((1, 1, 1, 1), value, dtype=torch.float64, device="cpu")
        return editing.insert_constant(place, fixed)
    return editing.insert_leading_axes(place, value, 4)


def _combined(place: fx.Node, function: Any, a: Any, b: Any) -> Any:
    """None stands for the function's neutral element."""
    if a is None or b is None:
        return a or b
    shape = [m if n == 1 else n for m, n in zip(dims(a), dims(b), strict=True)]
    return insert(place, function, a, b, shape=shape)


def _composed(place: fx.Node, first: Any, second: Any) -> tuple[Any, Any]:
    carried = first[1] and _combined(place, torch.mul, first[1], second[0])
    scale = _combined(place, torch.mul, first[0], second[0])
    return scale, _combined(place, torch.add, carried, second[1])


@rules.on(torch.mul, torch.add, torch.sub, torch.div)
def as_affine(node: fx.Node, a: Any, b: Any) -> fx.Node | None:
    commutes = calls(node, torch.mul, torch.add)
    for x, other in editing.either_order(a, b) if commutes else [(a, b)]:
        if _is_large(x) and dims(x) == dims(node) and _is_per_channel(other):
            value = _coefficient(node, other)
            if inverse := _INVERSES.get(node.target):
                value = insert(node, inverse, value, shape=dims(value))
            parts = (value, None) if calls(node, torch.mul, torch.div) else (None, value)
            return insert(node, scale_and_shift, x, *parts)
    return None


@rules.on(scale_and_shift)
def join(node: fx.Node, inner: fx.Node, *second: Any) -> fx.Node | None:
    if not calls(inner, scale_and_shift):
        return None
    x, *first = arguments(inner)
    return insert(node, scale_and_shift, x, *_composed(node, first, second))


@rules.on(kernels.size_of)
def measure_first(node: fx.Node, y: fx.Node, axis: int) -> fx.Node | None:
    """A size is no reason to compute the image."""
    if not calls(y, scale_and_shift):
        return None
    sizes = [insert(node, kernels.size_of, each, axis) for each in y.args if each is not None]
    return insert(node, _broadcast_size, *sizes)


def _broadcast_size(*sizes: int) -> int:
    return pointwise.broadcast([[size] for size in sizes])[0]


@absorbing_rules.on(scale_and_shift)
def shift_before_noise(node: fx.Node, noisy: fx.Node, scale: Any, shift: Any) -> fx.Node | None:
    if scale is not None or not feeds_one(noisy, torch.add):
        return None
    for y, noise in editing.either_order(*noisy.args):
        if feeds_one(y, *convolution.LAYERS) and dims(y) == dims(node):
            return insert(node, torch.add, insert(node, scale_and_shift, y, None, shift), noise)
    return None


@absorbing_rules.on(scale_and_shift)
def into_previous_layer(node: fx.Node, layer: fx.Node, *second: Any) -> fx.Node | None:
    if not feeds_one(layer, *convolution.LAYERS):
        return None
    *others, after = arguments(layer)
    return insert(node, layer.target, *others, _composed(node, after, second))


@absorbing_rules.on(*convolution.LAYERS)
def into_next_layer(node: fx.Node, y: fx.Node, *options: Any) -> fx.Node | None:
    *others, before, after = options
    if not calls(y, scale_and_shift) or before != NOTHING:
        return None
    return insert(node, node.target, y.args[0], *others, y.args[1:], after)


def share_moments(graph: fx.Graph) -> None:
    """The mean of each plane and the mean square of what it leaves, in one reading."""
    for node in graph.find_nodes(op="call_function", target=pointwise.mean_square):
        centred, axes = arguments(node)
        if axes != (2, 3) or not (calls(centred, torch.sub) and _is_large(centred)):
            continue
        x, mean = arguments(centred)
        if calls(mean, kernels.mean) and mean.args == (x, axes, True):
            moments = insert(mean, bands.moments_of_planes, x, shape=None)
            for index, each in enumerate((mean, node)):
                each.replace_all_uses_with(insert(each, operator.getitem, moments, index))
            editing.erase_unused([node, mean])
