"""A network's pictures as Pillow's images."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from torchtfutil.base.arrays import as_tensor, as_type, view_as_numpy
from torchtfutil.base.errors import Error, listing, whole_number
from torchtfutil.base.picture_writer import CHANNEL_COUNTS, as_image, tiled
from torchtfutil.base.pixel_ranges import convert_images_to_uint8


def to_pil(
    image: Any, drange: Sequence[float] = (-1, 1), channels_first: bool | None = None
) -> Image.Image:
    """One picture, or a batch of one, as a PIL image. Floats span `drange`; integers are bytes.

    It has 1, 3 or 4 channels, or no axis for them. If both the first and the last axis could be
    the channels, the smaller is taken, unless `channels_first` says which.
    """
    return as_image(as_pixels(image, drange, channels_first))


def image_grid(
    images: Iterable[Any],
    columns: int | None = None,
    drange: Sequence[float] = (-1, 1),
    channels_first: bool | None = None,
) -> Image.Image:
    """A batch or list of pictures as one PIL image, filled row by row and near square by default.

    Each picture is read as `to_pil` reads it.
    """
    if columns is not None:
        whole_number(columns, "columns", 1)
    if not isinstance(images, Iterable) or getattr(images, "ndim", 3) < 3:
        raise Error("image_grid takes a batch or a list of pictures. For one picture, use to_pil.")
    cells = [as_pixels(each, drange, channels_first) for each in images]
    if len(shapes := dict.fromkeys(str(list(each.shape)) for each in cells)) != 1:
        raise Error(f"A grid needs pictures of one shape, but got {listing(shapes) or 'none'}.")
    return as_image(tiled(cells, columns))


def as_pixels(
    image: Any, drange: Sequence[float] = (-1, 1), channels_first: bool | None = None
) -> np.ndarray:
    """What `to_pil` takes, as bytes of [height, width, channels]."""
    if isinstance(image, Image.Image):
        if image.mode == "P" or len(image.getbands()) > 1:  # such as CMYK, which would pass as RGBA
            image = image.convert("RGBA" if image.has_transparency_data else "RGB")
        channels_first = False
    x = as_tensor(image, "A picture").detach()
    shape, x = list(x.shape), x[0] if x.ndim == 4 and len(x) == 1 else x
    if x.ndim == 2:
        x = x[:, :, None]
    elif x.ndim == 3 and (
        has_channels_first(x.shape) if channels_first is None else channels_first
    ):
        x = x.movedim(0, -1)
    if x.ndim != 3 or x.shape[2] not in CHANNEL_COUNTS or not x.numel():
        raise Error(
            f"An array of shape {shape} is not one picture with 1, 3 or 4 channels. For a batch, "
            "use image_grid, or to_pil on each picture."
        )
    if not x.is_floating_point():
        return _own_array(
            as_type(x * 255 if x.dtype == torch.bool else x, torch.uint8, "A picture")
        )
    if not x.isfinite().all():
        raise Error("A picture has values that are not finite. The network may have diverged.")
    if np.shape(drange) != (2,) or drange[0] == drange[1]:
        raise Error(f"drange must be two different values, for black and white, not {drange}.")
    return _own_array(convert_images_to_uint8(x, drange))


def _own_array(pixels: torch.Tensor) -> np.ndarray:
    """In NumPy's memory, since callers keep many pictures.

    torch's aligned blocks are cut from large free ones. A small one that is kept splits the space
    that the next call of the network needs, so the heap grows by far more than the picture.
    """
    return view_as_numpy(pixels).copy()


def has_channels_first(shape: Sequence[int]) -> bool:
    first, _, last = shape
    return first in CHANNEL_COUNTS and (last not in CHANNEL_COUNTS or first <= last)
