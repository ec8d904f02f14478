"""Fitting one picture to a network's channels, height and width."""

import enum
from pathlib import Path

import numpy as np
from PIL import Image

from torchtfutil.base import picture_reader
from torchtfutil.base.errors import Error, listing
from torchtfutil.base.picture_writer import CHANNEL_COUNTS

Shape = tuple[int, ...]  # channels, height and width
Size = tuple[int, int]  # width and height, as Pillow has them
#: Pillow's image, or bytes of [channels, height, width].
Picture = Image.Image | np.ndarray


class Fit(enum.StrEnum):
    """What becomes of a picture whose proportions are not the network's."""

    CROP = "crop"
    PAD = "pad"
    STRETCH = "stretch"


class Change(enum.IntFlag):
    """What was done to a picture."""

    REFRAMED = enum.auto()
    SHRUNK = enum.auto()
    ENLARGED = enum.auto()
    TURNED = enum.auto()
    MADE_GREY = enum.auto()
    MADE_COLOUR = enum.auto()
    MADE_OPAQUE = enum.auto()


RESIZED = Change.REFRAMED | Change.SHRUNK | Change.ENLARGED


def as_fit(fit: str) -> Fit:
    if fit not in list(Fit):
        raise Error(f"The fit must be one of {listing(Fit)}, not {fit!r}.")
    return Fit(fit)


def fit_picture(picture: str | Path | Picture, shape: Shape, fit: str = Fit.CROP) -> np.ndarray:
    """A picture or its file as bytes of `shape`, just as training would see it."""
    if isinstance(picture, str | Path):
        picture = picture_reader.read(Path(picture).expanduser(), keeps_alpha=shape[0] == 4)
    elif isinstance(picture, Image.Image):
        picture = picture_reader.as_shown(picture, keeps_alpha=shape[0] == 4)
    return fitted(picture, shape, as_fit(fit))[0]


def fitted(picture: Picture, shape: Shape, fit: Fit) -> tuple[np.ndarray, Change]:
    """An image must be in RGB or RGBA. A picture that has the shape already stays as it is."""
    channels, size, change = shape[0], (shape[2], shape[1]), Change(0)
    if isinstance(picture, np.ndarray):
        if picture.shape == tuple(shape):
            return picture, change
        if len(picture) == channels:  # each by itself, since they need not be colours
            planes = [_resized(Image.fromarray(each), size, fit) for each in picture]
            return np.stack([np.asarray(each) for each, _ in planes]), planes[0][1]
        require_convertible(len(picture), channels, "The picture")
        change = {1: Change.MADE_COLOUR, 4: Change.MADE_OPAQUE}.get(len(picture), change)
        stored = Image.fromarray(picture[0] if len(picture) == 1 else picture.transpose(1, 2, 0))
        picture = picture_reader.as_shown(stored, keeps_alpha=channels == 4)
    require_convertible(3, channels, "The picture")
    image, resizing = _resized(picture, size, fit)
    if channels == 1 and picture_reader.has_colour(image):
        return np.array(image.convert("L"))[None], change | resizing | Change.MADE_GREY
    return np.array(image).transpose(2, 0, 1)[:channels], change | resizing


def require_convertible(channels: int, wanted: int, what: str) -> None:
    if channels != wanted and not {channels, wanted} <= {*CHANNEL_COUNTS}:
        raise Error(
            f"{what} cannot give the network's {wanted} channels from {channels}: only grey, RGB "
            f"and RGBA are converted. Use an .npy file with {wanted}."
        )


def _resized(image: Image.Image, size: Size, fit: Fit) -> tuple[Image.Image, Change]:
    """Cuts and pads at whole pixels, so that a picture of the right scale stays sharp."""
    across, down = size[0] / image.width, size[1] / image.height
    kept, inner = image.size, size
    if fit == Fit.CROP:
        kept = _scaled(size, 1 / max(across, down))
    elif fit == Fit.PAD:
        inner = _scaled(image.size, min(across, down))
    is_reframed = (kept, inner) != (image.size, size) or (fit == Fit.STRETCH and across != down)
    change = Change.REFRAMED if is_reframed else Change(0)
    if kept != inner:
        change |= Change.ENLARGED if inner[0] > kept[0] or inner[1] > kept[1] else Change.SHRUNK
    return _centre(_centre(image, kept).resize(inner, Image.Resampling.LANCZOS), size), change


def _scaled(size: Size, factor: float) -> Size:
    return max(round(size[0] * factor), 1), max(round(size[1] * factor), 1)


def _centre(image: Image.Image, size: Size) -> Image.Image:
    """Pillow fills what lies outside the image with zeros: black, or transparent."""
    if size == image.size:
        return image
    left, top = int((image.width - size[0]) / 2), int((image.height - size[1]) / 2)
    return image.crop((left, top, left + size[0], top + size[1]))
