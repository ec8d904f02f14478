"""The ops of neural networks and images."""

from typing import Any

from torchtfutil.compat.graphs.nodes import FLOAT, INT64
from torchtfutil.compat.ops import arithmetic, arrangement, convolution, reductions, types
from torchtfutil.compat.ops.convolution import Layout
from torchtfutil.compat.ops.neural import normalization, resizes, windows
from torchtfutil.compat.ops.registry import REQUIRED, ending_in, graph_op, member, same
from torchtfutil.compat.trace import Tensor, convert

_ONES = (1, 1, 1, 1)
_STEPS = {"strides": REQUIRED, "padding": REQUIRED}
_POOLING = {"ksize": REQUIRED, **_STEPS}
_POSITIONS: dict[str, Any] = {"Targmax": INT64, "include_batch_in_index": False}
_SCALING = {"variance_epsilon": REQUIRED, "scale_after_normalization": REQUIRED}
_CORNERS: dict[str, Any] = {"align_corners": False, "half_pixel_centers": False}

for _op in ("Relu", "Relu6", "Elu", "Selu", "Softplus", "Softsign", "Softmax"):
    same(_op, f"nn.{_op.lower()}")
same("LogSoftmax", "nn.log_softmax")
same("L2Loss", "nn.l2_loss")
same("LeakyRelu", "nn.leaky_relu", alpha=0.2)
same("BiasAdd", "nn.bias_add", data_format="NHWC")
same("BiasAddV1", "nn.bias_add")
same("LRN", "nn.lrn", depth_radius=5, bias=1.0, alpha=1.0, beta=0.5)
same("AvgPool", "nn.avg_pool", **_POOLING, data_format="NHWC")
same("AvgPool3D", "nn.avg_pool3d", **_POOLING, data_format="NDHWC")
same("MaxPool3D", "nn.max_pool3d", **_POOLING, data_format="NDHWC")
same("MaxPoolV2", "nn.max_pool", padding=REQUIRED, data_format="NHWC")
same("MaxPoolWithArgmax", "nn.max_pool_with_argmax", **_POOLING, **_POSITIONS)
same("Conv3D", "nn.conv3d", **_STEPS, data_format="NDHWC", dilations=(1, *_ONES))
same("Dilation2D", "nn.dilation2d", **_STEPS, rates=REQUIRED)
same("ExtractImagePatches", "extract_image_patches", ksizes=REQUIRED, **_STEPS, rates=REQUIRED)
same("DepthToSpace", "depth_to_space", block_size=REQUIRED, data_format="NHWC")
same("SpaceToDepth", "space_to_depth", block_size=REQUIRED, data_format="NHWC")
same("SpaceToBatchND", "space_to_batch_nd")
same("BatchToSpaceND", "batch_to_space_nd")
same("SpaceToBatch", "space_to_batch", block_size=REQUIRED)
same("BatchToSpace", "batch_to_space", block_size=REQUIRED)
same("ResizeBilinear", "image.resize_bilinear", **_CORNERS)
same("ResizeBicubic", "image.resize_bicubic", **_CORNERS)
same("ResizeNearestNeighbor", "image.resize_nearest_neighbor", **_CORNERS)
same("ResizeArea", "image.resize_area", align_corners=False)
same("CropAndResize", "image.crop_and_resize", method="bilinear", extrapolation_value=0.0)
same("RGBToHSV", "image.rgb_to_hsv")
same("HSVToRGB", "image.hsv_to_rgb")
same("AdjustHue", "image.adjust_hue")
same("AdjustSaturation", "image.adjust_saturation")
same("AdjustContrastv2", "image.adjust_contrast")
same("BatchNormWithGlobalNormalization", "nn.batch_norm_with_global_normalization", **_SCALING)


def _window(
    *, strides: Any, padding: Any, explicit_paddings: Any = (), data_format: str = "NHWC"
) -> dict[str, Any]:
    """The attributes of convolutions and pooling, as keywords for tf.nn's functions."""
    if padding == "EXPLICIT":
        padding = list(zip(explicit_paddings[::2], explicit_paddings[1::2], strict=True))
    return {"strides": strides, "padding": padding, "data_format": data_format}


def _with_channels(x: Tensor, count: int | None, data_format: str) -> Tensor:
    """Fixes an unknown number of channels. Too many would pass for a grouped convolution."""
    layout = Layout(data_format, 2)
    x.set_shape([None] * 4)
    if count is None or layout.reorder(x.dims)[1] is not None:
        return x
    shape = layout.arrange(None, count, [None, None])
    if x.node is not None and x.node.op == "placeholder":
        x.set_shape(shape)  # the network's input, which each call checks
        x.node.meta["shape"] = x.static_shape
        return x
    return member("ensure_shape")(x, shape)


@graph_op("Conv2D")
@ending_in(_window)
def conv2d(x: Tensor, w: Tensor, *, dilations: Any = _ONES, window: Any) -> Tensor:
    # A filter whose outputs vary has a group for each sample, as in a modulated convolution.
    x = _with_channels(x, w.dims[-1] and w.dims[2], window["data_format"])
    return convolution.conv2d(x, w, dilations=dilations, **window)


@graph_op("DepthwiseConv2dNative")
@ending_in(_window)
def depthwise_conv2d(x: Tensor, w: Tensor, *, dilations: Any = _ONES, window: Any) -> Tensor:
    x = _with_channels(x, w.dims[2], window["data_format"])
    return convolution.depthwise_conv2d(x, w, dilations=dilations, **window)


