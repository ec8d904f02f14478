"""Writing pictures as PNG and GIF files."""

import itertools
import math
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image

from torchtfutil.base.files import atomic_write

CHANNEL_COUNTS = (1, 3, 4)  # grey, RGB and RGBA
_CLEAR = 255  # the palette index of transparent pixels


def as_image(pixels: np.ndarray) -> Image.Image:
    """`pixels` are bytes, [height, width, channels]."""
    return Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels)


def save_png(pixels: np.ndarray, path: Path) -> None:
    with atomic_write(path) as temporary:
        as_image(pixels).save(temporary, "PNG")


def save_gif(frames: Iterable[np.ndarray], path: Path, rate: int) -> None:
    with atomic_write(path) as temporary, temporary.open("wb") as file:
        write_gif(frames, file, rate)


def write_gif(frames: Iterable[np.ndarray], file: IO[bytes], rate: int) -> None:
    """A loop of `rate` frames a second, as nearly as GIF's hundredths of a second allow."""
    rest = map(as_image, frames)
    first = next(rest)
    options: dict[str, Any] = {"duration": 10 * round(100 / rate), "loop": 0}
    if first.has_transparency_data:  # clear each frame, or it would show through the next
        first, rest = _with_clear_index(first), map(_with_clear_index, rest)
        options |= {"disposal": 2, "transparency": _CLEAR, "optimize": False}
    first.save(file, "GIF", save_all=True, append_images=rest, **options)


def _with_clear_index(frame: Image.Image) -> Image.Image:
    """Quantizes the colours alone, because Pillow quantizes RGBA coarsely, even a few colours."""
    indexed = frame.convert("RGB").quantize(_CLEAR)
    indexed.putpalette(bytes(indexed.getpalette() or ()).ljust(3 * 256, b"\0"))
    indexed.paste(_CLEAR, mask=frame.getchannel("A").point(lambda alpha: 255 * (alpha < 128)))
    return indexed


def tiled(
    pictures: Iterable[np.ndarray], columns: int | None = None, count: int | None = None
) -> np.ndarray:
    """One grid of the pictures, filled row by row. It is near square unless `columns` is given.

    Given their `count`, it takes them one at a time, and keeps none.
    """
    if count is None:
        count = len(pictures := list(pictures))
    columns = columns or math.ceil(math.sqrt(count))
    rest = iter(pictures)
    height, width, channels = (first := next(rest)).shape
    rows = math.ceil(count / columns)
    grid = np.zeros([rows, height, columns, width, channels], np.uint8)
    for index, picture in enumerate(itertools.chain([first], rest)):
        grid[index // columns, :, index % columns] = picture
    return grid.reshape(rows * height, columns * width, channels)
