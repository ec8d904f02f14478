"""Writing pictures as PNG files."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from torchtfutil.files import atomic_write

CHANNEL_COUNTS = (1, 3, 4)  # grey, RGB and RGBA


def save_png(pixels: np.ndarray, path: Path) -> None:
    """`pixels` are bytes, [height, width, channels]."""
    image = Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels)
    with atomic_write(path) as temporary:
        image.save(temporary, "PNG")


def tiled(pictures: Sequence[np.ndarray] | np.ndarray, columns: int | None = None) -> np.ndarray:
    """Row by row; near square unless `columns` is given."""
    columns = columns or math.ceil(math.sqrt(len(pictures)))
    height, width, channels = pictures[0].shape
    rows = math.ceil(len(pictures) / columns)
    grid = np.zeros([rows, height, columns, width, channels], np.uint8)
    for index, picture in enumerate(pictures):
        grid[index // columns, :, index % columns] = picture
    return grid.reshape(rows * height, columns * width, channels)
