"""Layers that source spells out in several operations."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from torchtfutil.compat.ir import dtypes
from torchtfutil.compat.ir.fx_nodes import arguments, attribute_of, calls, dims, is_float
from torchtfutil.compat.kernels import math_kernels, shape_kernels, value_kernels, window_kernels
from torchtfutil.compat.kernels.neural_kernels import batch_norm
from torchtfutil.compat.kernels.resize_kernels import resize
from torchtfutil.compat.kernels.tuned import enlargement, pointwise
from torchtfutil.compat.passes import edits
from torchtfutil.compat.passes.edits import Need, Rules, either_order, feeds_one, insert, number

rules = Rules()
#: These change a gradient at a tie, or use kernels that have none.
inference_rules = Rules()
#: For inference too. They run last, since they hide sums and products from other rules.
fusing_rules = Rules()

inference_rules.on(torch.detach)(edits.first_operand)


# Activations


@rules.on(math_kernels.maximum)
def leaky_relu(node: fx.Node, scaled: fx.Node, x: fx.Node) -> fx.Node | None:
    if not (calls(scaled, torch.mul) and scaled.args[0] is x):
        return None
    slope = number(scaled.args[1])
    return insert(node, F.leaky_relu, x, slope) if slope is not None and 0 < slope < 1 else None


@inference_rules.on(math_kernels.maximum)
def leaky_relu_reversed(node: fx.Node, x: fx.Node, scaled: fx.Node) -> fx.Node | None:
    return leaky_relu(node, scaled, x)


@rules.on(math_kernels.maximum)
def clamp(node: fx.Node, capped: fx.Node, floor: Any) -> fx.Node | None:
    if not (calls(capped, math_kernels.minimum) and is_float(node)):
        return None
    x, low, high = capped.args[0], number(floor), number(capped.args[1])
    is_range = low is not None and high is not None and low <= high
    return insert(node, torch.clamp, x, low, high) if is_range else None


# Resampling


@rules.on(resize, meets=Need.CLOSE)
def interpolate(
    node: fx.Node, x: fx.Node, sizes: Any, method: str, corners: bool, half_pixel: bool
) -> fx.Node | None:
    """torch's kernel is several times faster, but leaves noise in an area of one value."""
    if method != "bilinear" or not (corners or half_pixel):
        return None
    return insert(node, F.interpolate, x, sizes, None, "bilinear", corners)


@rules.on(shape_kernels.reshape)
def enlarge(node: fx.Node, tiled: fx.Node, sizes: Any) -> fx.Node | None:
    """Each pixel repeated, as `[N, C, H, 1, W, 1]` tiled along the new axes."""
    if not (calls(tiled, torch.tile) and len(dims(tiled)) == 6 and is_float(node)):
        return None
    spread, counts = arguments(tiled)
    if len(dims(spread)) != 6 or not all(dims(spread)[1:]) or dims(spread)[3::2] != (1, 1):
        return None
    (batch, channels, height, _, width, _), (down, across) = dims(spread), counts[3::2]
    if counts != (1, 1, 1, down, 1, across) or not {down, across} <= enlargement.EXACT_FACTORS:
        return None
    if dims(node) != (batch, channels, height * down, width * across):
        return None
    x = edits.insert_reshape(node, spread, (batch, channels, height, width))
    return insert(node, enlargement.enlarge, x, (down, across))


@rules.on(window_kernels.convolve, meets=Need.CLOSE)
def convolve_before_enlarging(
    node: fx.Node, large: fx.Node, w: fx.Node, strides: Any, padding: Any, dilations: Any
) -> fx.Node | None:
    """Repeated pixels meet sums of taps: 4 products for each output, where 3x3 takes 9."""
    if not (calls(large, enlargement.enlarge) and large.args[1] == (2, 2)):
        return None
    is_plain = (strides, padding, dilations) == ((1, 1), "SAME", (1, 1))
    if not is_plain or dims(w)[1:] != (dims(large)[1], 3, 3):
        return None
    x, (outputs, inputs, _, _) = large.args[0], dims(w)
    summed = insert(node, enlargement.spread_taps, w, shape=(inputs, outputs, 4, 4))
    shape = (insert(node, value_kernels.size_of, x, 0), *dims(node)[1:])
    options = (2, 2), "SAME", (1, 1)
    return insert(node, window_kernels.convolve_transposed, x, summed, shape, *options)


