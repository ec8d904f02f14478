"""The less common convolutions and pooling, and other operations on sliding windows."""

import math
from typing import Any

from torchtfutil.compat.ir import dtypes
from torchtfutil.compat.kernels import neural_kernels
from torchtfutil.compat.ops import arithmetic, arrangement, convolution, creation, reductions, types
from torchtfutil.compat.ops.convolution import IMAGES, Layout, convolve, convolve_transposed
from torchtfutil.compat.ops.registry import either, tf
from torchtfutil.compat.trace import Tensor, convert, convert_alike, emit, emit_like


def _maximum(windows: Tensor, rank: int, name: str | None) -> Tensor:
    """Over all but the first `rank` axes."""
    shape = windows.dims[:rank]
    return emit_like("Max", neural_kernels.first_maximum, windows, rank, shape=shape, name=name)


@tf("nn.conv1d")
def conv1d(
    value: Any = None,
    filters: Any = None,
    stride: Any = None,
    padding: Any = None,
    use_cudnn_on_gpu: Any = None,
    data_format: str | None = None,
    name: str | None = None,
    input: Any = None,
    dilations: Any = None,
) -> Tensor:
    x = either(input, value)
    return convolve(Layout(data_format, 1), x, filters, stride, padding, dilations, name)


@tf("nn.convolution")
def convolution_of_any_rank(
    input: Any,
    filter: Any = None,
    padding: Any = None,
    strides: Any = None,
    dilation_rate: Any = None,
    name: str | None = None,
    data_format: str | None = None,
    filters: Any = None,
    dilations: Any = None,
) -> Tensor:
    x, w = convert_alike(input, either(filters, filter))
    layout = Layout(data_format, w.rank - 2)
    return convolve(layout, x, w, strides, padding, either(dilations, dilation_rate), name)


@tf("nn.atrous_conv2d")
def atrous_conv2d(
    value: Any, filters: Any, rate: Any, padding: Any, name: str | None = None
) -> Tensor:
    return convolve(IMAGES, value, filters, 1, padding, rate, name)


@tf("nn.depthwise_conv2d_native")
def depthwise_conv2d_native(
    input: Any,
    filter: Any,
    strides: Any,
    padding: Any,
    data_format: str = "NHWC",
    dilations: Any = (1, 1, 1, 1),
    name: str | None = None,
) -> Tensor:
    return convolution.depthwise_conv2d(
        input, filter, strides, padding, dilations, name, data_format
    )


@tf("nn.separable_conv2d")
def separable_conv2d(
    input: Any,
    depthwise_filter: Any,
    pointwise_filter: Any,
    strides: Any,
    padding: Any,
    rate: Any = None,
    name: str | None = None,
    data_format: str | None = None,
    dilations: Any = None,
) -> Tensor:
    args = (strides, padding, rate, None, data_format, dilations)
    x = convolution.depthwise_conv2d(input, depthwise_filter, *args)
    return convolve(Layout(data_format, 2), x, pointwise_filter, 1, "VALID", 1, name)


@tf("nn.conv_transpose", "nn.conv1d_transpose")
def conv_transpose(
    input: Any,
    filters: Any,
    output_shape: Any,
    strides: Any,
    padding: Any = "SAME",
    data_format: str | None = None,
    dilations: Any = None,
    name: str | None = None,
) -> Tensor:
    x, w = convert_alike(input, filters)
    layout = Layout(data_format, w.rank - 2)
    return convolve_transposed(layout, x, w, output_shape, strides, padding, dilations, name)


@tf("nn.atrous_conv2d_transpose")
def atrous_conv2d_transpose(
    value: Any, filters: Any, output_shape: Any, rate: Any, padding: Any, name: str | None = None
) -> Tensor:
    return convolve_transposed(IMAGES, value, filters, output_shape, 1, padding, rate, name)


@tf("nn.conv2d_backprop_input")
def conv2d_backprop_input(
    input_sizes: Any,
    filter: Any = None,
    out_backprop: Any = None,
    strides: Any = None,
    padding: Any = None,
    use_cudnn_on_gpu: bool = True,
    data_format: str = "NHWC",
    dilations: Any = (1, 1, 1, 1),
    name: str | None = None,
    filters: Any = None,
) -> Tensor:
    args = (input_sizes, strides, padding, dilations, name)
    return convolve_transposed(Layout(data_format, 2), out_backprop, either(filters, filter), *args)


@tf("nn.depthwise_conv2d_native_backprop_input", "nn.depthwise_conv2d_backprop_input")
def depthwise_conv2d_backprop_input(
    input_sizes: Any,
    filter: Any,
    out_backprop: Any,
    strides: Any,
    padding: Any,
    data_format: str = "NHWC",
    dilations: Any = (1, 1, 1, 1),
    name: str | None = None,
) -> Tensor:
    x, w = convert_alike(out_backprop, filter)
    args = (convolution.as_grouped_filter(w), input_sizes, strides, padding, dilations, name)
    return convolve_transposed(Layout(data_format, 2), x, *args)


