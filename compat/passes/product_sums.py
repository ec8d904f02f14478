"""Arranges the steps after a convolution so that each sum can share a call with a product."""

from typing import Any

import torch
from torch import fx

from torchtfutil.compat.ir.fx_nodes import calls, dims, has_rank
from torchtfutil.compat.kernels import value_kernels, window_kernels
from torchtfutil.compat.kernels.tuned import pointwise
from torchtfutil.compat.passes.edits import Need, Rules, either_order, feeds_one, insert, is_single

#: For a GPU, without autograd. Only in float32, whose range no new order of steps exceeds.
rules = Rules()


@rules.on(value_kernels.size_of)
def measure_factors(node: fx.Node, product: Any, axis: int) -> fx.Node | None:
    """A product that is measured has to be made on its own."""
    if not (calls(product, torch.mul) and any(calls(x, torch.add) for x in product.users)):
        return None
    if not (dims(product) and all(len(dims(x)) == len(dims(product)) for x in product.args)):
        return None
    sizes = [insert(node, value_kernels.size_of, each, axis) for each in product.args]
    return insert(node, pointwise.broadcast_size, *sizes)


@rules.on(window_kernels.convolve, meets=Need.INFINITIES)
def scale_after_blurring(node: fx.Node, x: fx.Node, w: fx.Node, *options: Any) -> fx.Node | None:
    is_blur = len(dims(x)) == 4 and dims(x)[1] and dims(w)[:2] == (dims(x)[1], 1)
    if not (is_blur and feeds_one(x, torch.mul) and is_single(node)):
        return None
    for y, gains in either_order(*x.args):
        is_per_channel = has_rank(gains) and dims(gains)[-2:] == (1, 1)
        if is_per_channel and calls(y, *window_kernels.CONVOLUTIONS) and dims(y) == dims(x):
            return insert(node, torch.mul, insert(node, node.target, y, w, *options), gains)
    return None


@rules.on(torch.add, meets=Need.INFINITIES)
def add_to_product(node: fx.Node, a: Any, b: Any) -> fx.Node | None:
    """`p q + r s + c` as `c + p q + r s`, which is two calls and not three."""
    for total, last in either_order(a, b):
        if not (feeds_one(total, torch.add) and isinstance(last, fx.Node) and is_single(node)):
            continue
        is_pair = all(feeds_one(each, torch.mul) for each in total.args)
        if not is_pair or dims(last)[-2:] != (1, 1) or dims(node)[2:] in ((), (1, 1)):
            continue
        for large, other in either_order(*total.args):
            if dims(large) == dims(node):
                return insert(node, torch.add, insert(node, torch.add, last, large), other)
    return None
