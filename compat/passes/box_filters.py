"""A strided convolution whose filter is a smaller one, blurred by 2 x 2 ones.

Source fuses resampling into a convolution that way. Blurring the image instead leaves 9 products
of 16 for a 3 x 3 filter, in the backward passes too. The sums are only multiplied out, so an
infinity may become NaN, but never the reverse.
"""

import operator
from collections import Counter
from typing import Any

import torch
from torch import fx

from torchtfutil.compat.ir.fx_nodes import arguments, calls, dims
from torchtfutil.compat.kernels import shape_kernels
from torchtfutil.compat.kernels.window_kernels import convolve, convolve_transposed
from torchtfutil.compat.passes import edits
from torchtfutil.compat.passes.edits import Need, Rules, insert, insert_constant, number

rules = Rules()
#: The blur costs by the channel, and the savings grow with inputs times outputs.
MIN_CHANNELS = 48

_ENDS, _ALL = (slice(1, None), slice(None, -1)), slice(None)
_SHIFTS = Counter(repr((rows, columns, _ALL, _ALL)) for rows in _ENDS for columns in _ENDS)
_BORDER, _NO_BORDER = ((1, 1), (1, 1)), ((0, 0), (0, 0))
_HALVING = (2, 2), "SAME", (1, 1)  # strides, padding and dilations


def _terms(node: Any) -> list[Any]:
    return [x for each in node.args for x in _terms(each)] if calls(node, torch.add) else [node]


def _factors(place: fx.Node, w: fx.Node, channels: Any) -> tuple[fx.Node, fx.Node] | None:
    """The 3 x 3 filter and the depthwise blur that `w` is made of."""
    if not (calls(w, torch.permute) and w.args[1] == (3, 2, 0, 1) and dims(w)[2:] == (4, 4)):
        return None
    if min(dims(w)[0] or 0, dims(w)[1] or 0) < MIN_CHANNELS:
        return None
    total, gain = arguments(w)[0], 1.0
    if calls(total, torch.mul) and (factor := number(total.args[1])) is not None:
        total, gain = total.args[0], factor
    terms = _terms(total)
    if not all(calls(each, operator.getitem) for each in terms) or channels != dims(w)[1]:
        return None
    padded, *others = {each.args[0] for each in terms}
    if others or Counter(repr(each.args[1]) for each in terms) != _SHIFTS:
        return None
    if not (
        calls(padded, shape_kernels.pad) and padded.args[1:] == ((*_BORDER, (0, 0), (0, 0)), 0)
    ):
        return None
    box = insert_constant(place, torch.full((channels, 1, 2, 2), gain, device="cpu"))
    return edits.insert_permute(place, arguments(padded)[0], (3, 2, 0, 1)), box


def _widened(image: fx.Node) -> Any:
    """Its shape with a further row and column. At an odd size, the padding would not be even."""
    shape: Any = dims(image)
    is_even = len(shape) == 4 and all(shape[1:]) and not (shape[2] % 2 or shape[3] % 2)
    return (*shape[:2], shape[2] + 1, shape[3] + 1) if is_even else None


@rules.on(convolve, meets=Need.INFINITIES)
def blur_first(node: fx.Node, x: fx.Node, w: fx.Node, *options: Any) -> fx.Node | None:
    shape = _widened(x) if options == _HALVING and edits.is_single(node) else None
    if not (shape and (found := _factors(node, w, shape[1]))):
        return None
    blurred = insert(node, convolve, x, found[1], (1, 1), _BORDER, (1, 1), shape=shape)
    return insert(node, convolve, blurred, found[0], (2, 2), _NO_BORDER, (1, 1))


@rules.on(convolve_transposed, meets=Need.INFINITIES)
def blur_last(node: fx.Node, x: fx.Node, w: fx.Node, sizes: Any, *options: Any) -> fx.Node | None:
    shape = _widened(node) if options == _HALVING and edits.is_single(node) else None
    if not (shape and (found := _factors(node, w, shape[1]))):
        return None
    steps = (sizes[0], *shape[1:]), (2, 2), _NO_BORDER, (1, 1)
    large = insert(node, convolve_transposed, x, found[0], *steps, shape=shape)
    return insert(node, convolve, large, found[1], (1, 1), _NO_BORDER, (1, 1))
