"""Moves gains and biases into the weights beside them, for a GPU that keeps prepared weights.

At a small batch, a GPU takes less time for most steps than the host takes to start them.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from torchtfutil.compat.ir.fx_nodes import arguments, calls, dims, has_rank
from torchtfutil.compat.kernels import value_kernels, window_kernels
from torchtfutil.compat.passes import edits
from torchtfutil.compat.passes.edits import REACH, Need, Rules, feeds_one, insert, is_single
from torchtfutil.compat.passes.folds import is_fixed
from torchtfutil.compat.passes.unit_axes import squeezed, without_views

#: These come first, since they look through sums that the others hide.
gain_rules = Rules()
rules = Rules()

_LAYERS = (torch.matmul, *window_kernels.CONVOLUTIONS)


@gain_rules.on(torch.mul, meets=Need.INFINITIES)
def absorb_gain(node: fx.Node, x: Any, gain: Any) -> fx.Node | None:
    """Only in float32, and a moderate one, since the values before it grow or shrink too."""
    if not (isinstance(gain, int | float) and 2**-10 < gain < 2**10) or is_fixed(x):
        return None
    places = _places_for_gain(x, REACH // 4)
    for user, index in places or ():
        operand = arguments(user)[index]
        if isinstance(operand, fx.Node):
            shape = operand.meta.get("shape")
            user.update_arg(index, insert(user, torch.mul, operand, gain, shape=shape))
        else:
            user.update_arg(index, operand * gain)
    return x if places else None


def _places_for_gain(x: Any, depth: int) -> list[tuple[fx.Node, int]] | None:
    """Fixed operands, by their user and index, which all scale `x` if they are scaled."""
    if not (isinstance(x, fx.Node) and is_single(x) and depth):
        return None
    if sum(not calls(user, value_kernels.size_of) for user in x.users) != 1:
        return None

    def through(index: int) -> list[tuple[fx.Node, int]] | None:
        operand = x.args[index]
        if x.args.count(operand) > 1:
            return None
        # A stored noise times its strength must not become one tensor.
        is_end = is_fixed(operand) and not feeds_one(operand, torch.mul)
        return [(x, index)] if is_end else _places_for_gain(operand, depth - 1)

    if calls(x, torch.mul):
        smaller = min(0, 1, key=lambda index: len(squeezed(x.args[index])))
        return through(smaller) or through(1 - smaller)
    if calls(x, torch.add, torch.sub):
        first, second = through(0), through(1)
        return first + second if first and second else None
    if calls(x, F.leaky_relu, torch.relu):
        return through(0)
    return through(1) if calls(x, *_LAYERS) else None


@rules.on(torch.sum, meets=Need.EXACT)
def sum_as_product(node: fx.Node, terms: fx.Node, axes: Any, keepdims: bool) -> fx.Node | None:
    """A sum of weights times a row for each sample."""
    if not (feeds_one(terms, torch.mul) and is_single(node)) or 0 in axes:
        return None
    for w, spread in edits.either_order(*terms.args):
        rows, shape = without_views(spread), dims(w)
        is_rows = len(dims(rows)) == 2 and dims(rows)[0] is None and dims(spread)[:1] == (None,)
        if not (is_rows and is_fixed(w) and all(shape) and len(shape) == len(dims(spread))):
            continue
        inner = [axis for axis, size in enumerate(dims(spread)) if axis and size != 1]
        if shape[0] != 1 or not inner or inner != [axis for axis in axes if shape[axis] != 1]:
            continue
        if (width := shape[inner[0]]) and width == dims(rows)[1]:
            order = [*inner, *(axis for axis in range(len(shape)) if axis not in inner)]
            outputs = torch.Size(shape).numel() // width  # type: ignore[arg-type]
            w = edits.insert_reshape(node, edits.insert_permute(node, w, order), (width, outputs))
            product = insert(node, torch.matmul, rows, w, shape=(None, outputs))
            is_flat = dims(node) == dims(product)
            return product if is_flat else edits.insert_reshape(node, product, dims(node))
    return None


@rules.on(torch.add, meets=Need.INFINITIES)
def bias_with_product(node: fx.Node, a: Any, b: Any) -> fx.Node | None:
    for y, bias in edits.either_order(a, b):
        if not (feeds_one(y, torch.matmul, torch.addmm) and is_single(node) and is_fixed(bias)):
            continue
        *earlier, x, w = arguments(y)
        is_row = has_rank(bias) and dims(bias) in ((), dims(w)[1:], (1, *dims(w)[1:]))
        if not (is_row and len(dims(x)) == len(dims(w)) == 2 and all(dims(w))):
            continue
        if earlier and is_fixed(earlier[0]):
            shape = max(dims(earlier[0]), dims(bias), key=len)
            return insert(
                node, torch.addmm, insert(node, torch.add, *earlier, bias, shape=shape), x, w
            )
        if not earlier:
            is_number = not isinstance(bias, fx.Node)
            value = torch.tensor(bias, dtype=torch.float64, device="cpu") if is_number else None
            bias = bias if value is None else edits.insert_constant(node, value)
            return insert(node, torch.addmm, bias, x, w)
    return None


@rules.on(*window_kernels.CONVOLUTIONS)
def pack_filter(node: fx.Node, x: fx.Node, w: fx.Node, *options: Any) -> fx.Node | None:
    """A filter in TensorFlow's layout would be copied inside each convolution."""
    if calls(w, _packed) or not is_fixed(w):
        return None
    packed = edits.insert_view(node, _packed, w, shape=w.meta.get("shape"))
    return insert(node, node.target, x, packed, *options)


def _packed(w: torch.Tensor) -> torch.Tensor:
    return w.contiguous()
