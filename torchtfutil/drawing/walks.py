"""Moving pictures along directions, and the contact sheet that shows them all."""

import math
import numbers
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from torchtfutil.base.errors import Error, whole_number
from torchtfutil.drawing.direction_files import Directions
from torchtfutil.drawing.latent_files import AnyPath, Latents
from torchtfutil.drawing.painter import Painter
from torchtfutil.drawing.points import Point, Source, as_latents, points_of
from torchtfutil.drawing.stills import layer_mask
from torchtfutil.network.network import Network

AMOUNTS = (-3, -2, -1, 0, 1, 2, 3)
_LARGEST_CELL, _SMALLEST_CELL = 256, 64
_LEFT, _TOP = 72, 20  # the margins of a sheet, for its captions


def walk(
    net: Network,
    seeds: Source,
    directions: Directions | AnyPath,
    index: int,
    amounts: float | Iterable[float] = AMOUNTS,
    layers: Iterable[int] | None = None,
    *,
    classes: int | Iterable[int] | None = None,
    truncation_psi: float | None = None,
    truncation_cutoff: int | None = None,
    noise: str | None = None,
) -> Latents:
    """What `generate` would draw, moved along direction `index` by each of the `amounts` in turn.

    They are in standard deviations, and are added after truncation, to the `layers` or to all.
    Pass the result to `generate` for pictures, or to `interpolate` for a film.
    """
    points = points_of(net, seeds, classes, truncation_psi, truncation_cutoff, noise)
    step, listed = step_of(points[0].painter, directions, index, layers), _checked(amounts)
    return as_latents([moved for each in points for moved in along(each, step, listed)])


def step_of(
    painter: Painter, directions: Directions | AnyPath, index: int, layers: Iterable[int] | None
) -> np.ndarray:
    """What one standard deviation adds to W."""
    found = directions if isinstance(directions, Directions) else Directions.load(directions)
    space, name = "w" if painter.has_w else "z", painter.net.name
    if (found.space, found.shape) != (space, painter.w_shape):
        raise Error(
            f"The directions are in a {found.space.upper()} of shape {list(found.shape)}, but "
            f"{name} has a {space.upper()} of {list(painter.w_shape)}. Find its own with "
            "`torchtfutil directions`."
        )
    if whole_number(index, "The direction", 0) >= len(found):
        raise Error(
            f"There is no direction {index}, only 0 to {len(found) - 1}. `torchtfutil directions "
            "--count` finds more."
        )
    step = found.components[index] * found.stdevs[index]
    return step if layers is None else step * layer_mask(painter, layers)


def along(point: Point, step: np.ndarray, amounts: Sequence[float]) -> Iterator[Point]:
    start = point.styles()
    for place, amount in enumerate(amounts):
        yield replace(point, name=f"{point.name}-step{place:02d}", w=start + amount * step)


def swing(
    point: Point, step: np.ndarray, amounts: Sequence[float], frames: int
) -> Iterator[Image.Image]:
    """A loop like a pendulum's between the outermost amounts, with `frames` for each quarter."""
    ends = amounts if len(set(amounts)) > 1 else [0, *amounts]
    middle, reach = (max(ends) + min(ends)) / 2, (max(ends) - min(ends)) / 2
    start, label, noise = point.styles(), point.label, point.noise_values()
    for index in range(4 * frames):
        amount = middle + reach * math.sin(math.pi / 2 * index / frames)
        yield point.drawn(start + amount * step, label, noise)


def _checked(amounts: Any) -> list[float]:
    listed = list(amounts) if isinstance(amounts, Iterable) else [amounts]
    if not listed or not all(isinstance(x, numbers.Real) and math.isfinite(x) for x in listed):
        raise Error(f"amounts must be one or more finite numbers, not {amounts!r}.")
    return listed


def contact_sheet(
    net: Network,
    directions: Directions | AnyPath,
    seed: Source = 0,
    amounts: float | Iterable[float] = AMOUNTS,
    layers: Iterable[int] | None = None,
    *,
    classes: int | None = None,
    truncation_psi: float | None = None,
    truncation_cutoff: int | None = None,
    noise: str | None = None,
) -> Image.Image:
    """One picture, moved as by `walk`: a row for each direction, and a column for each amount.

    The margins have their numbers. A cell's longer side is 64 to 256 pixels.
    """
    found = directions if isinstance(directions, Directions) else Directions.load(directions)
    point, *others = points_of(net, seed, classes, truncation_psi, truncation_cutoff, noise)
    if others:
        raise Error("A contact sheet shows one picture. Give one seed or W, and one class.")
    listed, layers = _checked(amounts), None if layers is None else list(layers)
    _, height, width = point.painter.image_shape
    side = max(height, width)
    scale = min(math.ceil(_SMALLEST_CELL / side), _LARGEST_CELL / side)
    width, height = math.ceil(width * scale), math.ceil(height * scale)
    method = Image.Resampling.LANCZOS if scale < 1 else Image.Resampling.NEAREST
    sheet = Image.new("RGB", (_LEFT + width * len(listed), _TOP + height * len(found)), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(13)
    for column, amount in enumerate(listed):
        centre = (_LEFT + (column + 0.5) * width, _TOP / 2)
        pen.text(centre, f"{amount:+g}" if amount else "0", "black", font, "mm")
    for row, share in enumerate(found.shares):
        top, step = _TOP + row * height, step_of(point.painter, found, row, layers)
        pen.text((4, top + height / 2), f"{row}: {share:.1%}", "black", font, "lm")
        for column, moved in enumerate(along(point, step, listed)):
            cell = moved.picture().resize((width, height), method).convert("RGBA")
            sheet.paste(cell, (_LEFT + column * width, top), cell)
    return sheet
