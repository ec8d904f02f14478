"""dnnlib's `upfirdn_2d` module, and `upfirdn_3d` from the fork that took StyleGAN2 to volumes.

The 3D module is not the 2D one with one more axis, and networks were trained on the differences:
its upsampling repeats samples instead of inserting zeros, its gain stays `factor ** 2`, and its
transposed convolution mirrors only two axes of the filter.
"""

from functools import partial, reduce
from typing import Any, Literal

import numpy as np

from torchtfutil.compat.ir import supervisor
from torchtfutil.compat.kernels import shape_kernels, window_kernels
from torchtfutil.compat.ops import arrangement, convolution
from torchtfutil.compat.ops.convolution import IMAGES, Layout
from torchtfutil.compat.ops.registry import ending_in, provide
from torchtfutil.compat.trace import Tensor, convert, convert_alike, emit_like, tracer
from torchtfutil.compat.trace.conversion import as_ints

_in_2d, _in_3d = provide("dnnlib.tflib.ops.upfirdn_2d"), provide("dnnlib.tflib.ops.upfirdn_3d")


def _taps(rank: int, k: Any, default_size: int, gain: Any) -> np.ndarray:
    """A filter whose taps add up to `gain`. A vector is applied along each axis."""
    taps = np.broadcast_to(1.0, default_size) if k is None else np.asarray(k, np.float64)
    supervisor.spend(supervisor.ARRAY_BYTES, 8 * len(taps) ** rank)
    taps = reduce(np.multiply.outer, [taps] * rank) if taps.ndim == 1 else taps
    if taps.shape != (len(taps),) * rank:
        form = "square" if rank == 2 else "a cube"
        raise ValueError(f"a resampling filter must be {form}, got shape {taps.shape}")
    return taps * (gain / taps.sum())


def _window_size(rank: int, w: Tensor) -> int:
    if w.rank != rank + 2 or w.dims[0] is None or len(set(w.dims[:rank])) != 1:
        form = "square" if rank == 2 else "cubic"
        raise ValueError(f"a resampling convolution needs a {form} filter, got {w.shape}")
    return w.dims[0]


