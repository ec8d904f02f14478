"""The resizing of TensorFlow 2 that filters: with `antialias`, or with a kernel such as Lanczos."""

import functools
import math
from collections.abc import Callable
from typing import Any

from torchtfutil.compat.graphs.nodes import FLOAT
from torchtfutil.compat.ops import arithmetic, arrangement, reductions, types
from torchtfutil.compat.ops.arithmetic import exp, sin, where_v2
from torchtfutil.compat.ops.registry import graph_op, member
from torchtfutil.compat.trace import Tensor


def _lanczos(radius: float, d: Any) -> Tensor:
    angle = arithmetic.maximum(d, 1e-3) * math.pi
    wave = sin(angle) * sin(angle / radius) * radius / (angle * angle)
    return where_v2(d > radius, 0.0, where_v2(d > 1e-3, wave, 1.0))


def _cubic(b: float, c: float, d: Any) -> Tensor:
    """Mitchell and Netravali's family."""
    near = (d * (12 - 9 * b - 6 * c) + (12 * b + 6 * c - 18)) * d * d + (6 - 2 * b)
    far = ((d * (-b - 6 * c) + (6 * b + 30 * c)) * d - (12 * b + 48 * c)) * d + (8 * b + 24 * c)
    return where_v2(d < 1.0, near, where_v2(d < 2.0, far, 0.0)) / 6.0


# Weights by distance, in pixels.
_KERNELS: dict[str, Callable[[Any], Tensor]] = {
    **{f"lanczos{radius}": functools.partial(_lanczos, float(radius)) for radius in (1, 3, 5)},
    "keyscubic": functools.partial(_cubic, 0.0, 0.5),
    "mitchellcubic": functools.partial(_cubic, 1 / 3, 1 / 3),
    "gaussian": lambda d: where_v2(d < 1.5, exp(d * d * -2.0), 0.0),
    "triangle": lambda d: arithmetic.maximum(1.0 - d, 0.0),
    "box": lambda d: (arithmetic.sign(0.5 - d) + 1.0) / 2.0,
}


@graph_op("ScaleAndTranslate")
def scale_and_translate(
    images: Tensor,
    size: Tensor,
    scale: Any,
    translation: Any,
    *,
    kernel_type: str = "lanczos3",
    antialias: bool = True,
) -> Tensor:
    if (kernel := _KERNELS.get(kernel_type.lower())) is None:
        raise ValueError(f"{kernel_type!r} is not a kernel")
    x = types.cast(images, FLOAT)
    for axis, equation in enumerate(("nhwc,yh->nywc", "nhwc,xw->nhxc")):
        length, step = arrangement.shape_of(x)[axis + 1], 1.0 / scale[axis]
        places = (_centres(size[axis]) * step - translation[axis] * step)[:, None]
        distances: Any = arithmetic.absolute(_centres(length) - places)
        if antialias:  # the kernel widens as the image shrinks
            distances = distances * arithmetic.truediv(1.0, arithmetic.maximum(step, 1.0))
        weights = kernel(distances)
        weights = member("div_no_nan")(weights, reductions.reduce_sum(weights, 1, True))
        is_inside = (places >= 0.0) & (places <= types.cast(length, FLOAT))
        x = member("einsum")(equation, x, where_v2(is_inside, weights, 0.0))
    return x


def _centres(count: Tensor) -> Any:
    return types.cast(member("range")(count), FLOAT) + 0.5
