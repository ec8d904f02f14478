"""tf.image's crops, flips and edges. Images are [..., H, W, C]."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from torchtfutil.compat.ir import dtypes
from torchtfutil.compat.ops import arithmetic, arrangement, branches, convolution, subscripts, types
from torchtfutil.compat.ops.arithmetic import maximum, minimum
from torchtfutil.compat.ops.neural import resizes
from torchtfutil.compat.ops.random_draws import random_uniform
from torchtfutil.compat.ops.reductions import reduce_sum
from torchtfutil.compat.ops.registry import named, tf
from torchtfutil.compat.trace import Tensor, convert, tracer
from torchtfutil.compat.trace.conversion import as_ints, as_number, as_sizes, static


def _as_image(image: Any) -> Tensor:
    """As in TensorFlow, a tensor of unknown rank is taken for one image."""
    x = convert(image)
    if x.static_shape is None:
        x = types.identity(x)
        x.set_shape([None] * 3)
    x.shape.with_rank_at_least(3)
    return x


def _area(x: Tensor) -> Tensor:
    return arrangement.shape_of(x)[-3:-1]


def _pair(height: Any, width: Any) -> Tensor:
    return convert([height, width], dtypes.int32)


@tf("image.flip_left_right")
def flip_left_right(image: Any) -> Tensor:
    return _as_image(image)[..., ::-1, :]


@tf("image.flip_up_down")
def flip_up_down(image: Any) -> Tensor:
    return _as_image(image)[..., ::-1, :, :]


@tf("image.transpose", "image.transpose_image")
def transpose(image: Any, name: str | None = None) -> Tensor:
    x = _as_image(image)
    return arrangement.transpose(x, [*range(x.rank - 3), -2, -3, -1], name)


def _random_flip(flip: Callable[[Any], Tensor], image: Any, seed: Any = None) -> Tensor:
    x = _as_image(image)
    if x.rank == 3:
        is_flipped = arithmetic.less(random_uniform([], seed=seed), 0.5)
        return branches.cond(is_flipped, lambda: flip(x), lambda: x)
    draws = random_uniform(arrangement.shape_of(x)[:1], seed=seed)
    return arithmetic.where(arithmetic.greater(draws, 0.5), flip(x), x)


tf("image.random_flip_left_right")(named("random_flip", partial(_random_flip, flip_left_right)))
tf("image.random_flip_up_down")(named("random_flip", partial(_random_flip, flip_up_down)))


@tf("image.rot90")
def rot90(image: Any, k: Any = 1, name: str | None = None) -> Tensor:
    x, turns = _as_image(image), arithmetic.mod(convert(k, dtypes.int32), 4)
    choices = [
        lambda: x,
        lambda: transpose(flip_left_right(x)),
        lambda: flip_up_down(flip_left_right(x)),
        lambda: flip_left_right(transpose(x)),
    ]
    known = tracer.static_value(turns)
    y = branches.switch_case(turns, choices) if known is None else choices[int(known)]()
    return types.identity(y, name)


@tf("image.crop_to_bounding_box")
def crop_to_bounding_box(
    image: Any, offset_height: Any, offset_width: Any, target_height: Any, target_width: Any
) -> Tensor:
    x = _as_image(image)
    begin = [*[0] * (x.rank - 3), offset_height, offset_width, 0]
    size = [*[-1] * (x.rank - 3), target_height, target_width, -1]
    return subscripts.slice_(x, begin, size)


@tf("image.pad_to_bounding_box")
def pad_to_bounding_box(
    image: Any, offset_height: Any, offset_width: Any, target_height: Any, target_width: Any
) -> Tensor:
    x = _as_image(image)
    before, target = _pair(offset_height, offset_width), _pair(target_height, target_width)
    widths = zip(before, target - before - _area(x), strict=True)
    y = arrangement.pad(x, [*[[0, 0]] * (x.rank - 3), *widths, [0, 0]])
    y.set_shape([*x.dims[:-3], *static(as_sizes(target)), x.dims[-1]])
    return y


@tf("image.resize_with_crop_or_pad", "image.resize_image_with_crop_or_pad")
def resize_with_crop_or_pad(image: Any, target_height: Any, target_width: Any) -> Tensor:
    x, target = _as_image(image), _pair(target_height, target_width)
    top, left = maximum((_area(x) - target) // 2, 0)
    y = crop_to_bounding_box(x, top, left, *minimum(_area(x), target))
    top, left = maximum((target - _area(x)) // 2, 0)
    return pad_to_bounding_box(y, top, left, *target)


@tf("image.resize_image_with_pad")
def resize_image_with_pad(
    image: Any, target_height: Any, target_width: Any, method: Any = 0, align_corners: bool = False
) -> Tensor:
    x, target = _as_image(image), types.cast(_pair(target_height, target_width), dtypes.float64)
    area = types.cast(_area(x), dtypes.float64)
    area = area / maximum(*(area / target))
    y = resizes.resize(x, types.cast(area, dtypes.int32), method, align_corners)
    top, left = types.cast(maximum((target - area) / 2, 0), dtypes.int32)
    return pad_to_bounding_box(y, top, left, target_height, target_width)


@tf("image.central_crop")
def central_crop(image: Any, central_fraction: Any) -> Tensor:
    x, fraction = _as_image(image), as_number(central_fraction)
    if not 0 < fraction <= 1:
        raise ValueError(f"central_fraction must be in (0, 1], got {fraction}")
    sizes = [types.cast(size, dtypes.float64) for size in _area(x)]
    top, left = (types.cast((size - size * fraction) / 2, dtypes.int32) for size in sizes)
    height, width = _area(x)
    return crop_to_bounding_box(x, top, left, height - top * 2, width - left * 2)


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
