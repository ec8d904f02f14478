"""A JPEG's pixels with TensorFlow's settings of libjpeg: the fast transform, and smooth colour.

Pillow offers the fast transform only together with blocky colour. So it is asked for the planes,
which are then smoothed and mixed here with libjpeg's rounding.
"""

from typing import Any

import numpy as np


def read(
    image: Any,
    channels: int,
    ratio: int = 1,
    is_smooth: bool = True,
    is_fast: bool = True,
    window: Any = None,
) -> np.ndarray:
    """`image` is an open file whose pixels Pillow has not read yet.

    `window` is the top, left, height and width of the part that will be cut out.
    """
    if channels not in (0, 1, 3):
        raise ValueError(f"a JPEG has 1 or 3 channels, not {channels}")
    steps = _colour_steps(image, ratio) if is_smooth and channels != 1 else (1, 1)
    is_by_hand = is_fast and steps in ((2, 1), (2, 2), (1, 2))
    mode = "L" if channels == 1 else "YCbCr" if is_by_hand else None
    image.draft(mode, (image.width / ratio, image.height / ratio))
    image.decoderconfig = (ratio, is_fast)
    if is_by_hand:
        luma, blue, red = map(np.asarray, image.split())
        if window is not None and steps[0] == 2:
            # libjpeg reads from the start of a block, and smooths only within what it reads.
            _, left, _, width = window.tolist()
            first, last = left - left % (16 // ratio), left + width - 1
            columns = np.arange(image.width).clip(first, last)
            blue, red = (x.take(columns, 1, mode="clip") for x in (blue, red))
            steps = (2, 1) if last - first < 2 else steps
        return _mixed(luma, blue, red, steps=steps)
    pixels = np.atleast_3d(image)
    if image.mode == "CMYK":
        if channels == 1:
            raise ValueError("a CMYK JPEG cannot be decoded to grey")
        light = (255 - pixels if "adobe" in image.info else pixels).astype(np.uint16)
        return (light[..., :3] * light[..., 3:] // 255).astype(np.uint8)
    return pixels.repeat(3, 2) if channels == 3 and image.mode == "L" else pixels


def _colour_steps(image: Any, ratio: int) -> tuple[int, int]:
    """How many pixels across and down share a colour sample, where libjpeg smooths those."""
    if image.mode != "RGB" or image.info.get("adobe_transform") == 0 or ratio == 8:
        return 1, 1
    (_, across, down, _), (_, blue_across, blue_down, _), red = image.layer
    steps = across // blue_across, down // blue_down
    is_narrow = steps[0] == 2 and image.width <= 4 * ratio
    is_scaled_away = ratio > 1 and steps == (2, 2)
    return (1, 1) if is_narrow or is_scaled_away or red[1:3] != (blue_across, blue_down) else steps


def _doubled(x: np.ndarray, axis: int, offsets: tuple[int, int], shift: int) -> np.ndarray:
    """Each sample gives two, of three parts itself and one part the nearer neighbour."""
    result = np.empty((*x.shape[: axis + 1], 2, *x.shape[axis + 1 :]), x.dtype)
    rows, (first, second) = np.moveaxis(x, axis, 0), np.moveaxis(result, (axis + 1, axis), (0, 1))
    np.add(3 * rows, offsets[0], out=first)
    np.add(first, offsets[1] - offsets[0], out=second)
    first[1:] += rows[:-1]
    first[0] += rows[0]
    second[:-1] += rows[1:]
    second[-1] += rows[-1]
    result >>= shift
    return result.reshape(-1, x.shape[1]) if axis == 0 else result.reshape(x.shape[0], -1)


def _smoothed(plane: np.ndarray, steps: tuple[int, int]) -> np.ndarray:
    x = plane[:: steps[1], :: steps[0]].astype(np.int16)
    if steps == (2, 2):
        x = _doubled(_doubled(x, 0, (0, 0), 0), 1, (8, 7), 4)
    else:
        x = _doubled(x, steps[0] - 1, (1, 2), 2)
    return x[: plane.shape[0], : plane.shape[1]].astype(np.int32) - 128


def _mixed(luma: np.ndarray, blue: Any, red: Any, *, steps: tuple[int, int]) -> np.ndarray:
    blue, red = _smoothed(blue, steps), _smoothed(red, steps)
    pixels = np.empty((*luma.shape, 3), np.uint8)
    # The weights of the JFIF standard, in 65,536ths.
    for index, change in enumerate((91881 * red, -22554 * blue - 46802 * red, 116130 * blue)):
        change += 2**15
        change >>= 16
        change += luma
        pixels[..., index] = change.clip(0, 255, out=change)
    return pixels
