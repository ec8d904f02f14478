"""dnnlib.tflib.ops.upfirdn_3d, from the fork that took StyleGAN2 to volumes.

It is not the 2D module with one more axis, and networks were trained on the differences:
upsampling repeats samples where that inserts zeros, the gain stays `factor ** 2`, and the
transposed convolution mirrors only two axes of its filter.
"""

from typing import Any

import numpy as np
import torch

from torchtfutil.compat.ir import supervisor
from torchtfutil.compat.kernels import shape_kernels
from torchtfutil.compat.ops import arrangement, convolution
from torchtfutil.compat.ops.convolution import Layout
from torchtfutil.compat.ops.registry import Member, provide
from torchtfutil.compat.trace.conversion import as_ints, convert, convert_alike
from torchtfutil.compat.trace.tensor import Tensor
from torchtfutil.compat.trace.tracer import emit

_CHANNELS_FIRST = Layout("NCDHW", 3)


def resampler(function: Member) -> Member:
    return provide("dnnlib.tflib.ops.upfirdn_3d", function.__name__)(function)  # type: ignore[attr-defined]


def repeated(x: Tensor, axes: Any, counts: Any) -> Tensor:
    """Each sample several times over."""
    for axis, count in zip(axes, as_ints(counts), strict=True):
        if count < 1:
            raise ValueError(f"upsampling factors must be positive, got {counts}")
        if count > 1:
            shape = tuple(n and n * count if i == axis else n for i, n in enumerate(x.dims))
            x = emit("repeat", torch.repeat_interleave, x, count, axis, shape=shape, dtype=x.dtype)
    return x


def _resample(
    layout: Layout, x: Any, taps: np.ndarray, up: Any, down: Any, widths: list[list[int]]
) -> Tensor:
    x = repeated(layout.enter(convert(x)), (2, 3, 4), up)
    sizes = (n and n + sum(pair) for n, pair in zip(x.dims[2:], widths, strict=True))
    x = emit("Pad", shape_kernels.pad, x, widths, 0, shape=(*x.dims[:2], *sizes), dtype=x.dtype)
    w = convert(taps[::-1, ::-1, ::-1, None, None], x.dtype)
    w = arrangement.tile(w, [1, 1, 1, 1, arrangement.shape_of(x)[1]])
    y = convolution.convolve(_CHANNELS_FIRST, x, w, down, "VALID", 1, None)
    return arrangement.transpose(y, [0, 2, 3, 4, 1]) if layout.channels_last else y


def _smooth(
    x: Any, taps: np.ndarray, data_format: str, margins: Any, up: int = 1, down: int = 1
) -> Tensor:
    """`margins` are twice the padding before and after, less the number of taps."""
    widths = [(len(taps) + margin) // 2 for margin in as_ints(margins)]
    return _resample(Layout(data_format, 3), x, taps, [up] * 3, down, [widths] * 3)


def _taps(k: Any, default_size: int, gain: Any) -> np.ndarray:
    taps = np.broadcast_to(1.0, default_size) if k is None else np.asarray(k, np.float64)
    supervisor.spend(supervisor.ARRAY_BYTES, 8 * len(taps) ** 3)
    taps = np.einsum("i,j,k->ijk", taps, taps, taps) if taps.ndim == 1 else taps
    if taps.shape != (len(taps),) * 3:
        raise ValueError(f"a resampling filter must be a cube, got shape {taps.shape}")
    return taps * (gain / taps.sum())


def _cube_size(w: Tensor) -> int:
    if w.rank != 5 or w.dims[0] is None or len(set(w.dims[:3])) != 1:
        raise ValueError(f"a resampling convolution needs a cubic filter, got {w.shape}")
    return w.dims[0]


@resampler
def upfirdn_3d(
    x: Any,
    k: Any,
    upx: int = 1,
    upy: int = 1,
    upz: int = 1,
    downx: int = 1,
    downy: int = 1,
    downz: int = 1,
    padx0: int = 0,
    padx1: int = 0,
    pady0: int = 0,
    pady1: int = 0,
    padz0: int = 0,
    padz1: int = 0,
    impl: str = "ref",
) -> Tensor:
    """The axes are x, y, z for upsampling and padding, but z, y, x for downsampling."""
    widths = [as_ints(pair) for pair in ((padx0, padx1), (pady0, pady1), (padz0, padz1))]
    up, down = [upx, upy, upz], [downz, downy, downx]
    return _resample(Layout("NDHWC", 3), x, np.asarray(k, np.float32), up, down, widths)


@resampler
def filter_3d(
    x: Any, k: Any, gain: Any = 1, data_format: str = "NCDHW", impl: str = "ref"
) -> Tensor:
    return _smooth(x, _taps(k, 1, gain), data_format, (0, -1))


@resampler
def upsample_3d(
    x: Any,
    k: Any = None,
    factor: int = 2,
    gain: Any = 1,
    data_format: str = "NCDHW",
    impl: str = "ref",
) -> Tensor:
    taps = _taps(k, factor, gain * factor**2)
    return _smooth(x, taps, data_format, (factor - 1, -factor), up=factor)


@resampler
def downsample_3d(
    x: Any,
    k: Any = None,
    factor: int = 2,
    gain: Any = 1,
    data_format: str = "NCDHW",
    impl: str = "ref",
) -> Tensor:
    return _smooth(x, _taps(k, factor, gain), data_format, (factor - 1, -factor), down=factor)


@resampler
def upsample_conv_3d(
    x: Any,
    w: Any,
    k: Any = None,
    factor: int = 2,
    gain: Any = 1,
    data_format: str = "NCDHW",
    impl: str = "ref",
) -> Tensor:
    layout, (x, w) = Layout(data_format, 3), convert_alike(x, w)
    size, (*_, depth, units) = _cube_size(w), arrangement.shape_of(w)
    batch, channels, *volume = layout.reorder(list(arrangement.shape_of(x)))
    by_group = arrangement.reshape(w[::-1, ::-1], [size, size, size, depth, channels // depth, -1])
    swapped = arrangement.transpose(by_group, [0, 1, 2, 5, 4, 3])
    adjoint = arrangement.reshape(swapped, [size, size, size, -1, channels])
    shape = layout.arrange(batch, units, [(side - 1) * factor + size for side in volume])
    y = convolution.convolve_transposed(layout, x, adjoint, shape, factor, "VALID", 1, None)
    taps = _taps(k, factor, gain * factor**2)
    return _smooth(y, taps, data_format, (factor - size, 3 - factor - size))


@resampler
def conv_downsample_3d(
    x: Any,
    w: Any,
    k: Any = None,
    factor: int = 2,
    gain: Any = 1,
    data_format: str = "NCDHW",
    impl: str = "ref",
) -> Tensor:
    x, w = convert_alike(x, w)
    margin = _cube_size(w) - factor
    smooth = _smooth(x, _taps(k, 3 * factor, gain), data_format, (margin, margin - 1))
    return convolution.convolve(Layout(data_format, 3), smooth, w, factor, "VALID", 1, None)
