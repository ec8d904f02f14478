"""Modulated convolution: scale the activations, and share one filter among all samples.

Source gives each sample a scaled copy of the filter, and convolves with one group a sample. That
is slow, and ties the graph to a batch size.
"""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from torchtfutil.compat.ir import dtypes
from torchtfutil.compat.ir.fx_nodes import arguments, calls, dims
from torchtfutil.compat.kernels import math_kernels, shape_kernels, value_kernels, window_kernels
from torchtfutil.compat.kernels.tuned import narrow_gains
from torchtfutil.compat.passes import edits, number_types, simplifications
from torchtfutil.compat.passes.edits import Need, Rules, insert, insert_reshape
from torchtfutil.compat.passes.number_types import before_rounding, insert_cast, typed

rules = Rules()
#: ONNX cannot hold a group for each sample. Products that need no rounding keep their values.
portable_rules = Rules()

_BATCH = 1_000_003  # stands for the batch size; a prime, so that it is never part of another size
_BACKWARDS = slice(None, None, -1)


def _unfolded(node: Any) -> fx.Node | None:
    """The images, if `node` holds them as the channels of one sample."""
    if not calls(node, shape_kernels.reshape):
        return None
    x, sizes = arguments(node)
    is_batch = len(dims(x)) == 4 and dims(x)[0] is None and None not in dims(x)[1:]
    return x if is_batch and sizes == (1, -1, *dims(x)[2:]) else None


def _folded(place: fx.Node, x: fx.Node) -> fx.Node:
    return insert_reshape(place, x, (1, None, *dims(x)[2:]))


@rules.on(window_kernels.upfirdn)
def filter_before_folding(node: fx.Node, folded: fx.Node, *options: Any) -> fx.Node | None:
    if (x := _unfolded(folded)) is None:
        return None
    shape = (*dims(x)[:2], *dims(node)[2:])
    return _folded(node, insert(node, window_kernels.upfirdn, x, *options, shape=shape))


@dataclass(frozen=True)
class _Arrangement:
    """Where reshaping, permuting and mirroring took the axes of `origin`."""

    origin: fx.Node
    axes: list[list[int]]  # for each axis, those of the origin that it merges; none of size 1
    mirrored: frozenset[int] = frozenset()

    def size(self, merged: list[int]) -> int:
        return math.prod(dims(self.origin)[axis] or _BATCH for axis in merged)


def _arrangement(node: fx.Node) -> _Arrangement | None:
    node = before_rounding(node)
    if not calls(node, shape_kernels.reshape, torch.permute, shape_kernels.slice_backwards):
        if dims(node).count(None) != 1 or 0 in dims(node):
            return None
        return _Arrangement(node, [[] if n == 1 else [i] for i, n in enumerate(dims(node))])
    x, *options = arguments(node)
    if (before := _arrangement(x)) is None:
        return None
    if node.target is torch.permute:
        return replace(before, axes=[before.axes[axis] for axis in options[0]])
    if node.target is shape_kernels.reshape:
        return _reshaped(before, [_size(each) for each in options[0]])
    mirrored = before.mirrored ^ set(before.axes[options[0]])
    return replace(before, mirrored=mirrored) if options[1] == _BACKWARDS else None


def _reshaped(before: _Arrangement, sizes: list[Any]) -> _Arrangement | None:
    if not all(sizes):
        return None
    waiting = [axis for merged in before.axes for axis in merged]
    free, axes = before.size(waiting) // abs(math.prod(sizes)), []
    for size in (free if size == -1 else size for size in sizes):
        merged: list[int] = []
        while waiting and before.size(merged) < size:
            merged.append(waiting.pop(0))
        if before.size(merged) != size:
            return None
        axes.append(merged)
    return None if waiting else replace(before, axes=axes)


