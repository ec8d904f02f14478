"""Convolution whose derivatives, of any order, are convolutions of the usual three kinds.

torch's own second derivative convolves with kernels as large as the image, one group at a time.
"""

import itertools
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchtfutil.base.torch_internals import is_batched
from torchtfutil.compat.kernels import shape_kernels, window_kernels
from torchtfutil.compat.kernels.tuned import banded_convolution, bands, winograd
from torchtfutil.compat.kernels.tuned.filters import Filter, channels_last
from torchtfutil.compat.kernels.tuned.magnitudes import is_moderate
from torchtfutil.compat.kernels.window_kernels import Geometry

# The sum of `y * convolve(x, w)` is linear in each of x, w and y. Its derivative by one of them is
# a function of the other two, and the derivatives of these three functions are each other.
_X, _W, _Y = range(3)
_MIN_PHASE_CHANNELS = 128


class _Direct(Geometry):
    """Rules out Winograd's method, for the derivatives too."""


def convolve(x: Tensor, w: Tensor, geometry: Geometry) -> Tensor:
    if w.is_cpu and not geometry.transposed and any(geometry.padding) and not is_moderate(w):
        # torch skips the padding. TensorFlow multiplies it, and 0 times an infinity is NaN.
        x = shape_kernels.pad(x, [(each, each) for each in geometry.padding], 0)
        geometry = replace(geometry, padding=[0] * len(geometry.padding))
    if torch.is_autocast_enabled(device := x.device.type) and x.dtype != torch.float64:
        x, w = (each.to(torch.get_autocast_dtype(device)) for each in (x, w))
    return _derivative(_Y, {_X: _laid_out(x), _W: w}, geometry, (x.shape, w.shape))


def convolve_directly(x: Tensor, w: Tensor, geometry: Geometry) -> Tensor:
    return convolve(x, w, _Direct(**vars(geometry)))


def _laid_out(x: Tensor) -> Tensor:
    """oneDNN and tensor cores compute channels-last, and would convert at every layer.

    A gradient under vmap, as in a vectorised Jacobian, has no layout.
    """
    if x.ndim == 4 and (x.is_cpu or x.element_size() == 2) and not is_batched(x):
        return channels_last(x)
    return x


def _derivative(wanted: int, given: dict[int, Tensor], geometry: Geometry, shapes: Any) -> Tensor:
    with torch.no_grad(), torch.autocast(next(iter(given.values())).device.type, enabled=False):
        value = _compute(wanted, given, geometry, shapes)
    if not torch.is_grad_enabled():
        return value
    # One node for each operand, so that autograd skips a gradient that nobody asked for.
    routes = []
    for (role, operand), other in zip(given.items(), reversed(given.items()), strict=True):
        if operand.requires_grad:
            plan = role, wanted, geometry, shapes
            routes.append(_Route.apply(operand, value.shape, plan, other))
    return _Junction.apply((value,), *routes) if routes else value


def _compute(wanted: int, given: dict[int, Tensor], geometry: Geometry, shapes: Any) -> Tensor:
    if wanted == _Y:
        return _forwards(given[_X], given[_W], geometry)
    y = given[_Y]
    if wanted == _X:
        return _adjoint(y, given[_W], geometry, shapes[_X])
    x, like_w = given[_X], y.new_empty(()).expand(shapes[_W])
    fits_tiles = (
        _suits_winograd(x, like_w, geometry) and y.shape[2] % winograd.rows_per_tile(3) == 0
    )
    if fits_tiles and not is_batched(y) and winograd.suits_image(x) and winograd.suits_image(y):
        return _by_filter_in_rows(x, y, like_w, geometry)
    if _suits_phases(x, y, like_w, geometry):
        return _by_filter_in_phases(*((y, x) if geometry.transposed else (x, y)), like_w, geometry)
    return _by_filter(x, y, like_w, geometry)


def _by_filter(x: Tensor, y: Tensor, like_w: Tensor, g: Geometry) -> Tensor:
    options = (g.strides, g.padding, g.dilations, g.transposed, g.spare, g.groups)
    only_w = (False, True, False)
    return torch.ops.aten.convolution_backward(y, x, like_w, None, *options, only_w)[1]