def _convolve_upwards(layout: Layout, x: Tensor, w: Tensor, factor: int) -> Tensor:
    """The transposed convolution that stands for inserting zeros and then convolving with `w`."""
    rank, x = layout.spatial_rank, layout.enter(x)
    size = _window_size(rank, w)
    (batch, channels, *area), (*_, depth, units) = map(arrangement.shape_of, (x, w))
    # A transposed convolution takes [*window, outputs of a group, inputs], mirrored.
    by_group = arrangement.reshape(w[::-1, ::-1], [*[size] * rank, depth, channels // depth, -1])
    swapped = arrangement.transpose(by_group, [*range(rank), -1, -2, -3])
    adjoint = arrangement.reshape(swapped, [*[size] * rank, -1, channels])
    shape = [batch, units, *((side - 1) * factor + size for side in area)]
    inner = Layout.of(rank, channels_first=True)
    y = convolution.convolve_transposed(inner, x, adjoint, shape, factor, "VALID", 1, None)
    return layout.leave(y)


# Images


@_in_2d
def upfirdn_2d(
    x: Any,
    k: Any,
    upx: int = 1,
    upy: int = 1,
    downx: int = 1,
    downy: int = 1,
    padx0: int = 0,
    padx1: int = 0,
    pady0: int = 0,
    pady1: int = 0,
    impl: str = "cuda",
) -> Tensor:
    widths = [as_ints([pady0, pady1]), as_ints([padx0, padx1])]
    up, down = as_ints([upy, upx]), as_ints([downy, downx])
    return resample_2d(IMAGES, x, np.asarray(k, np.float32), up, down, widths)


@_in_2d
def _simple_upfirdn_2d(
    x: Any,
    k: Any,
    up: int = 1,
    down: int = 1,
    pad0: int = 0,
    pad1: int = 0,
    data_format: str = "NCHW",
    impl: str = "cuda",
) -> Tensor:
    factors, widths = (as_ints([up, up]), as_ints([down, down])), [as_ints([pad0, pad1])] * 2
    return resample_2d(Layout(data_format, 2), x, np.asarray(k, np.float32), *factors, widths)


@_in_2d
def _setup_kernel(k: Any) -> np.ndarray:
    return _taps(2, k, 1, 1).astype(np.float32)


def resample_2d(
    layout: Layout, x: Any, k: Any, up: list[int], down: list[int], widths: list[list[int]]
) -> Tensor:
    x, k = convert_alike(convert(x), k)
    x, window = layout.enter(x), [size for size in k.dims if size]
    if min(*up, *down) < 1 or len(window) != 2 or k.rank != 2:
        raise ValueError(f"cannot resample by {up} and {down} with a filter of shape {k.shape}")
    axes = zip(x.dims[2:], window, up, down, widths, strict=True)
    sizes = [n and (n * u + sum(pair) - taps) // d + 1 for n, taps, u, d, pair in axes]
    if any(size is not None and size < 1 for size in sizes):
        raise ValueError(f"a filter of {window} does not fit an image of {list(x.dims[2:])}")
    shape = (*x.dims[:2], *sizes)
    return layout.emit("UpFirDn2D", window_kernels.upfirdn, x, k, up, down, widths, shape=shape)


class _Resampling:
    """A change of scale, with a low-pass filter that keeps the picture centred.

    After `direction` come the parameters that the 2D functions take after their tensors.
    """

    def __init__(
        self,
        direction: Literal["up", "down"],
        k: Any = None,
        factor: int = 2,
        gain: Any = 1,
        padding: Any = None,
        data_format: str = "NCHW",
        impl: str = "cuda",
    ) -> None:
        if isinstance(padding, str):  # StyleGAN2's versions take data_format in padding's place
            padding, data_format = None, padding
        self.has_padding, self.layout = padding is not None, Layout(data_format, 2)
        factor, self.padding = as_ints([factor, padding or 0])
        self.up, self.down = (factor, 1) if direction == "up" else (1, factor)
        self.taps = _taps(2, k, factor, gain * self.up**2)

    def filter(
        self, x: Any, up: int, down: int, growth: int = 0, spread: int = 0, extra: int = 0
    ) -> Tensor:
        """The padding gains `growth` samples, for a convolution that follows, and `extra` more at
        its end. Each end loses the `spread` samples that a transposed convolution has added.
        """
        margin = len(self.taps) - self.down + growth + 2 * self.padding * self.down
        before = (margin + self.up) // 2
        widths = [before - spread, margin - before - spread + extra]
        return resample_2d(self.layout, x, self.taps, [up] * 2, [down] * 2, [widths] * 2)


@_in_2d
def filter_2d(
    x: Any, k: Any, gain: Any = 1, padding: Any = 0, data_format: str = "NCHW", impl: str = "cuda"
) -> Tensor:
    return upsample_2d(x, k, 1, gain, padding, data_format)


@_in_2d
@ending_in(partial(_Resampling, "up"))
def upsample_2d(x: Any, plan: _Resampling) -> Tensor:
    return plan.filter(x, plan.up, 1)


@_in_2d
@ending_in(partial(_Resampling, "down"))
def downsample_2d(x: Any, plan: _Resampling) -> Tensor:
    return plan.filter(x, 1, plan.down)


@_in_2d
@ending_in(partial(_Resampling, "up"))
def upsample_conv_2d(x: Any, w: Any, plan: _Resampling) -> Tensor:
    """Convolves first, at the low resolution, and filters after: the two commute."""
    x, w = convert_alike(x, w)
    size, y = _window_size(2, w), _convolve_upwards(plan.layout, x, w, plan.up)
    # NVIDIA's result has (side - 1) * factor + 2 samples, which is side * factor only for a factor
    # of 2. StyleGAN2-ADA's version gives all of them for a 1x1 filter.
    extra = plan.up - 1 if size == 1 and _is_ada(plan) else 1
    return plan.filter(y, 1, 1, growth=size - 1, spread=size - 1, extra=extra)


def _is_ada(plan: _Resampling) -> bool:
    """Only StyleGAN2-ADA's functions take a padding, and only it writes pickles of version 5."""
    function = getattr(tracer.current().store, "function", None)
    return plan.has_padding or getattr(function, "version", None) == 5


@_in_2d
@ending_in(partial(_Resampling, "down"))
def conv_downsample_2d(x: Any, w: Any, plan: _Resampling) -> Tensor:
    x, w = convert_alike(x, w)
    smooth = plan.filter(x, 1, 1, growth=_window_size(2, w) - 1)
    return convolution.convolve(plan.layout, smooth, w, plan.down, "VALID")


# Volumes


@_in_3d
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
    return _resample_3d(Layout("NDHWC", 3), x, np.asarray(k, np.float32), up, down, widths)


def _resample_3d(
    layout: Layout, x: Any, taps: np.ndarray, up: Any, down: Any, widths: list[list[int]]
) -> Tensor:
    x = arrangement.repeat_samples(layout.enter(convert(x)), (2, 3, 4), up)
    sizes = (n and n + sum(pair) for n, pair in zip(x.dims[2:], widths, strict=True))
    x = emit_like("Pad", shape_kernels.pad, x, widths, 0, shape=(*x.dims[:2], *sizes))
    w = convert(taps[::-1, ::-1, ::-1, None, None], x.dtype)
    w = arrangement.tile(w, [1, 1, 1, 1, arrangement.shape_of(x)[1]])
    return layout.leave(convolution.convolve(Layout("NCDHW", 3), x, w, down, "VALID"))


def _smooth(
    layout: Layout, x: Any, taps: np.ndarray, margins: Any, up: int = 1, down: int = 1
) -> Tensor:
    """Each end is padded by half of its margin plus half of the filter's length."""
    widths = [(len(taps) + margin) // 2 for margin in as_ints(margins)]
    return _resample_3d(layout, x, taps, [up] * 3, down, [widths] * 3)


def _options_3d(
    k: Any = None, factor: int = 2, gain: Any = 1, data_format: str = "NCDHW", impl: str = "ref"
) -> tuple[Any, int, Any, Layout]:
    """The parameters that the 3D functions take after their tensors."""
    return k, factor, gain, Layout(data_format, 3)


@_in_3d
def filter_3d(
    x: Any, k: Any, gain: Any = 1, data_format: str = "NCDHW", impl: str = "ref"
) -> Tensor:
    return upsample_3d(x, k, 1, gain, data_format)


@_in_3d
@ending_in(_options_3d)
def upsample_3d(x: Any, options: Any) -> Tensor:
    k, factor, gain, layout = options
    taps = _taps(3, k, factor, gain * factor**2)
    return _smooth(layout, x, taps, (factor - 1, -factor), up=factor)


@_in_3d
@ending_in(_options_3d)
def downsample_3d(x: Any, options: Any) -> Tensor:
    k, factor, gain, layout = options
    return _smooth(layout, x, _taps(3, k, factor, gain), (factor - 1, -factor), down=factor)


@_in_3d
@ending_in(_options_3d)
def upsample_conv_3d(x: Any, w: Any, options: Any) -> Tensor:
    k, factor, gain, layout = options
    x, w = convert_alike(x, w)
    size, y = _window_size(3, w), _convolve_upwards(layout, x, w, factor)
    taps = _taps(3, k, factor, gain * factor**2)
    return _smooth(layout, y, taps, (factor - size, 3 - factor - size))


@_in_3d
@ending_in(_options_3d)
def conv_downsample_3d(x: Any, w: Any, options: Any) -> Tensor:
    k, factor, gain, layout = options
    x, w = convert_alike(x, w)
    margin = _window_size(3, w) - factor
    smooth = _smooth(layout, x, _taps(3, k, 3 * factor, gain), (margin, margin - 1))
    return convolution.convolve(layout, smooth, w, factor, "VALID")
