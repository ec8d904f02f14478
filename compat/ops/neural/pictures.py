"""tf.image's colours, crops and flips, and tf.contrib.image's warps. Images are [..., H, W, C]."""

from collections.abc import Callable
from typing import Any

import numpy as np

from torchtfutil.compat.ir import dtypes, supervisor
from torchtfutil.compat.ops import arithmetic, arrangement, convolution, creation, gathers, types
from torchtfutil.compat.ops.arithmetic import floor
from torchtfutil.compat.ops.reductions import reduce_mean, reduce_sum
from torchtfutil.compat.ops.registry import member, tf
from torchtfutil.compat.trace import Tensor, convert
from torchtfutil.compat.trace.conversion import as_int, as_ints, as_number


def _floating(image: Any) -> Tensor:
    if not (x := convert(image)).dtype.is_floating:
        supervisor.unsupported(f"this function of tf.image on {x.dtype.name} pixels")
    return x


def _area(x: Tensor) -> list[int]:
    return as_ints(arrangement.shape_of(x)[-3:-1])


@tf("image.flip_left_right")
def flip_left_right(image: Any) -> Tensor:
    return convert(image)[..., ::-1, :]


@tf("image.flip_up_down")
def flip_up_down(image: Any) -> Tensor:
    return convert(image)[..., ::-1, :, :]


@tf("image.transpose", "image.transpose_image")
def transpose(image: Any, name: str | None = None) -> Tensor:
    x = convert(image)
    return arrangement.transpose(x, [*range(x.rank - 3), -2, -3, -1], name)


@tf("image.rot90")
def rot90(image: Any, k: Any = 1, name: str | None = None) -> Tensor:
    for _ in range(as_int(k) % 4):
        image = transpose(flip_left_right(image))
    return types.identity(image, name)


@tf("image.crop_to_bounding_box")
def crop_to_bounding_box(
    image: Any, offset_height: Any, offset_width: Any, target_height: Any, target_width: Any
) -> Tensor:
    x, top, left = convert(image), offset_height, offset_width
    y = x[..., top : top + target_height, left : left + target_width, :]
    sizes = [n if isinstance(n, int) else None for n in (target_height, target_width)]
    y.set_shape([*x.dims[:-3], *sizes, x.dims[-1]])
    return y


@tf("image.pad_to_bounding_box")
def pad_to_bounding_box(
    image: Any, offset_height: Any, offset_width: Any, target_height: Any, target_width: Any
) -> Tensor:
    x = convert(image)
    height, width = arrangement.shape_of(x)[-3:-1]
    rows = [offset_height, arithmetic.subtract(target_height - offset_height, height)]
    columns = [offset_width, arithmetic.subtract(target_width - offset_width, width)]
    return arrangement.pad(x, [*[[0, 0]] * (x.rank - 3), rows, columns, [0, 0]])


