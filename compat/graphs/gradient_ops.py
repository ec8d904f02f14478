"""The ops that `tf.gradients` leaves in a graph, as in a gradient penalty or an unpooling."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

# The forward ops must be registered first.
from torchtfutil.compat.graphs import filtered_resize, guesses, image_ops, index_ops  # noqa: F401
from torchtfutil.compat.graphs.nodes import INT32
from torchtfutil.compat.ir import dtypes
from torchtfutil.compat.ops import arithmetic, gradients, reductions, segments, types
from torchtfutil.compat.ops.arithmetic import equal, where_v2
from torchtfutil.compat.ops.arrangement import reshape, shape_of
from torchtfutil.compat.ops.creation import range_, zeros, zeros_like
from torchtfutil.compat.ops.registry import CONVERTERS, graph_op, member, same
from torchtfutil.compat.trace import Size, Tensor, conversion, convert, tracer
from torchtfutil.compat.trace.conversion import as_axis, as_sizes, from_sizes, static


def _slopes(
    forward: str, by: Sequence[int], dy: Tensor, operands: Sequence[Any], attrs: dict[str, Any]
) -> list[Any]:
    """The gradients of the op `forward` by those of its operands whose indices are in `by`."""
    # float64 holds these integers and has gradients, but its sums would not wrap round.
    if (dy.dtype.is_integer or dy.dtype.is_bool) and dy.dtype.size <= 4 and forward != "Dilation2D":
        data = [i for i, x in enumerate(operands) if i in by or x.rank > 2]  # and not sizes
        wide = [types.cast(x, "float64") if i in data else x for i, x in enumerate(operands)]
        found = _slopes(forward, by, types.cast(dy, "float64"), wide, attrs)
        return [types.cast(types.cast(each, "int64"), dy.dtype) for each in found]
    if not (dy.dtype.is_floating or dy.dtype.is_complex):
        raise TypeError(f"a gradient of type {dy.dtype.name} is not supported")
    # Each gets a node of its own, since it may be a constant or another operand too.
    node_of = tracer.current().node_of
    own = {i: types.identity_after([node_of(operands[i])], operands[i]) for i in by}
    y = CONVERTERS[forward].function(*(own.get(i, x) for i, x in enumerate(operands)), **attrs)
    y = y[0] if isinstance(y, list) else y
    dy = member("ensure_shape")(dy, y.dims)
    return gradients.gradients(y, list(own.values()), dy, unconnected_gradients="zero")


def _gradient_op(op: str, forward: str, by: int, arrange: Callable[..., Sequence[Any]]) -> None:
    """`op` has the attributes of `forward`. `arrange` makes `dy` and the operands of its inputs."""

    def converter(*inputs: Tensor, **attrs: Any) -> Tensor:
        if len(inputs) != arrange.__code__.co_argcount:
            raise ValueError(f"it takes {arrange.__code__.co_argcount} inputs, not {len(inputs)}")
        dy, *operands = arrange(*inputs)
        return _slopes(forward, [by], dy, operands, attrs)[0]

    same(op, converter, **CONVERTERS[forward].defaults)


def _area(images: Tensor) -> Tensor:
    return shape_of(images)[1:3]


def _unresized(dy: Tensor, size: Any) -> Tensor:
    return zeros([shape_of(dy)[0], size[0], size[1], shape_of(dy)[3]], dy.dtype)


def _rows_like(dy: Tensor, count: Tensor) -> Tensor:
    return zeros([count, *shape_of(dy)[1:]], dy.dtype)


def _unpadded(dy: Tensor, widths: Any) -> Tensor:
    return zeros(shape_of(dy) - reductions.reduce_sum(types.cast(widths, INT32), 1), dy.dtype)


# An op that is linear in an operand is given only its shape, and zeros stand in for it.
for _op in ("Softplus", "Softsign"):
    _gradient_op(f"{_op}Grad", _op, 0, lambda dy, x: (dy, x))
for _op in ("AvgPool", "AvgPool3D"):
    _gradient_op(f"{_op}Grad", _op, 0, lambda shape, dy: (dy, zeros(shape, dy.dtype)))
for _op in ("MaxPool", "MaxPool3D"):
    _gradient_op(f"{_op}Grad", _op, 0, lambda x, y, dy: (dy, x))
    _gradient_op(f"{_op}GradGrad", f"{_op}Grad", 2, lambda x, y, dx: (dx, x, y, y))
_gradient_op("MaxPoolGradV2", "MaxPoolV2", 0, lambda x, y, dy, k, steps: (dy, x, k, steps))
_gradient_op("MaxPoolGradGradV2", "MaxPoolGradV2", 2, lambda x, y, dx, k, s: (dx, x, y, y, k, s))
for _op, _forward in {
    "Conv2DBackpropFilter": "Conv2D",
    "Conv3DBackpropFilterV2": "Conv3D",
    "DepthwiseConv2dNativeBackpropFilter": "DepthwiseConv2dNative",
}.items():
    _gradient_op(_op, _forward, 1, lambda x, shape, dy: (dy, x, zeros(shape, x.dtype)))
for _by, _op in enumerate(("Input", "Filter")):
    _gradient_op(f"Dilation2DBackprop{_op}", "Dilation2D", _by, lambda x, w, dy: (dy, x, w))
for _op in ("ResizeBilinear", "ResizeBicubic"):
    _gradient_op(f"{_op}Grad", _op, 0, lambda dy, x: (dy, zeros_like(x), _area(dy)))
_gradient_op(
    "ResizeNearestNeighborGrad",
    "ResizeNearestNeighbor",
    0,
    lambda dy, size: (dy, _unresized(dy, size), _area(dy)),
)
_gradient_op(
    "ScaleAndTranslateGrad",
    "ScaleAndTranslate",
    0,
    lambda dy, x, scale, shift: (dy, zeros_like(x), _area(dy), scale, shift),
)
_gradient_op(
    "StridedSliceGrad",
    "StridedSlice",
    0,
    lambda shape, begin, end, steps, dy: (dy, zeros(shape, dy.dtype), begin, end, steps),
)
_gradient_op("MirrorPadGrad", "MirrorPad", 0, lambda dy, pads: (dy, _unpadded(dy, pads), pads))
for _op in ("Sum", "Mean", "SqrtN"):
    _gradient_op(
        f"SparseSegment{_op}Grad",
        f"SparseSegment{_op}WithNumSegments",
        0,
        lambda dy, rows, ids, count: (dy, _rows_like(dy, count), rows, ids, shape_of(dy)[0]),
    )
_gradient_op("LRNGrad", "LRN", 0, lambda dy, x, y: (dy, x))


@graph_op("CropAndResizeGradImage")
def crops_by_image(
    dy: Tensor, boxes: Tensor, images: Tensor, shape: Tensor, *, T: int, method: str = "bilinear"
) -> Tensor:
    operands = zeros(shape, T), boxes, images, _area(dy)
    return _slopes("CropAndResize", [0], dy, operands, {"method": method})[0]


@graph_op("CropAndResizeGradBoxes")
def crops_by_boxes(
    dy: Tensor, x: Tensor, boxes: Tensor, images: Tensor, *, method: str = "bilinear"
) -> Tensor:
    return _slopes("CropAndResize", [1], dy, (x, boxes, images, _area(dy)), {"method": method})[0]


@graph_op("FusedBatchNormGrad FusedBatchNormGradV2 FusedBatchNormGradV3")
def batch_norm_slopes(
    dy: Tensor,
    x: Tensor,
    scale: Tensor,
    mean: Tensor,
    variance: Tensor,
    workspace: Any = None,
    *,
    epsilon: float = 0.0001,
    data_format: str = "NHWC",
    is_training: bool = True,
) -> list[Tensor]:
    attrs = {"epsilon": epsilon, "data_format": data_format, "is_training": is_training}
    operands = x, scale, zeros_like(scale), mean, variance
    return _slopes("FusedBatchNorm", [0, 1, 2], dy, operands, attrs)


def _masked(dy: Tensor, slope: Tensor) -> Tensor:
    """In TensorFlow 1, a gradient of 0 stays 0 where the slope is infinite."""
    return where_v2(equal(dy, 0), 0, types.conj(slope)) * dy


SELU_SLOPE, SELU_DEPTH = 1.0507009873554805, 1.7580993408473768
# Most of these are given only the result `y`, so there is nothing to differentiate.
_SLOPES: dict[str, Callable[..., Tensor]] = {
    "TanhGrad": lambda y, dy: dy * (1 - y * y),
    "SigmoidGrad": lambda y, dy: dy * y * (1 - y),
    "SqrtGrad": lambda y, dy: _masked(dy, 0.5 / y),
    "RsqrtGrad": lambda y, dy: _masked(dy, y * y * y * -0.5),
    "ReciprocalGrad InvGrad": lambda y, dy: _masked(dy, -(y * y)),
    "EluGrad": lambda dy, y: where_v2(y < 0, dy * (y + 1), dy),
    "SeluGrad": lambda dy, y: where_v2(y < 0, dy * (y + SELU_DEPTH), dy * SELU_SLOPE),
    "ReluGrad": lambda dy, x: where_v2(x > 0, dy, 0),
    "Relu6Grad": lambda dy, x: where_v2((x > 0) & (x < 6), dy, 0),
}
for _op, _slope in _SLOPES.items():
    same(_op, _slope)


@graph_op("LeakyReluGrad")
def leaky_slope(dy: Tensor, x: Tensor, *, alpha: float = 0.2) -> Tensor:
    return where_v2(arithmetic.greater(x, 0), dy, dy * alpha)


@graph_op("BiasAddGrad")
def bias_slope(dy: Tensor, *, data_format: str = "NHWC") -> Tensor:
    channels = 1 if data_format.startswith("NC") else dy.rank - 1
    return reductions.reduce_sum(dy, [axis for axis in range(dy.rank) if axis != channels])


@graph_op("MaxPoolGradWithArgmax", ignores="ksize strides padding Targmax")
def unpool(x: Tensor, dy: Tensor, argmax: Tensor, *, include_batch_in_index: Any = False) -> Tensor:
    if not include_batch_in_index:
        batch, height, width, channels = shape_of(x, out_type=argmax.dtype)
        argmax += reshape(range_(batch) * (height * width * channels), [-1, 1, 1, 1])
    return reshape(segments.segment_sum(dy, argmax, member("size")(x)), shape_of(x))


@graph_op("BroadcastGradientArgs")
def broadcast_axes(left: Tensor, right: Tensor) -> list[Tensor]:
    """For each of two shapes, the axes along which it is repeated."""
    a, b = static(as_sizes(left)), static(as_sizes(right))
    if None in (*a, *b):  # axes must be known, so a free size is taken to be more than 1
        guesses.note_sizes()
    rank = 0 if a == b else max(len(a), len(b))
    padded = [((1,) * rank + each)[len(each) :] for each in (a, b)]
    return [convert([i for i, n in enumerate(each) if n == 1], left.dtype) for each in padded]


@graph_op("ConcatOffset")
def concat_offsets(axis: Tensor, *shapes: Tensor, shape_type: int = INT32) -> list[Tensor]:
    offsets, start = [], list[Size]([0] * len(as_sizes(shapes[0])))
    along = as_axis(axis, len(start))
    for shape in shapes:
        offsets.append(from_sizes(start, dtypes.as_dtype(shape_type)))
        start[along] = conversion.combine_sizes(operator.add, start[along], as_sizes(shape)[along])
    return offsets