def _by_filter_in_rows(x: Tensor, y: Tensor, like_w: Tensor, g: Geometry) -> Tensor:
    """Winograd's method is linear in the filter too, so this is its three steps backwards."""
    (down, across), row = g.padding, like_w[:, :, :1]
    images = winograd.transform_rows(F.pad(x, (0, 0, down, down)), 3)
    pairs = zip(images, winograd.spread_rows(y, 3), strict=True)
    parts = [_by_filter(*pair, row, replace(g, padding=[0, across])) for pair in pairs]
    mixed = torch.stack([each[:, :, 0].transpose(1, 2) for each in parts])
    return torch.tensordot(winograd.matrices(3).taps, mixed, ([0], [0])).permute(1, 3, 0, 2)


def _suits_phases(x: Tensor, y: Tensor, w: Tensor, g: Geometry) -> bool:
    is_plain = (*g.strides, *g.dilations, g.groups) == (2, 2, 1, 1, 1) and min(w.shape[2:]) > 1
    is_large = min(w.shape[:2]) >= _MIN_PHASE_CHANNELS and x.numel() > 0
    return is_plain and is_large and x.is_cpu and not (is_batched(x) or is_batched(y))


def _by_filter_in_phases(fine: Tensor, coarse: Tensor, like_w: Tensor, g: Geometry) -> Tensor:
    """Every second tap meets every second pixel. With a stride, oneDNN can take twice as long."""
    down, across = g.padding
    fine = F.pad(fine, (across, across, down, down)) if down or across else fine
    result = torch.empty(like_w.shape, dtype=like_w.dtype, device=like_w.device)
    plain = Geometry(False, (1, 1), (0, 0), (1, 1), (0, 0), 1)
    for row, column in itertools.product(range(2), repeat=2):
        taps = result[:, :, row::2, column::2]
        height, width = (coarse.shape[axis] + taps.shape[axis] - 1 for axis in (2, 3))
        seen = fine[:, :, row::2, column::2][:, :, :height, :width]
        taps.copy_(_by_filter(channels_last(seen), coarse, taps, plain))
    return result


def _suits_winograd(x: Tensor, w: Tensor, g: Geometry) -> bool:
    if isinstance(g, _Direct) or is_batched(x) or is_batched(w):
        return False
    is_plain = {*g.strides, *g.dilations, g.groups} == {1} and not g.transposed
    if not (is_plain and x.is_cpu and x.dtype == w.dtype == torch.float32 and x.numel()):
        return False
    return w.shape[2:] == (3, 3) and max(g.padding) < 3 and winograd.pays(x.shape[2:], *w.shape[:2])


def _forwards(x: Tensor, w: Tensor, g: Geometry) -> Tensor:
    if not _suits_winograd(x, w, g):
        return window_kernels.torch_convolution(x, w, g)
    prepared, padding = Filter(w, g.strides, g.dilations, 1, True), [(n, n) for n in g.padding]
    y = bands.whole(banded_convolution.convolve(x, prepared, padding))
    return y.detach()  # so that autograd does not take the result for a view


def _adjoint(y: Tensor, w: Tensor, g: Geometry, shape: torch.Size) -> Tensor:
    if _suits_winograd(y, w, g):
        full = replace(g, padding=[2 - each for each in g.padding])
        return _forwards(y, w.flip(2, 3).transpose(0, 1), full)
    if g.transposed:
        return window_kernels.torch_convolution(y, w, replace(g, transposed=False))
    spans = window_kernels.filter_spans(w, g.dilations)
    axes = zip(shape[2:], g.padding, spans, g.strides, strict=True)
    spare = [(size + 2 * padding - span) % stride for size, padding, span, stride in axes]
    return window_kernels.torch_convolution(y, w, replace(g, transposed=True, spare=spare))


class _Route(torch.autograd.Function):
    """Stands for the result as a function of one operand. Its value means nothing."""

    @staticmethod
    def forward(ctx: Any, operand: Tensor, shape: torch.Size, plan: Any, other: Any) -> Tensor:
        ctx.plan, (ctx.other_role, tensor) = plan, other
        ctx.save_for_backward(tensor)
        return operand.new_zeros(()).expand(shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        role, result_role, geometry, shapes = ctx.plan
        given = {result_role: gradient, ctx.other_role: ctx.saved_tensors[0]}
        return _derivative(role, given, geometry, shapes), None, None, None


class _Junction(torch.autograd.Function):
    """Gives the result its value, and its gradient to each route."""

    @staticmethod
    def forward(ctx: Any, held: tuple[Tensor], *routes: Tensor) -> Tensor:
        ctx.count = len(routes)
        return held[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return None, *[_laid_out(gradient)] * ctx.count
