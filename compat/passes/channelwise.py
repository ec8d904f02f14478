"""Gathers biases, gains, styles and norms into one step, and that step into a convolution.

On a large image each element-wise step costs a trip through memory, and the sums and products of
their per-channel operands cost next to nothing.
"""

import math
import operator
from typing import Any

import torch
from torch import fx

from torchtfutil.compat.ir.fx_nodes import arguments, calls, dims, has_rank
from torchtfutil.compat.kernels import math_kernels, value_kernels
from torchtfutil.compat.kernels.tuned import affine, banded_convolution, bands, pointwise
from torchtfutil.compat.kernels.tuned.magnitudes import is_power_of_two
from torchtfutil.compat.passes import edits
from torchtfutil.compat.passes.edits import Need, Rules, feeds_one, insert

MIN_PIXELS = 32 * 32

#: For convolutions with prepared filters, on a CPU and without autograd.
rules = Rules()
#: These run after `rules`, so that a whole chain goes into its convolution at once.
absorbing_rules = Rules()

_INVERSES: dict[Any, Any] = {torch.sub: torch.neg, torch.div: torch.reciprocal}


def _is_large(x: Any) -> bool:
    if len(dims(x)) != 4 or not edits.is_single(x):
        return False
    return math.prod(size or MIN_PIXELS for size in dims(x)[2:]) >= MIN_PIXELS


def _is_per_channel(value: Any) -> bool:
    if not isinstance(value, fx.Node):
        return isinstance(value, int | float)
    return has_rank(value) and edits.is_single(value) and {*dims(value)[-2:]} <= {1}


def _coefficient(place: fx.Node, value: Any) -> fx.Node:
    if not isinstance(value, fx.Node):
        fixed = torch.full((1, 1, 1, 1), value, dtype=torch.float64, device="cpu")
        return edits.insert_constant(place, fixed)
    return edits.insert_leading_axes(place, value, 4)


def _steps(maps: Any) -> tuple[Any, ...]:
    """The steps that a call of `affine.merge` holds: each (factor, None) or (None, summand)."""
    return maps.args[0] if maps else ()


def _merged(place: fx.Node, *steps: Any) -> fx.Node:
    return insert(place, affine.merge, steps, shape=None)


@rules.on(torch.mul, torch.add, torch.sub, torch.div, meets=Need.INFINITIES)
def as_affine(node: fx.Node, a: Any, b: Any) -> fx.Node | None:
    if calls(node, torch.div) and (divisor := edits.number(b)) and not is_power_of_two(divisor):
        return None  # 255 / 255 is 1, and a product with a rounded reciprocal need not be
    commutes = calls(node, torch.mul, torch.add)
    for x, other in edits.either_order(a, b) if commutes else [(a, b)]:
        if _is_large(x) and dims(x) == dims(node) and _is_per_channel(other):
            value = _coefficient(node, other)
            if inverse := _INVERSES.get(node.target):
                value = insert(node, inverse, value, shape=dims(value))
            parts = (value, None) if calls(node, torch.mul, torch.div) else (None, value)
            return insert(node, bands.transform, x, _merged(node, parts))
    return None


@rules.on(bands.transform)
def join(node: fx.Node, inner: fx.Node, second: fx.Node) -> fx.Node | None:
    if not calls(inner, bands.transform):
        return None
    x, first = arguments(inner)
    if len(steps := (*_steps(first), *_steps(second))) > edits.REACH:
        return None
    return insert(node, bands.transform, x, _merged(node, *steps))


@rules.on(value_kernels.size_of)
def measure_first(node: fx.Node, y: fx.Node, axis: int) -> fx.Node | None:
    """Takes a size from the operands, so that the image is not computed only to be measured."""
    if not calls(y, bands.transform):
        return None
    x, maps = arguments(y)
    sizes = [insert(node, value_kernels.size_of, each, axis) for each in (x, *maps.all_input_nodes)]
    return insert(node, pointwise.broadcast_size, *sizes)


@absorbing_rules.on(bands.transform)
def shift_before_noise(node: fx.Node, noisy: fx.Node, maps: fx.Node) -> fx.Node | None:
    if any(scale for scale, _ in _steps(maps)) or not feeds_one(noisy, torch.add):
        return None
    for y, noise in edits.either_order(*noisy.args):
        if feeds_one(y, *banded_convolution.LAYERS) and dims(y) == dims(node):
            return insert(node, torch.add, insert(node, bands.transform, y, maps), noise)
    return None


@absorbing_rules.on(bands.transform)
def into_previous_layer(node: fx.Node, layer: fx.Node, maps: fx.Node) -> fx.Node | None:
    if not feeds_one(layer, *banded_convolution.LAYERS):
        return None
    *others, after = arguments(layer)
    if len(steps := (*_steps(after), *_steps(maps))) > edits.REACH:
        return None
    return insert(node, layer.target, *others, _merged(node, *steps))


@absorbing_rules.on(*banded_convolution.LAYERS)
def into_next_layer(node: fx.Node, y: fx.Node, *options: Any) -> fx.Node | None:
    *others, before, after = options
    if not calls(y, bands.transform) or before:
        return None
    return insert(node, node.target, y.args[0], *others, y.args[1], after)


def share_moments(graph: fx.Graph) -> None:
    """The mean of each plane and the mean square of what it leaves, in one reading."""
    for node in graph.find_nodes(op="call_function", target=pointwise.mean_square):
        centred, axes = arguments(node)
        if axes != (2, 3) or not (calls(centred, torch.sub) and _is_large(centred)):
            continue
        x, mean = arguments(centred)
        is_mean = calls(mean, math_kernels.mean) and mean.args == (x, axes, True)
        if is_mean and edits.need_of(mean) < Need.EXACT:
            moments = insert(mean, bands.moments_of_planes, x, shape=None)
            for index, each in enumerate((mean, node)):
                each.replace_all_uses_with(insert(each, operator.getitem, moments, index))
            edits.erase_unused([node, mean])