@tf("image.resize_with_crop_or_pad", "image.resize_image_with_crop_or_pad")
def resize_with_crop_or_pad(image: Any, target_height: Any, target_width: Any) -> Tensor:
    x, target = convert(image), as_ints([target_height, target_width])
    spare = [have - want for have, want in zip(_area(x), target, strict=True)]
    x = crop_to_bounding_box(x, *(max(n // 2, 0) for n in spare), *map(min, _area(x), target))
    return pad_to_bounding_box(x, *(max(-n // 2, 0) for n in spare), *target)


@tf("image.central_crop")
def central_crop(image: Any, central_fraction: Any) -> Tensor:
    x, fraction = convert(image), as_number(central_fraction)
    if not 0 < fraction <= 1:
        raise ValueError(f"central_fraction must be in (0, 1], got {fraction}")
    height, width = _area(x)
    top, left = (int((size - size * fraction) / 2) for size in (height, width))
    return crop_to_bounding_box(x, top, left, height - 2 * top, width - 2 * left)


@tf("image.rgb_to_grayscale")
def rgb_to_grayscale(images: Any, name: str | None = None) -> Tensor:
    return reduce_sum(_floating(images) * [0.2989, 0.5870, 0.1140], -1, True, name)


@tf("image.grayscale_to_rgb")
def grayscale_to_rgb(images: Any, name: str | None = None) -> Tensor:
    x = convert(images)
    x.set_shape([*x.dims[:-1], 1])
    return arrangement.concat([x] * 3, -1, name)


def _recolouring(matrix: np.ndarray) -> Callable[[Any], Tensor]:
    return lambda images: reduce_sum(_floating(images)[..., None, :] * matrix, -1)


# ITU-R BT.601: luma, and the differences of blue and red from it.
_LUMA = np.array([0.299, 0.587, 0.114])
_TO_YUV = np.array([_LUMA, 0.4921110 * ([0, 0, 1] - _LUMA), 0.8772830 * ([1, 0, 0] - _LUMA)])
tf("image.rgb_to_yuv")(_recolouring(_TO_YUV))
tf("image.yuv_to_rgb")(_recolouring(np.linalg.inv(_TO_YUV)))


@tf("image.adjust_brightness")
def adjust_brightness(image: Any, delta: Any) -> Tensor:
    return _floating(image) + delta


@tf("image.adjust_contrast")
def adjust_contrast(images: Any, contrast_factor: Any) -> Tensor:
    x = _floating(images)
    mean = reduce_mean(x, [-3, -2], True)
    return (x - mean) * contrast_factor + mean


@tf("image.per_image_standardization")
def per_image_standardization(image: Any) -> Tensor:
    x = _floating(image)
    centred = x - reduce_mean(x, [-3, -2, -1], True)
    variance = reduce_mean(centred * centred, [-3, -2, -1], True)
    height, width, channels = arrangement.shape_of(x)[-3:]
    least = arithmetic.truediv(1.0, types.cast(height * width * channels, x.dtype))
    return centred / arithmetic.sqrt(arithmetic.maximum(variance, least))


@tf("image.image_gradients")
def image_gradients(image: Any) -> tuple[Tensor, Tensor]:
    x, none, last = convert(image), [0, 0], [0, 1]
    down = arrangement.pad(x[:, 1:] - x[:, :-1], [none, last, none, none])
    return down, arrangement.pad(x[:, :, 1:] - x[:, :, :-1], [none, none, last, none])


@tf("image.total_variation")
def total_variation(images: Any, name: str | None = None) -> Tensor:
    x = convert(images)
    down, across = map(arithmetic.absolute, image_gradients(x if x.rank == 4 else x[None]))
    return reduce_sum(down + across, [1, 2, 3] if x.rank == 4 else None, name=name)


@tf("image.sobel_edges")
def sobel_edges(image: Any) -> Tensor:
    x, down = convert(image), np.outer([-1, 0, 1], [1, 2, 1])
    padded = arrangement.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]], "REFLECT")
    taps = (np.tile(each[..., None, None], [*as_ints(x.dims[-1:]), 1]) for each in (down, down.T))
    edges = [convolution.depthwise_conv2d(padded, w, 1, "VALID") for w in taps]
    return arrangement.stack(edges, -1)


@tf("contrib.image.transform")
def transform(
    images: Any,
    transforms: Any,
    interpolation: str = "NEAREST",
    output_shape: Any = None,
    name: str | None = None,
) -> Tensor:
    """Each row of `transforms` projects an output pixel into the input. Outside it is zero."""
    x, rows = _floating(images), arrangement.reshape(convert(transforms, "float32"), [-1, 8, 1, 1])
    if x.rank != 4 or interpolation.upper() not in ("NEAREST", "BILINEAR"):
        supervisor.unsupported(f"transform by {interpolation:.20} on a shape of {x.shape}")
    size = arrangement.shape_of(x)[1:3]
    warped = _warp(x, rows, interpolation.upper(), size if output_shape is None else output_shape)

    def gradient(dy: Tensor) -> Tensor:
        # TensorFlow does not transpose the sampling: it warps the gradient back.
        flat = arrangement.concat([rows, creation.ones_like(rows[:, :1])], 1)
        inverse = member("linalg.inv")(arrangement.reshape(flat, [-1, 3, 3]))
        back = arrangement.reshape(inverse / inverse[:, 2:, 2:], [-1, 9, 1, 1])[:, :8]
        return _warp(dy, back, interpolation.upper(), size)

    y = member("custom_gradient")(lambda _: (warped, gradient))(x)
    return types.identity(y, name)


def _warp(x: Tensor, rows: Tensor, interpolation: str, size: Any) -> Tensor:
    a, b, c, d, e, f, g, h = arrangement.unstack(rows, 8, 1)
    batch, *area, _ = arrangement.shape_of(x)
    v, u = (types.cast(creation.range_(n), dtypes.float32) for n in convert(size))
    v, per_image = v[:, None], creation.zeros([batch, 1, 1])
    depth = g * u + h * v + 1 + per_image
    places = (d * u + e * v + f) / depth, (a * u + b * v + c) / depth
    bordered = arrangement.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]])

    def read(*whole: Tensor) -> Tensor:
        indices = [
            types.cast(arithmetic.clip_by_value(i + 1, 0, types.cast(n + 1, i.dtype)), dtypes.int32)
            for i, n in zip(whole, area, strict=True)
        ]
        return gathers.gather_nd(bordered, arrangement.stack(indices, -1), batch_dims=1)

    if interpolation == "NEAREST":  # halves round away from zero
        return read(*(arithmetic.sign(i) * floor(arithmetic.absolute(i) + 0.5) for i in places))
    top, left = map(floor, places)
    down, across = (types.cast(i - floor(i), x.dtype)[..., None] for i in places)
    upper, lower = (
        (read(row, left + 1) - (first := read(row, left))) * across + first
        for row in (top, top + 1)
    )
    return (lower - upper) * down + upper