@rules.on(window_kernels.upfirdn)
def blur_as_convolution(
    node: fx.Node, x: fx.Node, taps: fx.Node, up: Any, down: Any, widths: Any
) -> fx.Node | None:
    """A depthwise convolution pads by itself, and shares in all that is done for convolutions."""
    if not calls(taps, value_kernels.constant) or len(dims(x)) != 4 or None in dims(x)[1:]:
        return None
    w = attribute_of(taps.args[1]).value.expand(dims(x)[1], 1, -1, -1)
    if up == (1, 1) and min(map(min, widths)) >= 0:
        mirrored = edits.insert_constant(node, w.flip(2, 3))
        return insert(node, window_kernels.convolve, x, mirrored, down, widths, (1, 1))
    axes = zip(widths, w.shape[2:], up, strict=True)
    crops = [(size - 1 - before, size - factor - after) for (before, after), size, factor in axes]
    if down != (1, 1) or min(map(min, crops)) < 0:
        return None
    shape = (insert(node, value_kernels.size_of, x, 0), *dims(node)[1:])
    weights = edits.insert_constant(node, w.contiguous())
    return insert(node, window_kernels.convolve_transposed, x, weights, shape, up, crops, (1, 1))


# Norms and sums


@inference_rules.on(math_kernels.mean, meets=Need.INFINITIES)
def mean_square(node: fx.Node, squares: fx.Node, axes: Any, keepdims: bool) -> fx.Node | None:
    if not (feeds_one(squares, torch.square) and len(dims(squares)) == 4 and keepdims):
        return None
    is_usual = axes in ((1,), (2, 3)) and is_float(node)
    return insert(node, pointwise.mean_square, squares.args[0], axes) if is_usual else None


@inference_rules.on(torch.mul, meets=Need.INFINITIES)
def pixel_norm(node: fx.Node, a: Any, b: Any) -> fx.Node | None:
    for x, scale in either_order(a, b):
        if calls(scale, math_kernels.rsqrt) and calls(shifted := scale.args[0], torch.add):
            energy, epsilon = shifted.args[0], number(shifted.args[1])
            if calls(energy, pointwise.mean_square) and energy.args == (x, (1,)) and epsilon:
                return insert(node, pointwise.normalize_pixels, x, epsilon)
    return None


@inference_rules.on(batch_norm)
def fixed_batch_norm(
    node: fx.Node, x: fx.Node, scale: Any, offset: Any, mean: Any, variance: Any, epsilon: float
) -> fx.Node | None:
    """In TensorFlow's order, and as steps that can be merged and folded."""
    if mean is None or len(dims(x)) != 4 or node.meta["dtype"] is not dtypes.float32:
        return None

    def per_channel(function: Any, *args: Any) -> fx.Node:
        return insert(node, function, *args, shape=dims(x)[1:2])

    spread = per_channel(math_kernels.rsqrt, per_channel(torch.add, variance, epsilon))
    gain = per_channel(torch.mul, scale, spread)
    for function, operand in ((torch.sub, mean), (torch.mul, gain), (torch.add, offset)):
        x = insert(node, function, x, edits.insert_reshape(node, operand, (1, dims(x)[1], 1, 1)))
    return x


@fusing_rules.on(torch.add, meets=Need.INFINITIES)
def multiply_add(node: fx.Node, a: Any, b: Any) -> fx.Node | None:
    if len(dims(node)) != 4 or not is_float(node):
        return None
    for x, product in either_order(a, b):
        operands = (x, *product.args) if feeds_one(product, torch.mul) else ()
        if operands and all(isinstance(each, fx.Node) for each in operands):
            return insert(node, torch.addcmul, *operands)
    return None