def _size(value: Any) -> int | None:
    """What a size comes to for a batch of `_BATCH`, if that is known."""
    if not isinstance(value, fx.Node):
        return value
    if value.target is value_kernels.size_of:
        x, axis = arguments(value)
        return found.size(found.axes[axis]) if (found := _arrangement(x)) else None
    sizes = [_size(each) for each in value.args]
    is_arithmetic = getattr(value.target, "__name__", "") in ("mul", "floordiv") and all(sizes)
    return value.target(*sizes) if is_arithmetic else None  # type: ignore[operator]


def _factors(node: Any, shape: Any) -> list[Any]:
    node = before_rounding(node)
    if calls(node, torch.mul) and dims(node) == shape:
        return [each for operand in node.args for each in _factors(operand, shape)]
    return [node]


@rules.on(*window_kernels.CONVOLUTIONS, meets=Need.EXACT)
def share_demodulated_filter(
    node: fx.Node, x: fx.Node, w: fx.Node, *options: Any
) -> fx.Node | None:
    """A filter scaled by a root has no exact results to lose, except zeros, which stay."""
    found = _arrangement(w)
    for factor in _factors(found.origin, dims(found.origin)) if found else ():
        while simplifications.only_reshapes(factor):
            factor = before_rounding(factor.args[0])
        if calls(factor, math_kernels.rsqrt):
            return share_filter(node, x, w, *options)
    return None


@rules.on(*window_kernels.CONVOLUTIONS, meets=Need.INFINITIES)
@portable_rules.on(*window_kernels.CONVOLUTIONS, meets=Need.EXACT)
def share_filter(node: fx.Node, folded: fx.Node, w: fx.Node, *options: Any) -> fx.Node | None:
    x, found = _unfolded(folded), _arrangement(w)
    if x is None or found is None or None in dims(node)[2:]:
        return None
    shape = dims(found.origin)
    if found.axes[0][:1] != (batch := [shape.index(None)]):
        return None
    # A filter is [outputs, inputs, ...], and a transposed one [inputs, outputs, ...].
    axes = [found.axes[0][1:], *found.axes[1:]]
    is_transposed = node.target is window_kernels.convolve_transposed
    outputs, inputs = (axes[1], axes[0]) if is_transposed else axes[:2]
    if found.size(inputs) != dims(x)[1] or found.mirrored - {*axes[2], *axes[3]}:
        return None

    factors = _factors(found.origin, shape)
    shared, before, after = [], [], []
    for each in factors:
        if _spans(each, shape, [axis for merged in axes for axis in merged]):
            shared.append(each)
        elif _spans(each, shape, batch + inputs):
            before.append(each)
        elif _spans(each, shape, batch + outputs):
            after.append(each)
    if len(shared) != 1 or len(before + after) != len(factors) - 1 or not before:
        return None

    channels, single = found.size(outputs), _gathered(node, shared[0], found, axes)
    before = [_gathered(node, each, found, [batch, inputs, [], []]) for each in before]
    after = [_gathered(node, each, found, [batch, outputs, [], []]) for each in after]
    if number_types.of_products(node) == torch.float16:
        single, before, after = _balanced(node, single, before, after)
    x = functools.reduce(functools.partial(_scaled, node), before, x)
    if is_transposed:
        sizes = (insert(node, value_kernels.size_of, x, 0), channels, *dims(node)[2:])
        options = (sizes, *options[1:])
    single = insert_cast(node, single, node.meta["dtype"])
    y = insert(node, node.target, x, single, *options, shape=(None, channels, *dims(node)[2:]))
    return _folded(node, functools.reduce(functools.partial(_scaled, node), after, y))


def _scaled(convolution: fx.Node, x: fx.Node, gains: fx.Node) -> fx.Node:
    if number_types.is_narrow(convolution):
        return insert(convolution, narrow_gains.scaled, x, gains, shape=dims(x))
    gains = insert_cast(convolution, gains, convolution.meta["dtype"])
    return insert(convolution, torch.mul, x, gains, shape=dims(x))


