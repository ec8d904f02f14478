"""tf.image's pixel types, colour spaces and adjustments. Images are [..., H, W, C]."""

from collections.abc import Callable
from typing import Any

import numpy as np

from torchtfutil.compat.ir import dtypes
from torchtfutil.compat.ops import arithmetic, arrangement, types
from torchtfutil.compat.ops.arithmetic import clip_by_value, equal, greater, mod, where_v2
from torchtfutil.compat.ops.random_draws import random_uniform
from torchtfutil.compat.ops.reductions import reduce_max, reduce_mean, reduce_min, reduce_sum
from torchtfutil.compat.ops.registry import member, tf
from torchtfutil.compat.trace import Tensor, convert


@tf("image.convert_image_dtype")
def convert_image_dtype(
    image: Any, dtype: Any, saturate: bool = False, name: str | None = None
) -> Tensor:
    """Integers span 0 to their type's largest value, and floating-point numbers 0 to 1."""
    x, dtype = convert(image), dtypes.as_dtype(dtype)
    cast = member("saturate_cast") if saturate else types.cast
    if not (dtype.is_floating or dtype.is_integer):
        raise TypeError(f"pixels cannot have the type {dtype.name}")
    if x.dtype is dtype or (x.dtype.is_floating and dtype.is_floating):
        y = types.cast(x, dtype)
    elif dtype.is_floating:
        y = types.cast(x, dtype) * (1 / x.dtype.max)
    elif x.dtype.is_floating:
        y = x * (dtype.max + 0.5)
        y = cast(y if saturate or dtype.size > 2 else types.cast(y, dtypes.int32), dtype)
    else:  # torch has little arithmetic for unsigned types
        wide, ours, theirs = types.cast(x, dtypes.int64), x.dtype.max + 1, dtype.max + 1
        y = cast(wide // (ours // theirs) if ours > theirs else wide * (theirs // ours), dtype)
    return types.identity(y, name)


def _adjusted(
    image: Any, change: Callable[[Tensor], Tensor], saturate: bool = True, name: str | None = None
) -> Tensor:
    x = convert(image)
    y = change(x if x.dtype.is_floating else convert_image_dtype(x, dtypes.float32))
    return convert_image_dtype(y, x.dtype, saturate, name)


@tf("image.rgb_to_grayscale")
def rgb_to_grayscale(images: Any, name: str | None = None) -> Tensor:
    weights = [0.2989, 0.5870, 0.1140]
    return _adjusted(images, lambda x: reduce_sum(_colours(x) * weights, -1, True), False, name)


@tf("image.grayscale_to_rgb")
def grayscale_to_rgb(images: Any, name: str | None = None) -> Tensor:
    x = convert(images)
    x.set_shape([*x.dims[:-1], 1])
    return arrangement.concat([x] * 3, -1, name)


def _colours(images: Any) -> Tensor:
    x = convert(images)
    if not x.dtype.is_floating:
        raise TypeError(f"colours must be floating-point numbers, not {x.dtype.name}")
    return member("ensure_shape")(x, [*x.dims[:-1], 3])


def _recolouring(matrix: np.ndarray) -> Callable[[Any], Tensor]:
    return lambda images: reduce_sum(_colours(images)[..., None, :] * matrix, -1)


# ITU-R BT.601: luma, and the differences of blue and red from it.
_LUMA = np.array([0.299, 0.587, 0.114])
_TO_YUV = np.array([_LUMA, 0.4921110 * ([0, 0, 1] - _LUMA), 0.8772830 * ([1, 0, 0] - _LUMA)])
tf("image.rgb_to_yuv")(_recolouring(_TO_YUV))
tf("image.yuv_to_rgb")(_recolouring(np.linalg.inv(_TO_YUV)))


@tf("image.rgb_to_hsv")
def rgb_to_hsv(images: Any, name: str | None = None) -> Tensor:
    x = _colours(images)
    (red, green, blue), value = arrangement.unstack(x, 3, -1), reduce_max(x, -1)
    spread = value - reduce_min(x, -1)
    is_lit, is_coloured = greater(value, 0), greater(spread, 0)
    unit = where_v2(is_coloured, spread, 1) * 6
    hue = where_v2(equal(green, value), (blue - red) / unit + 2 / 6, (red - green) / unit + 4 / 6)
    hue = where_v2(is_coloured, where_v2(equal(red, value), (green - blue) / unit, hue), 0)
    saturation = where_v2(is_lit, spread / where_v2(is_lit, value, 1), 0)
    return arrangement.stack([mod(hue, 1), saturation, value], -1, name)


@tf("image.hsv_to_rgb")
def hsv_to_rgb(images: Any, name: str | None = None) -> Tensor:
    hue, saturation, value = arrangement.split(_colours(images), 3, -1)
    return arithmetic.multiply((_pure_colour(hue) - 1) * saturation + 1, value, name)


def _pure_colour(hue: Tensor) -> Tensor:
    distance = arithmetic.absolute(hue * 6 - [3, 2, 4])
    return clip_by_value(distance * [1, -1, -1] + [-1, 2, 2], 0, 1)


@tf("image.adjust_hue")
def adjust_hue(image: Any, delta: Any, name: str | None = None) -> Tensor:
    """Each pixel keeps its least and its greatest value, even if they are negative."""

    def change(x: Tensor) -> Tensor:
        least, greatest = reduce_min(x, -1, True), reduce_max(x, -1, True)
        hue = mod(rgb_to_hsv(x)[..., :1] + types.cast(delta, x.dtype), 1)
        return least + _pure_colour(hue) * (greatest - least)

    return _adjusted(image, change, False, name)


@tf("image.adjust_saturation")
def adjust_saturation(image: Any, saturation_factor: Any, name: str | None = None) -> Tensor:
    def change(x: Tensor) -> Tensor:
        hue, saturation, value = arrangement.split(rgb_to_hsv(x), 3, -1)
        saturation = clip_by_value(saturation * types.cast(saturation_factor, x.dtype), 0, 1)
        return hsv_to_rgb(arrangement.concat([hue, saturation, value], -1))

    return _adjusted(image, change, False, name)


@tf("image.adjust_brightness")
def adjust_brightness(image: Any, delta: Any) -> Tensor:
    return _adjusted(image, lambda x: x + types.cast(delta, x.dtype))


@tf("image.adjust_contrast")
def adjust_contrast(images: Any, contrast_factor: Any) -> Tensor:
    def change(x: Tensor) -> Tensor:
        mean = reduce_mean(x, [-3, -2], True)
        return (x - mean) * types.cast(contrast_factor, x.dtype) + mean

    return _adjusted(images, change)


@tf("image.adjust_gamma")
def adjust_gamma(image: Any, gamma: Any = 1, gain: Any = 1) -> Tensor:
    if not isinstance(gamma, Tensor) and gamma < 0:
        raise ValueError(f"gamma cannot be negative, got {gamma}")
    return _adjusted(image, lambda x: arithmetic.power(x, gamma) * gain)


def _between(lower: Any, upper: Any, seed: Any) -> Tensor:
    if not isinstance(upper - lower, Tensor) and upper < lower:
        raise ValueError(f"a random change cannot lie between {lower} and {upper}")
    return random_uniform([], lower, upper, seed=seed)


@tf("image.random_brightness")
def random_brightness(image: Any, max_delta: Any, seed: Any = None) -> Tensor:
    return adjust_brightness(image, _between(-max_delta, max_delta, seed))


@tf("image.random_hue")
def random_hue(image: Any, max_delta: Any, seed: Any = None) -> Tensor:
    return adjust_hue(image, _between(-max_delta, max_delta, seed))


@tf("image.random_contrast")
def random_contrast(image: Any, lower: Any, upper: Any, seed: Any = None) -> Tensor:
    return adjust_contrast(image, _between(lower, upper, seed))


@tf("image.random_saturation")
def random_saturation(image: Any, lower: Any, upper: Any, seed: Any = None) -> Tensor:
    return adjust_saturation(image, _between(lower, upper, seed))


@tf("image.per_image_standardization")
def per_image_standardization(image: Any) -> Tensor:
    """As in TensorFlow 1.15, integer pixels stay integers."""

    def change(x: Tensor) -> Tensor:
        centred = x - reduce_mean(x, [-3, -2, -1], True)
        variance = reduce_mean(centred * centred, [-3, -2, -1], True)
        height, width, channels = arrangement.shape_of(x)[-3:]
        least = arithmetic.truediv(1.0, types.cast(height * width * channels, x.dtype))
        return centred / arithmetic.sqrt(arithmetic.maximum(variance, least))

    return _adjusted(image, change)
