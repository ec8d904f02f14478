"""dnnlib's and tfutil's helpers and CUDA operations, which pickles import but do not hold."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from torchtfutil.base.easydict import EasyDict
from torchtfutil.compat.ir import shapes, supervisor
from torchtfutil.compat.kernels import window_kernels
from torchtfutil.compat.ops import activations, arithmetic, arrangement, convolution, tf_scopes
from torchtfutil.compat.ops.convolution import Layout
from torchtfutil.compat.ops.registry import MEMBERS, Member, provide
from torchtfutil.compat.trace import tracer
from torchtfutil.compat.trace.conversion import as_ints, convert, convert_alike
from torchtfutil.compat.trace.tensor import Tensor

provide("dnnlib", "EasyDict", "util.EasyDict")(EasyDict)


def tflib_name(*names: str) -> Callable[[Member], Member]:
    def register(member: Member) -> Member:
        for home in ("dnnlib.tflib", "dnnlib.tflib.tfutil", "tfutil"):
            provide(home, *names)(member)
        return member

    return register


def helper(function: Member) -> Member:
    return tflib_name(function.__name__)(function)  # type: ignore[attr-defined]


def resampler(function: Member) -> Member:
    return provide("dnnlib.tflib.ops.upfirdn_2d", function.__name__)(function)  # type: ignore[attr-defined]


@helper
def is_tf_expression(x: Any) -> bool:
    return isinstance(x, Tensor)


@helper
def shape_to_list(shape: Any) -> list[int | None]:
    return shapes.TensorShape(shape).as_list()


@helper
def flatten(x: Any) -> Tensor:
    return arrangement.reshape(x, [-1])


@helper
def log2(x: Any) -> Tensor:
    return MEMBERS["tensorflow.log"](x) / math.log(2)


@helper
def exp2(x: Any) -> Tensor:
    return MEMBERS["tensorflow.exp"](convert(x) * math.log(2))


@helper
def lerp(a: Any, b: Any, t: Any) -> Any:
    with tf_scopes.name_scope("Lerp"):
        return (b - a) * t + a


@helper
def lerp_clip(a: Any, b: Any, t: Any) -> Any:
    with tf_scopes.name_scope("LerpClip"):
        return (b - a) * arithmetic.clip_by_value(t, 0.0, 1.0) + a


_ROOT_2 = math.sqrt(2)
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor] | None, float]] = {  # function, default gain
    "linear": (None, 1),
    "relu": (activations.relu, _ROOT_2),
    "lrelu": (activations.leaky_relu, _ROOT_2),
    "tanh": (activations.tanh, 1),
    "sigmoid": (activations.sigmoid, 1),
    "elu": (activations.elu, 1),
    "selu": (activations.selu, 1),
    "softplus": (activations.softplus, 1),
    "swish": (activations.swish, _ROOT_2),
}


@provide("dnnlib.tflib.ops.fused_bias_act", "fused_bias_act")
def fused_bias_act(
    x: Any,
    b: Any = None,
    axis: int = 1,
    act: str = "linear",
    alpha: Any = None,
    gain: Any = None,
    clamp: Any = None,
    impl: str = "cuda",
) -> Tensor:
    if isinstance(clamp, str):  # StyleGAN2's version has no clamp, and takes impl in its place
        clamp = None
    if act not in _ACTIVATIONS:
        raise ValueError(f"fused_bias_act has no activation {act!r}")
    (function, default_gain), y = _ACTIVATIONS[act], convert(x)
    if b is not None and (bias := convert(b, y.dtype)).dims != (0,):
        y = activations.add_along(y, bias, shapes.positive_axis(axis, y.rank))
    if function is not None:
        y = function(y, alpha) if act == "lrelu" and alpha is not None else function(y)
    gain = default_gain if gain is None else gain
    y = y * gain if isinstance(gain, Tensor) or gain != 1 else y
    return y if clamp is None else arithmetic.clip_by_value(y, -clamp, clamp)


@resampler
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
    return _upfirdn(Layout("NHWC", 2), x, np.asarray(k, np.float32), up, down, widths)


def _upfirdn(
    layout: Layout, x: Any, k: np.ndarray, up: list[int], down: list[int], widths: list[list[int]]
) -> Tensor:
    x = layout.enter(convert(x))
    axes = zip(x.dims[2:], k.shape, up, down, widths, strict=True)
    sizes = [n and (n * u + sum(pair) - taps) // d + 1 for n, taps, u, d, pair in axes]
    args, shape = (convert(k, x.dtype), up, down, widths), (*x.dims[:2], *sizes)
    return layout.emit("UpFirDn2D", window_kernels.upfirdn, x, *args, shape=shape, name=None)


class _Resampling:
    """A change of scale by `up / down`, with a low-pass filter that keeps the picture centred."""

    def __init__(self, k: Any, up: int, down: int, gain: Any, padding: Any, layout: Any) -> None:
        if isinstance(padding, str):  # StyleGAN2's versions take data_format in padding's place
            padding, layout = 0, padding
        self.up, self.down, self.padding = as_ints([up, down, padding or 0])
        self.layout = Layout(layout, 2)
        taps = np.broadcast_to(1.0, self.up * self.down) if k is None else np.asarray(k, np.float64)
        supervisor.spend(supervisor.ARRAY_BYTES, 8 * len(taps) ** 2)
        taps = np.outer(taps, taps) if taps.ndim == 1 else taps
        if taps.ndim != 2 or taps.shape[0] != taps.shape[1]:
            raise ValueError(f"a resampling filter must be square, got shape {taps.shape}")
        self.taps = taps * (gain * self.up**2 / taps.sum())

    def filter(
        self, x: Any, up: int, down: int, growth: int = 0, spread: int = 0, extra: int = 0
    ) -> Tensor:
        """`growth` leaves room for a convolution after; `spread` is what one before has added.

        `extra` samples are added at the end.
        """
        margin = len(self.taps) - self.down + growth + 2 * self.padding * self.down
        before = (margin + self.up) // 2
        widths = [before - spread, margin - before - spread + extra]
        return _upfirdn(self.layout, x, self.taps, [up] * 2, [down] * 2, [widths] * 2)


@resampler
def filter_2d(
    x: Any, k: Any, gain: Any = 1, padding: Any = 0, data_format: str = "NCHW", impl: str = "cuda"
) -> Tensor:
    return _Resampling(k, 1, 1, gain, padding, data_format).filter(x, 1, 1)


@resampler
def upsample_2d(
    x: Any,
    k: Any = None,
    factor: int = 2,
    gain: Any = 1,
    padding: Any = 0,
    data_format: str = "NCHW",
    impl: str = "cuda",
) -> Tensor:
    plan = _Resampling(k, factor, 1, gain, padding, data_format)
    return plan.filter(x, plan.up, 1)


@resampler
def downsample_2d(
    x: Any,
    k: Any = None,
    factor: int = 2,
    gain: Any = 1,
    padding: Any = 0,
    data_format: str = "NCHW",
    impl: str = "cuda",
) -> Tensor:
    plan = _Resampling(k, 1, factor, gain, padding, data_format)
    return plan.filter(x, 1, plan.down)


@resampler
def upsample_conv_2d(
    x: Any,
    w: Any,
    k: Any = None,
    factor: int = 2,
    gain: Any = 1,
    padding: Any = None,
    data_format: str = "NCHW",
    impl: str = "cuda",
) -> Tensor:
    """Convolves first, at the low resolution, and filters after: the two commute."""
    plan, (x, w) = _Resampling(k, factor, 1, gain, padding, data_format), convert_alike(x, w)
    size, layout = _square_size(w), plan.layout
    x = layout.enter(x)
    (batch, channels, *area), (*_, depth, units) = map(arrangement.shape_of, (x, w))
    # A transposed convolution takes [height, width, outputs of a group, inputs], mirrored.
    by_group = arrangement.reshape(w[::-1, ::-1], [size, size, depth, channels // depth, -1])
    swapped = arrangement.transpose(by_group, [0, 1, 4, 3, 2])
    adjoint = arrangement.reshape(swapped, [size, size, -1, channels])
    shape = [batch, units, *((side - 1) * plan.up + size for side in area)]
    y = convolution.conv2d_transpose(x, adjoint, shape, plan.up, "VALID", "NCHW")
    y = arrangement.transpose(y, [0, 2, 3, 1]) if layout.channels_last else y
    # NVIDIA's result has (side - 1) * factor + 2 samples, which is side * factor only for a factor
    # of 2. StyleGAN2-ADA's version gives all of them for a 1x1 filter.
    extra = plan.up - 1 if size == 1 and _is_ada(padding) else 1
    return plan.filter(y, 1, 1, growth=size - 1, spread=size - 1, extra=extra)


def _is_ada(padding: Any) -> bool:
    """Only StyleGAN2-ADA takes a padding, and only it writes pickles of version 5."""
    function = getattr(tracer.current().store, "function", None)
    return not isinstance(padding, str | None) or getattr(function, "version", None) == 5


@resampler
def conv_downsample_2d(
    x: Any,
    w: Any,
    k: Any = None,
    factor: int = 2,
    gain: Any = 1,
    padding: Any = 0,
    data_format: str = "NCHW",
    impl: str = "cuda",
) -> Tensor:
    plan, (x, w) = _Resampling(k, 1, factor, gain, padding, data_format), convert_alike(x, w)
    smooth = plan.filter(x, 1, 1, growth=_square_size(w) - 1)
    return convolution.convolve(plan.layout, smooth, w, plan.down, "VALID", 1, None)


def _square_size(w: Tensor) -> int:
    if w.rank != 4 or w.dims[0] is None or w.dims[0] != w.dims[1]:
        raise ValueError(f"a resampling convolution needs a square filter, got {w.shape}")
    return w.dims[0]


@resampler
def _setup_kernel(k: Any) -> np.ndarray:
    return _Resampling(k, 1, 1, 1, 0, "NCHW").taps.astype(np.float32)


@resampler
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
    factors, widths = (as_ints([up, up]), as_ints([down, down])), as_ints([pad0, pad1])
    return _upfirdn(Layout(data_format, 2), x, np.asarray(k, np.float32), *factors, [widths] * 2)
