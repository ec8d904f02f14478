"""tf.image's measures of how alike two images are."""

import math
from typing import Any, NamedTuple

import numpy as np

from torchtfutil.compat.ir import dtypes, shapes
from torchtfutil.compat.ops import activations, arithmetic, arrangement, convolution, types
from torchtfutil.compat.ops.neural.colours import convert_image_dtype
from torchtfutil.compat.ops.reductions import reduce_mean, reduce_prod
from torchtfutil.compat.ops.registry import ending_in, tf
from torchtfutil.compat.trace import Tensor, convert
from torchtfutil.compat.trace.conversion import as_int, as_number


def _as_floats(a: Any, b: Any, max_val: Any) -> list[Tensor]:
    a, b = convert(a), convert(b)
    a.shape.with_rank_at_least(3)
    shapes.merge(a.dims[-3:], b.dims[-3:])
    given = (a, b, types.cast(max_val, a.dtype))
    return [convert_image_dtype(each, dtypes.float32) for each in given]


@tf("image.psnr")
def psnr(a: Any, b: Any, max_val: Any, name: str | None = None) -> Tensor:
    a, b, peak = _as_floats(a, b, max_val)
    error = reduce_mean(arithmetic.squared_difference(a, b), [-3, -2, -1])
    ratio = arithmetic.log(peak) * 2 - arithmetic.log(error)
    return arithmetic.multiply(ratio, 10 / math.log(10), name)


class _Window(NamedTuple):
    """The parameters that both kinds of SSIM end with."""

    filter_size: Any = 11
    filter_sigma: Any = 1.5
    k1: Any = 0.01
    k2: Any = 0.03


def _on_images(function: Any, x: Tensor) -> Tensor:
    """Applies a function of [N, H, W, C] to images with any leading axes."""
    *leading, height, width, channels = arrangement.shape_of(x)
    y = function(arrangement.reshape(x, [-1, height, width, channels]))
    return arrangement.reshape(y, [*leading, *arrangement.shape_of(y)[1:3], channels])


def _terms(a: Tensor, b: Tensor, peak: Tensor, window: _Window) -> tuple[Tensor, Tensor]:
    """For each channel: SSIM, and its part for contrast and structure."""
    size, sigma = as_int(window.filter_size), as_number(window.filter_sigma)
    if not 0 < size <= 255:
        raise ValueError(f"filter_size must be between 1 and 255, got {size}")
    bell = np.exp(-0.5 * ((np.arange(size) - (size - 1) / 2) / sigma) ** 2)
    taps = convert(np.outer(bell, bell)[..., None, None] / bell.sum() ** 2, a.dtype)
    taps = arrangement.tile(taps, [1, 1, arrangement.shape_of(a)[-1], 1])

    def blurred(x: Tensor) -> Tensor:
        return _on_images(lambda y: convolution.depthwise_conv2d(y, taps, 1, "VALID"), x)

    c1, c2 = (arithmetic.power(peak * k, 2) for k in (window.k1, window.k2))
    mean_a, mean_b = blurred(a), blurred(b)
    shared, apart = mean_a * mean_b * 2, mean_a * mean_a + mean_b * mean_b
    structure = (blurred(a * b) * 2 - shared + c2) / (blurred(a * a + b * b) - apart + c2)
    whole = (shared + c1) / (apart + c1) * structure
    return reduce_mean(whole, [-3, -2]), reduce_mean(structure, [-3, -2])


@tf("image.ssim")
@ending_in(_Window)
def ssim(img1: Any, img2: Any, max_val: Any, window: _Window) -> Tensor:
    a, b, peak = _as_floats(img1, img2, max_val)
    return reduce_mean(_terms(a, b, peak, window)[0], -1)


def _halved(x: Tensor) -> Tensor:
    # SAME padding averages an odd edge with nothing else, which equals repeating it.
    return convolution.pool(convolution.IMAGES, x, "avg", 2, 2, "SAME")


@tf("image.ssim_multiscale")
@ending_in(_Window)
def ssim_multiscale(
    img1: Any,
    img2: Any,
    max_val: Any,
    power_factors: Any = (0.0448, 0.2856, 0.3001, 0.2363, 0.1333),
    *,
    window: _Window,
) -> Tensor:
    a, b, peak = _as_floats(img1, img2, max_val)
    terms = []
    for _ in power_factors[1:]:
        terms.append(_terms(a, b, peak, window)[1])
        a, b = _on_images(_halved, a), _on_images(_halved, b)
    scales = activations.relu(arrangement.stack([*terms, _terms(a, b, peak, window)[0]], -1))
    return reduce_mean(reduce_prod(arithmetic.power(scales, power_factors), -1), -1)
