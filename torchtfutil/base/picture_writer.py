"""Writing pictures as PNG and GIF files."""

import itertools
import math
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import GifImagePlugin, Image

from torchtfutil.base.files import atomic_write

CHANNEL_COUNTS = (1, 3, 4)  # grey, RGB and RGBA
_CLEAR = 255  # the palette index of transparent pixels


def as_image(pixels: np.ndarray) -> Image.Image:
    """`pixels` are bytes, [height, width, channels]."""
    return Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels)


def save_png(pixels: np.ndarray, path: Path) -> None:
    with atomic_write(path) as temporary:
        as_image(pixels).save(temporary, "PNG")


def write_gif(frames: Iterable[np.ndarray], file: IO[bytes], rate: float) -> None:
    """A loop of `rate` frames a second. Pillow's own `save` would hold all frames in memory."""
    for index, frame in enumerate(map(as_image, frames)):
        # GIF counts hundredths of a second, so the frames take turns at being the longer one.
        start, end = (round(100 * each / rate) for each in (index, index + 1))
        options: dict[str, Any] = {"duration": 10 * (end - start), "include_color_table": True}
        if frame.has_transparency_data:  # clear each frame, or it would show through the next
            frame = _with_clear_index(frame)
            options |= {"disposal": 2, "transparency": _CLEAR}
        else:
            frame = frame.convert("RGB").quantize()
        if not index:
            file.writelines(GifImagePlugin.getheader(frame.copy(), info={"loop": 0})[0])
        file.writelines(parts := GifImagePlugin.getdata(frame, **options))
        parts.clear()  # a class holds this list, until the garbage collector finds it
    file.write(b";")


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