@graph_op("Conv2DBackpropInput")
@ending_in(_window)
def conv2d_transpose(
    sizes: Tensor, w: Tensor, x: Tensor, *, dilations: Any = _ONES, window: Any
) -> Tensor:
    layout = Layout(window["data_format"], 2)
    # Many graphs fix the batch size only in `sizes`. It must equal that of `x`, so use that.
    channels, *area = [arrangement.shape_of(w)[2], *sizes]
    if sizes.dims != (2,):
        _, channels, *area = layout.reorder(area)
    shape = layout.arrange(arrangement.shape_of(x)[0], channels, area)
    return windows.conv2d_backprop_input(shape, w, x, dilations=dilations, **window)


@graph_op("DepthwiseConv2dNativeBackpropInput")
@ending_in(_window)
def depthwise_conv2d_transpose(
    sizes: Tensor, w: Tensor, x: Tensor, *, dilations: Any = _ONES, window: Any
) -> Tensor:
    return windows.depthwise_conv2d_backprop_input(sizes, w, x, dilations=dilations, **window)


@graph_op("Conv3DBackpropInputV2")
def conv3d_transpose(
    sizes: Tensor,
    w: Tensor,
    x: Tensor,
    *,
    strides: Any,
    padding: str,
    data_format: str = "NDHWC",
    dilations: Any = (1, *_ONES),
) -> Tensor:
    layout = Layout(data_format, 3)
    return convolution.convolve_transposed(layout, x, w, sizes, strides, padding, dilations, None)


@graph_op("FusedPadConv2D")
def pad_and_convolve(
    x: Tensor, paddings: Tensor, w: Tensor, *, mode: str, strides: Any, padding: str
) -> Tensor:
    return conv2d(arrangement.pad(x, paddings, mode), w, strides=strides, padding=padding)


@graph_op("FusedResizeAndPadConv2D")
def resize_pad_and_convolve(
    x: Tensor,
    size: Tensor,
    paddings: Tensor,
    w: Tensor,
    *,
    mode: str,
    strides: Any,
    padding: str,
    resize_align_corners: bool = False,
) -> Tensor:
    x = types.cast(resizes.resize_bilinear(x, size, resize_align_corners), w.dtype)
    return pad_and_convolve(x, paddings, w, mode=mode, strides=strides, padding=padding)


@graph_op("MaxPool")
@ending_in(_window)
def max_pool(x: Tensor, *, ksize: Any, window: Any) -> Tensor:
    strides, data_format = window["strides"], window["data_format"]
    if data_format == "NHWC" and ksize == strides and list(ksize[:3]) == [1, 1, 1] and ksize[3] > 1:
        batch, height, width, depth = arrangement.shape_of(x)  # maxout, across the channels
        groups = arrangement.reshape(x, [batch, height, width, depth // ksize[3], ksize[3]])
        return reductions.reduce_max(groups, 4)
    return member("nn.max_pool")(x, ksize, **window)


@graph_op("FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3")
def fused_batch_norm(
    x: Tensor,
    scale: Tensor,
    offset: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 0.0001,
    exponential_avg_factor: float = 1.0,
    data_format: str = "NHWC",
    is_training: bool = True,
) -> list[Tensor]:
    given = (None, None) if is_training else (mean, variance)
    layout, share = Layout(data_format, len(data_format) - 2), exponential_avg_factor
    y, *statistics = normalization.fused(layout, x, (scale, offset), given, epsilon)
    # The last three outputs are for the gradient. Their values are those of a CPU's kernel.
    kept = [*statistics, convert(0, scale.dtype)]
    if is_training:
        count = types.cast(member("size")(x) // member("size")(scale), scale.dtype)
        kept[1] *= (count - 1) / count
    if is_training and share != 1:
        pairs = zip((mean, variance), statistics, strict=True)
        statistics = [old * (1 - share) + new * share for old, new in pairs]
    return [y, *statistics, *kept]


@graph_op("AdjustContrast")
def adjust_contrast_within(x: Tensor, factor: Tensor, low: Tensor, high: Tensor) -> Tensor:
    y = member("image.adjust_contrast")(types.cast(x, FLOAT), factor)
    return arithmetic.clip_by_value(y, low, high)


@graph_op("SoftmaxCrossEntropyWithLogits")
def cross_entropy(logits: Tensor, labels: Tensor) -> list[Tensor]:
    """The loss, and its gradient by the logits. The operands broadcast."""
    shape = arrangement.shape_of(logits + labels)
    logits, labels = (arrangement.broadcast_to(x, shape) for x in (logits, labels))
    loss = member("nn.softmax_cross_entropy_with_logits_v2")(labels, logits)
    return [loss, member("nn.softmax")(logits) - types.stop_gradient(labels)]


@graph_op("SparseSoftmaxCrossEntropyWithLogits")
def sparse_cross_entropy(logits: Tensor, labels: Tensor) -> list[Tensor]:
    loss = member("nn.sparse_softmax_cross_entropy_with_logits")(labels=labels, logits=logits)
    chosen = member("one_hot")(labels, arrangement.shape_of(logits)[-1], dtype=logits.dtype)
    return [loss, member("nn.softmax")(logits) - chosen]