def _balanced(
    convolution: fx.Node, w: fx.Node, before: list[fx.Node], after: list[fx.Node]
) -> tuple[fx.Node, list[fx.Node], list[fx.Node]]:
    """The same product, with factors for which no step in float16 overflows unless it does."""

    def step(function: Any, *args: Any, shape: Any = None) -> fx.Node:
        node = insert(convolution, function, *args, shape=shape or dims(args[0]))
        return typed(node, dtypes.float32)

    def product(factors: list[fx.Node]) -> fx.Node:
        wide = (insert_cast(convolution, each, dtypes.float32) for each in factors)
        return functools.reduce(functools.partial(step, torch.mul), wide)

    is_transposed = convolution.target is window_kernels.convolve_transposed
    w, sizes = product([w]), list[Any](dims(w))
    outputs = sizes.pop(is_transposed)
    shape = (1, outputs, 1, 1) if is_transposed else (outputs, 1, 1, 1)
    norms = step(narrow_gains.filter_norms, w, is_transposed, shape=shape)
    per_output = (1, outputs, 1, 1)
    first = product(before)
    last = product([*after, step(shape_kernels.reshape, norms, per_output, shape=per_output)])
    room = step(narrow_gains.headroom, first, last, math.prod(sizes), shape=(None, 1, 1, 1))
    last = step(torch.mul, last, room, shape=(None, outputs, 1, 1))
    return step(torch.div, w, norms), [step(torch.div, first, room)], [last]


def _spans(factor: Any, shape: Any, axes: list[int]) -> bool:
    """Whether it has a value for each place on these axes, and broadcasts along the others."""
    padded = (1,) * (len(shape) - len(dims(factor))) + dims(factor)
    wanted = tuple(size if axis in axes else 1 for axis, size in enumerate(shape))
    return bool(dims(factor)) and padded == wanted


def _gathered(place: fx.Node, x: fx.Node, found: _Arrangement, axes: list[list[int]]) -> fx.Node:
    """A factor of the origin, with the given axes merged and mirrored as the filter's are."""
    x = edits.insert_leading_axes(place, x, len(dims(found.origin)))
    order = [axis for merged in axes for axis in merged]
    if mirrored := sorted(found.mirrored & set(order)):
        x = edits.insert_view(place, torch.flip, x, mirrored, shape=dims(x))
    order += [axis for axis in range(len(dims(x))) if axis not in order]
    sizes = tuple(None if size == _BATCH else size for size in map(found.size, axes))
    return insert_reshape(place, edits.insert_permute(place, x, order), sizes)


@rules.on(torch.sum, meets=Need.EXACT)
def factor_the_norm(node: fx.Node, squares: fx.Node, axes: Any, keepdims: bool) -> fx.Node | None:
    """The sum of (w s)², without the scaled copies: add up w² first along the axes that s lacks."""
    product = before_rounding(squares.args[0]) if calls(squares, torch.square) else None
    if not calls(product, torch.mul):
        return None
    dtype = dtypes.float32 if number_types.is_narrow(node) else node.meta["dtype"]

    def step(function: Any, *args: Any, shape: Any = ...) -> fx.Node:
        return typed(insert(node, function, *args, shape=shape), dtype)

    for w, s in edits.either_order(*product.args):
        if len(dims(w)) != len(dims(s)) or dims(w)[:1] != (1,) or dims(s)[:1] != (None,):
            continue
        early = [axis for axis in axes if dims(s)[axis] == 1]
        if early and dims(w)[1:] == dims(product)[1:]:
            kept = [1 if axis in early else size for axis, size in enumerate(dims(w))]
            wide = (insert_cast(node, before_rounding(each), dtype) for each in (w, s))
            w, s = (step(torch.square, each, shape=dims(each)) for each in wide)
            energy = step(torch.sum, w, early, True, shape=kept)
            terms = step(torch.mul, energy, s, shape=(None, *kept[1:]))
            return insert_cast(node, step(torch.sum, terms, axes, keepdims), node.meta["dtype"])
    return None
