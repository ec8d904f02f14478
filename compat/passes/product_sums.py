"""Arranges the steps after a convolution so that each sum can share a call with a product."""

from typing import Any

import torch
from torch import fx

from torchtfutil.compat.ir.fx_nodes import calls, dims
from torchtfutil.compat.kernels import value_kernels, window_kernels
from torchtfutil.compat.kernels.tuned import pointwise
from torchtfutil.compat.passes.edits import Need, Rules, either_order, feeds_one, insert, is_single

#: For a GPU, without autograd. Only in float32: in float16 a new order of steps could overflow.
rules = Rules()


@rules.on(value_kernels.size_of)
def measure_factors(node: fx.Node, product: Any, axis: int) -> fx.Node | None:
    """Takes a size from the factors, so that the product's only user is the sum."""
    if not (calls(product, torch.mul) and any(calls(x, torch.add) for x in product.users)):
        return None
    if not (dims(product) and all(len(dims(x)) == len(dims(product)) for x in product.args)):
        return None
    sizes = [insert(node, value_kernels.size_of, each, axis) for each in product.args]
    return insert(node, pointwise.broadcast_size, *sizes)


@rules.on(window_kernels.convolve, meets=Need.INFINITIES)
def scale_after_blurring(node: fx.Node, x: fx.Node, w: fx.Node, *options: Any) -> fx.Node | None:
    """A gain for each channel moves behind a blur, where the next sum can take it in."""
    is_blur = len(dims(x)) == 4 and dims(x)[1] and dims(w)[:2] == (dims(x)[1], 1)
    if not (is_blur and feeds_one(x, torch.mul) and is_single(node)):
        return None
    for y, gains in either_order(*x.args):
        if _is_per_channel(gains) and calls(y, *window_kernels.CONVOLUTIONS) and dims(y) == dims(x):
            return insert(node, torch.mul, insert(node, node.target, y, w, *options), gains)
    return None


@rules.on(torch.add, meets=Need.INFINITIES)
def add_to_product(node: fx.Node, a: Any, b: Any) -> fx.Node | None:
    """`p q + r s + c` as `c + p q + r s`, which is two calls and not three."""
    if len(dims(node)) != 4 or not is_single(node):
        return None
    for total, last in either_order(a, b):
        if not (feeds_one(total, torch.add) and _is_per_channel(last)):
            continue
        # A product for each channel could stand for `c` in turn, and the two would swap for ever.
        if not all(feeds_one(x, torch.mul) and not _is_per_channel(x) for x in total.args):
            continue
        for large, other in either_order(*total.args):
            if dims(large) == dims(node):
                return insert(node, torch.add, insert(node, torch.add, last, large), other)
    return None


def _is_per_channel(value: Any) -> bool:
    return dims(value)[-2:] == (1, 1)
