"""Moments, batch normalisation and local response normalisation."""

from typing import Any

from torchtfutil.compat.ir import dtypes, shapes
from torchtfutil.compat.kernels import neural_kernels
from torchtfutil.compat.ops import arithmetic, arrangement, creation, types
from torchtfutil.compat.ops.convolution import IMAGES, Layout
from torchtfutil.compat.ops.reductions import reduce_mean, reduce_sum
from torchtfutil.compat.ops.registry import either, ending_in, tf
from torchtfutil.compat.trace import Tensor, convert, convert_alike, emit
from torchtfutil.compat.trace.conversion import as_ints, as_number

_LEAST_FUSED_EPSILON = 1.001e-5  # TensorFlow raises a smaller one to this, for cuDNN's sake


def widened(x: Tensor) -> Tensor:
    """Statistics of float16 values are taken in float32."""
    return types.cast(x, dtypes.float32) if x.dtype is dtypes.float16 else x


def _as_reported(x: Tensor, axes: Any, keep: Any, *statistics: Tensor) -> tuple[Tensor, ...]:
    if not keep and (axes is None or as_ints(axes)):
        statistics = tuple(arrangement.squeeze(each, axes) for each in statistics)
    return tuple(types.cast(each, x.dtype) for each in statistics)


def _keeping(name: str | None = None, keep_dims: Any = None, keepdims: Any = None) -> Any:
    """The parameters that functions of statistics end with, and whether they keep the axes."""
    return either(keepdims, keep_dims)


@tf("nn.moments")
@ending_in(_keeping)
def moments(x: Any, axes: Any, shift: Any = None, *, keep: Any) -> tuple[Tensor, ...]:
    x = convert(x)
    wide = widened(x)
    mean = reduce_mean(wide, axes, True)
    squares = arithmetic.squared_difference(wide, types.stop_gradient(mean))
    return _as_reported(x, axes, keep, mean, reduce_mean(squares, axes, True))


@tf("nn.weighted_moments")
@ending_in(_keeping)
def weighted_moments(x: Any, axes: Any, frequency_weights: Any, keep: Any) -> tuple[Tensor, ...]:
    x = convert(x)
    wide = widened(x)
    weights = creation.zeros_like(wide) + types.cast(frequency_weights, wide.dtype)
    shares = weights / reduce_sum(weights, axes, True)
    mean = reduce_sum(shares * wide, axes, True)
    variance = reduce_sum(shares * arithmetic.squared_difference(wide, mean), axes, True)
    return _as_reported(x, axes, keep, mean, variance)


@tf("nn.sufficient_statistics")
@ending_in(_keeping)
def sufficient_statistics(
    x: Any, axes: Any, shift: Any = None, keep_dims: Any = None, *, keep: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    x, count = convert(x), convert(1)
    for axis in set(as_ints(axes)):
        count = count * arrangement.shape_of(x)[axis]
    shift = None if shift is None else convert(shift, x.dtype)
    x = x if shift is None else x - shift
    sums = reduce_sum(x, axes, keep), reduce_sum(x * x, axes, keep)
    return types.cast(count, x.dtype), *sums, shift


@tf("nn.normalize_moments")
def normalize_moments(
    counts: Any, mean_ss: Any, variance_ss: Any, shift: Any, name: str | None = None
) -> tuple[Tensor, Tensor]:
    sums, squares, counts = convert_alike(mean_ss, variance_ss, counts)
    mean = sums / counts
    return mean if shift is None else mean + shift, squares / counts - mean * mean


@tf("nn.batch_normalization")
def batch_normalization(
    x: Any,
    mean: Any,
    variance: Any,
    offset: Any,
    scale: Any,
    variance_epsilon: Any,
    name: str | None = None,
) -> Tensor:
    x = convert(x)
    gain = arithmetic.rsqrt(arithmetic.add(variance, variance_epsilon))
    gain = gain if scale is None else gain * scale
    shift = arithmetic.subtract(0.0 if offset is None else offset, gain * mean)
    return arithmetic.add(x * types.cast(gain, x.dtype), types.cast(shift, x.dtype), name)


@tf("nn.batch_norm_with_global_normalization")
def batch_norm_with_global_normalization(
    t: Any = None,
    m: Any = None,
    v: Any = None,
    beta: Any = None,
    gamma: Any = None,
    variance_epsilon: Any = None,
    scale_after_normalization: Any = None,
    name: str | None = None,
    input: Any = None,
    mean: Any = None,
    variance: Any = None,
) -> Tensor:
    given = either(input, t), either(mean, m), either(variance, v)
    scale = gamma if scale_after_normalization else None
    return batch_normalization(*given, beta, scale, variance_epsilon, name)


@tf("nn.fused_batch_norm")
def fused_batch_norm(
    x: Any,
    scale: Any,
    offset: Any,
    mean: Any = None,
    variance: Any = None,
    epsilon: Any = 0.001,
    data_format: str = "NHWC",
    is_training: bool = True,
    name: str | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    if [mean is None, variance is None] != [bool(is_training)] * 2:
        raise ValueError("give mean and variance if, and only if, is_training is false")
    x, epsilon = convert(x), max(as_number(epsilon), _LEAST_FUSED_EPSILON)
    layout = Layout(data_format, x.rank - 2)
    return fused(layout, x, (scale, offset), (mean, variance), epsilon, name)


def fused(
    layout: Layout, x: Tensor, affine: Any, statistics: Any, epsilon: float, name: Any = None
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, the mean and the variance. They are the batch's, if `statistics` holds None."""
    x, (scale, offset), (mean, variance) = layout.enter(x), convert_alike(*affine), statistics
    if mean is not None:
        mean, variance = convert_alike(mean, variance, dtype=scale.dtype)
    channels: shapes.Shape = x.dims[1:2]
    for each in (scale, offset, mean, variance):
        channels = shapes.merge(channels, None if each is None else each.static_shape)
    args = (scale, offset, mean, variance, epsilon)
    shape = (x.dims[0], *shapes.known_rank(channels), *x.dims[2:])
    y = layout.emit("FusedBatchNorm", neural_kernels.batch_norm, x, *args, shape=shape, name=name)
    if mean is None:
        kind: dict[str, Any] = {"shape": channels, "dtype": scale.dtype, "role": "plumbing"}
        mean = emit("mean", neural_kernels.batch_mean, x, scale, **kind)
        variance = emit("variance", neural_kernels.batch_variance, x, mean, **kind)
    return y, mean, variance


@tf("nn.local_response_normalization", "nn.lrn")
def local_response_normalization(
    input: Any,
    depth_radius: Any = 5,
    bias: Any = 1,
    alpha: Any = 1,
    beta: Any = 0.5,
    name: str | None = None,
) -> Tensor:
    x = IMAGES.enter(convert(input))
    args = (*as_ints(depth_radius), *map(as_number, (bias, alpha, beta)))
    return IMAGES.emit("LRN", neural_kernels.local_response_norm, x, *args, shape=x.dims, name=name)
