"""Chooses kernels: for training, or for a CPU without autograd."""

import math
from typing import Any

import torch
from torch import fx

from torchtfutil.compat.ir.fx_nodes import arguments, attribute, calls, dims, is_float
from torchtfutil.compat.ir.kernel import kernel_of
from torchtfutil.compat.kernels import math_kernels, value_kernels, window_kernels
from torchtfutil.compat.kernels.tuned import banded_convolution, bands, derivatives, winograd
from torchtfutil.compat.kernels.tuned.enlargement import enlarge
from torchtfutil.compat.kernels.tuned.filters import Filter, TransposedFilter
from torchtfutil.compat.kernels.tuned.magnitudes import is_power_of_two
from torchtfutil.compat.kernels.tuned.pointwise import mean_square, overwriting
from torchtfutil.compat.passes.edits import Need, Rules, insert, insert_constant, is_single, need_of

#: These split a convolution into preparing its filter, which can be folded, and applying it.
filter_rules = Rules()

_MEANS = (math_kernels.mean, mean_square)


def use_our_convolution(graph: fx.Graph) -> None:
    for node in graph.nodes:
        if calls(node, *window_kernels.CONVOLUTIONS):
            is_exact = need_of(node) >= Need.EXACT
            apply = derivatives.convolve_directly if is_exact else derivatives.convolve
            with graph.inserting_before(node):
                node.args = (*node.args, attribute(graph, apply))


@filter_rules.on(window_kernels.pool, meets=Need.EXACT)
def _average_as_convolution(
    node: fx.Node, x: fx.Node, kind: str, window: Any, strides: Any, padding: Any
) -> fx.Node | None:
    if kind != "avg" or padding != ((0, 0), (0, 0)) or not (is_single(node) and dims(node)[1]):
        return None
    if not is_power_of_two(math.prod(window)):
        return None  # 49 rounded 49ths do not add up to 1
    taps = torch.full((dims(node)[1] or 0, 1, *window), 1 / math.prod(window), device="cpu")
    w = insert_constant(node, taps)
    return insert(node, window_kernels.convolve, x, w, strides, padding, (1, 1))


def _allows_winograd(node: fx.Node, inputs: float, outputs: float) -> bool:
    return need_of(node) < Need.EXACT and winograd.pays(dims(node.args[0])[2:], inputs, outputs)


def _is_plain(node: fx.Node, x: fx.Node, w: fx.Node) -> bool:
    """Whether it is a 2D convolution in float32, whose channels and filter have known sizes."""
    return is_single(node) and len(dims(x)) == len(dims(w)) == 4 and all((dims(x)[1], *dims(w)))


@filter_rules.on(window_kernels.convolve)
def _convolution(
    node: fx.Node, x: fx.Node, w: fx.Node, strides: Any, padding: Any, dilations: Any
) -> fx.Node | None:
    if not _is_plain(node, x, w) or (not isinstance(padding, str) and min(map(min, padding)) < 0):
        return None
    shape: Any = dims(w)
    outputs, inputs, taps, columns = shape
    groups = dims(x)[1] // inputs
    is_dense = (strides[0], dilations[0], groups) == (1, 1, 1) and columns > 1
    by_winograd = is_dense and taps in winograd.TAPS and _allows_winograd(node, inputs, outputs)
    prepared = insert(node, Filter, w, strides, dilations, groups, by_winograd, shape=None)
    return insert(node, banded_convolution.convolve, x, prepared, padding, (), ())


@filter_rules.on(window_kernels.convolve_transposed)
def _transposed(
    node: fx.Node, x: fx.Node, w: fx.Node, shape: Any, strides: Any, padding: Any, dilations: Any
) -> fx.Node | None:
    if not _is_plain(node, x, w) or dilations != (1, 1) or not isinstance(shape[1], int):
        return None
    sizes: Any = dims(w)
    inputs, outputs, taps, _ = sizes
    groups = shape[1] // outputs
    is_dense = groups == 1 and strides[0] == 2 and taps in (3, 4)
    # Three taps save half as much as four, and there are more rows to put together.
    worth = outputs if taps == 4 else outputs / 4
    by_winograd = is_dense and _allows_winograd(node, inputs, worth)
    prepared = insert(node, TransposedFilter, w, strides, groups, by_winograd, shape=None)
    return insert(node, banded_convolution.convolve_transposed, x, prepared, shape, padding, (), ())


def spare_operand(node: fx.Node) -> int | None:
    """The index of an operand whose memory nothing else will look at."""
    record = kernel_of(node)
    overwrites = record.takes_out or record.in_place or calls(node, bands.transform)
    if not (overwrites and is_float(node)):
        return None
    for index, x in enumerate(arguments(node)):
        is_fresh = isinstance(x, fx.Node) and (kernel_of(x).fresh or _is_pixelwise(x))
        if is_fresh and dims(x) == dims(node) and node.args.count(x) == 1:
            others = (each for each in x.users if each is not node)
            if all(each < node and kernel_of(each).measures for each in others):
                return index
    return None


def _is_pixelwise(node: fx.Node) -> bool:
    return kernel_of(node).pointwise or kernel_of(node).pixelwise


def reuse_buffers(graph: fx.Graph) -> None:
    """Has element-wise steps work in place, and join the bands of prepared convolutions."""
    spares = {node: spare_operand(node) for node in graph.nodes}
    banded = _banded(graph)
    for node in list(graph.nodes):
        if calls(node, bands.transform):
            node.args = (*node.args, spares[node] == 0)
        elif node in banded and _is_pixelwise(node):
            _retarget(node, bands.apply, node.target, spares[node], *node.args)
        elif spares.get(node) is not None:
            _retarget(node, overwriting, node.target, spares[node], *node.args)
        elif node in banded and calls(node, torch.cat):
            _retarget(node, bands.concatenate, node.args[0])
        elif node in banded and calls(node, enlarge):
            _retarget(node, bands.enlarge, *node.args)
        elif _averages_planes(node) and node.args[0] in banded:
            _retarget(node, bands.mean_of_planes, node.args[0], calls(node, mean_square))


def _retarget(node: fx.Node, function: Any, *args: Any) -> None:
    model = insert(node, function, *args)
    node.target, node.args = function, model.args
    node.graph.erase_node(model)


def _averages_planes(node: fx.Node) -> bool:
    return calls(node, *_MEANS) and node.args[1] == (2, 3) and all(node.args[2:])


def _passes_bands_on(node: fx.Node) -> bool:
    if len(dims(node)) != 4 or not is_single(node):
        return False
    joins_channels = calls(node, torch.cat) and arguments(node)[1] == 1
    is_layer = calls(node, *banded_convolution.LAYERS, enlarge)
    return joins_channels or is_layer or _is_pixelwise(node)


def _banded(graph: fx.Graph) -> set[fx.Node]:
    """The nodes that may yield bands. Where a user needs a tensor, all users get that tensor."""
    found: set[fx.Node] = set()
    for node in list(graph.nodes):
        is_layer = calls(node, *banded_convolution.LAYERS)
        if is_layer or (_passes_bands_on(node) and found & {*node.all_input_nodes}):
            found.add(node)
            if not all(map(_takes_bands, node.users)):
                joined = insert(node.next, bands.whole, node)
                joined.meta = dict(node.meta)
                node.replace_all_uses_with(joined, lambda user: user is not joined)  # noqa: B023
    return found


def _takes_bands(node: fx.Node) -> bool:
    measures = calls(node, value_kernels.size_of, bands.moments_of_planes)
    return measures or _passes_bands_on(node) or _averages_planes(node)
