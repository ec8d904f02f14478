"""Fewer trips through a large image, on a CPU and without autograd."""

import itertools
import math
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from torchtfutil.compat.ir.fx_nodes import arguments, calls, dims, is_float
from torchtfutil.compat.kernels import math_kernels, resize_kernels, shape_kernels, window_kernels
from torchtfutil.compat.kernels.tuned import bands, enlargement
from torchtfutil.compat.kernels.tuned.magnitudes import is_moderate
from torchtfutil.compat.passes import edits
from torchtfutil.compat.passes.edits import Need, Rules, insert, need_of

rules = Rules()

_SAMPLE = (1, 2, 3)


@rules.on(math_kernels.mean, torch.sub)
def reuse_twin(node: fx.Node, x: Any, *args: Any) -> fx.Node | None:
    """`tf.math.reduce_std` takes the mean again, and subtracts it again."""
    users = itertools.islice(x.users, edits.REACH) if isinstance(x, fx.Node) else ()
    twins = (each for each in users if calls(each, node.target) and each.args == node.args)
    return next((each for each in twins if each < node), None)


@rules.on(math_kernels.mean, meets=Need.INFINITIES)
def moments_of_samples(node: fx.Node, squares: Any, axes: Any, keepdims: bool) -> fx.Node | None:
    """A layer norm's mean and variance, from those of the planes."""
    if (axes, keepdims, len(dims(node))) != (_SAMPLE, True, 4) or not edits.is_single(node):
        return None
    if not (calls(squares, torch.square) and calls(centred := squares.args[0], torch.sub)):
        return None
    x, mean = arguments(centred)
    if not (calls(mean, math_kernels.mean) and mean.args == (x, _SAMPLE, True)):
        return None
    twins = [each for each in x.users if calls(each, math_kernels.mean) and each.args == mean.args]
    if max(map(need_of, twins)) >= Need.EXACT:
        return None
    first = min(twins)
    planes = insert(first, bands.moments_of_planes, x, shape=None)
    moments = insert(first, _pooled, planes, shape=None)
    shared = insert(first, operator.getitem, moments, 0)
    for each in twins:
        each.replace_all_uses_with(shared)
    edits.erase_unused(twins)
    return insert(node, operator.getitem, moments, 1)


def _pooled(planes: tuple[torch.Tensor, torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    means, variances = planes
    mean = means.mean(1, keepdim=True)
    return mean, (variances + (means - mean).square()).mean(1, keepdim=True)


@rules.on(window_kernels.convolve)
def pad_while_convolving(
    node: fx.Node, x: fx.Node, w: fx.Node, strides: Any, padding: Any, dilations: Any
) -> fx.Node | None:
    is_moved = calls(x, torch.permute)
    padded, axes = arguments(x) if is_moved else (x, range(len(dims(x))))
    if isinstance(padding, str) or any(map(any, padding)) or not calls(padded, shape_kernels.pad):
        return None
    source, widths, value = arguments(padded)
    is_fixed = all(isinstance(size, int) and size >= 0 for pair in widths for size in pair)
    if value != 0 or not is_fixed or not 2 < len(widths) == len(axes) == len(dims(source)):
        return None
    batch, channels, *area = (widths[axis] for axis in axes)
    if any((*batch, *channels)):
        return None
    source = edits.insert_permute(node, source, axes)
    return insert(node, window_kernels.convolve, source, w, strides, area, dilations)


@rules.on(shape_kernels.reshape)
def shuffle_channels(node: fx.Node, x: fx.Node, sizes: Any) -> fx.Node | None:
    """torch copies along the last axis, which is slow where that is a handful of groups."""
    if not (calls(x, torch.permute) and len(dims(x)) == 5 and dims(x)[4] in (2, 3, 4)):
        return None
    if arguments(x)[1] != (0, 1, 2, 4, 3):
        return None
    return insert(node, shape_kernels.reshape, insert(node, _by_groups, x, shape=dims(x)), sizes)


def _by_groups(x: torch.Tensor) -> torch.Tensor:
    y = x.new_empty(x.shape)
    for group in range(x.shape[-1]):
        y[..., group] = x[..., group]
    return y


@rules.on(resize_kernels.resize, meets=Need.INFINITIES)
def interpolate(
    node: fx.Node, x: fx.Node, sizes: Any, method: str, *options: bool
) -> fx.Node | None:
    return insert(node, _bilinear, x, sizes, *options) if method == "bilinear" else None


def _bilinear(x: torch.Tensor, sizes: Any, corners: bool, half_pixel: bool) -> torch.Tensor:
    if corners or half_pixel:
        if is_moderate(x):  # torch's kernel spreads an infinity in another way
            return F.interpolate(x, tuple(sizes), mode="bilinear", align_corners=corners)
    elif x.numel() and tuple(sizes) == (2 * x.shape[2], 2 * x.shape[3]):
        return enlargement.with_midpoints(x)
    return resize_kernels.resize(x, sizes, "bilinear", corners, half_pixel)


@rules.on(window_kernels.pool)
def pool_before_looking(
    node: fx.Node, x: fx.Node, kind: str, window: Any, *options: Any
) -> fx.Node | None:
    """Pools first, and takes NaNs out of the large input only if the small result has one."""
    is_usual = kind == "max" and len(window) == 2 and is_float(node)
    return insert(node, _max_pool, x, window, *options) if is_usual else None


def _max_pool(x: torch.Tensor, window: Any, strides: Any, padding: Any) -> torch.Tensor:
    widths = window_kernels.padding_widths(padding, x.shape[2:], window, strides)
    padded = shape_kernels.pad(x, widths, -math.inf) if any(map(any, widths)) else x
    y = F.max_pool2d(padded, window, strides)
    return y if is_moderate(y) else window_kernels.pool(x, "max", window, strides, padding)