def _windows(
    layout: Layout, x: Tensor, ksize: Any, strides: Any, rates: Any, padding: Any, fill: float
) -> Tensor:
    """All windows over `x`. The result has the axes of `x`, followed by those of a window."""
    x, padding = layout.enter(x), layout.padding(f"{padding}")
    window, strides, rates = map(layout.spatial, (ksize, strides, rates))
    spans = tuple((size - 1) * rate + 1 for size, rate in zip(window, rates, strict=True))
    shape = (*x.dims[:2], *convolution.output_sizes(x.dims[2:], spans, strides, padding), *window)
    options = (window, strides, rates, padding, fill)
    y = emit_like("windows", neural_kernels.windows, x, *options, shape=shape, role="plumbing")
    order = layout.arrange(0, 1, range(2, x.rank))
    return arrangement.transpose(y, [*order, *range(x.rank, y.rank)])


@tf("nn.pool")
def pool(
    input: Any,
    window_shape: Any,
    pooling_type: str,
    padding: Any,
    dilation_rate: Any = None,
    strides: Any = None,
    name: str | None = None,
    data_format: str | None = None,
    dilations: Any = None,
) -> Tensor:
    if pooling_type not in ("AVG", "MAX"):
        raise ValueError(f"pooling_type must be AVG or MAX, got {pooling_type!r}")
    x, layout = convert(input), Layout(data_format, len(window_shape))
    rates = layout.spatial(either(dilations, dilation_rate))
    if max(rates) == 1:
        kind = pooling_type.lower()
        return convolution.pool(layout, x, kind, window_shape, strides, padding, name)
    if padding != "VALID":
        raise ValueError("dilated pooling needs VALID padding")
    y = _windows(layout, x, window_shape, strides, rates, padding, 0)
    if pooling_type == "MAX":
        return _maximum(y, x.rank, name)
    return reductions.reduce_mean(y, range(x.rank, y.rank), name=name)


@tf("nn.max_pool_with_argmax")
def max_pool_with_argmax(
    input: Any,
    ksize: Any,
    strides: Any,
    padding: Any,
    data_format: str = "NHWC",
    Targmax: Any = None,
    name: str | None = None,
    output_dtype: Any = None,
    include_batch_in_index: bool = False,
) -> tuple[Tensor, Tensor]:
    if data_format != "NHWC":
        raise ValueError("max_pool_with_argmax takes only NHWC")
    y = convolution.pool(IMAGES, input, "max", ksize, strides, padding, name)
    args = (IMAGES.enter(convert(input)), IMAGES.spatial(ksize), IMAGES.spatial(strides))
    options = (IMAGES.padding(f"{padding}"), bool(include_batch_in_index))
    shape, kernel = tuple(IMAGES.reorder(y.dims)), neural_kernels.positions_of_maxima
    found = emit("argmax", kernel, *args, *options, shape=shape, dtype=dtypes.int64)
    return y, types.cast(IMAGES.leave(found), either(output_dtype, Targmax) or dtypes.int64)


@tf("nn.dilation2d")
def dilation2d(
    input: Any,
    filter: Any = None,
    strides: Any = None,
    rates: Any = None,
    padding: Any = None,
    name: str | None = None,
    filters: Any = None,
    dilations: Any = None,
) -> Tensor:
    x, w = convert_alike(input, either(filters, filter))
    options = (w.dims[:2], strides, either(dilations, rates), padding)
    fill = 0 if x.dtype.is_integer else -math.inf
    sums = _windows(IMAGES, x, *options, fill) + arrangement.transpose(w, [2, 0, 1])
    if x.dtype.is_integer:  # no integer stays the lowest when the filter is added
        inside = _windows(IMAGES, creation.ones_like(x, dtypes.bool_), *options, False)
        sums = arithmetic.where_v2(inside, sums, x.dtype.min)
    return _maximum(sums, 4, name)


@tf("nn.erosion2d")
def erosion2d(
    value: Any, kernel: Any, strides: Any, rates: Any, padding: Any, name: str | None = None
) -> Tensor:
    x, w = convert_alike(value, kernel)
    grown = dilation2d(arithmetic.negative(x), w[::-1, ::-1], strides, rates, padding)
    return arithmetic.negative(grown, name)


@tf("extract_image_patches", "image.extract_image_patches", "image.extract_patches")
def extract_image_patches(
    images: Any,
    ksizes: Any = None,
    strides: Any = None,
    rates: Any = None,
    padding: Any = None,
    name: str | None = None,
    sizes: Any = None,
) -> Tensor:
    y = _windows(IMAGES, convert(images), either(sizes, ksizes), strides, rates, padding, 0)
    outer = arrangement.shape_of(y)
    flat = [outer[0], outer[1], outer[2], outer[3] * outer[4] * outer[5]]
    return arrangement.reshape(arrangement.transpose(y, [0, 1, 2, 4, 5, 3]), flat, name)
