"""Conversions between pixels and the range that networks use, for `run`'s transforms."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from torchtfutil.base.arrays import as_tensor
from torchtfutil.base.errors import Error
from torchtfutil.base.maths import saturate_cast


def convert_images_from_uint8(
    images: Any, drange: Sequence[float] = (-1, 1), nhwc_to_nchw: bool = False
) -> torch.Tensor:
    """Bytes to float32, with 0 and 255 at the ends of `drange`."""
    low, high = drange
    scaled = as_tensor(images, "images").float() * ((high - low) / 255) + low
    return scaled.movedim(-1, 1) if nhwc_to_nchw else scaled


def convert_images_to_uint8(
    images: Any, drange: Sequence[float] = (-1, 1), nchw_to_nhwc: bool = False, shrink: int = 1
) -> torch.Tensor:
    """`drange` to bytes. Halves round up, where `run(out_dtype=)` rounds them to even."""
    low, high = drange
    gain = 255 / (high - low)
    small = shrink_images(as_tensor(images, "images").float(), shrink)
    pixels = saturate_cast(small * gain + (0.5 - low * gain), torch.uint8)
    return pixels.movedim(1, -1) if nchw_to_nhwc else pixels


def parse_range(text: str | None) -> tuple[float, float] | None:
    if text is None:
        return None
    try:
        low, high = map(float, text.split(","))
    except ValueError:
        low = high = math.nan
    if not (math.isfinite(high - low) and low < high):
        raise Error(f"{text!r} is no range. Write black and white, as in -1,1 or 0,255.")
    return low, high


def shrink_images(images: torch.Tensor, factor: int) -> torch.Tensor:
    if factor <= 1:
        return images
    if images.ndim != 4 or min(images.shape[2:]) < factor:
        raise Error(
            f"Cannot shrink a tensor of shape {list(images.shape)} by {factor}: that needs "
            f"[batch, channels, height, width], at least {factor} high and wide."
        )
    return F.avg_pool2d(images if images.is_floating_point() else images.float(), factor)
