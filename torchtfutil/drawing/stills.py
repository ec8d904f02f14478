"""Pictures from seeds and from W, and mixtures of their styles."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from PIL import Image

from torchtfutil.base.errors import Error
from torchtfutil.base.picture_writer import as_image, tiled
from torchtfutil.base.pil_images import as_pixels
from torchtfutil.drawing.latent_files import Latents
from torchtfutil.drawing.noise_modes import Noise
from torchtfutil.drawing.painter import Painter
from torchtfutil.drawing.points import Point, Source, as_latents, points_of
from torchtfutil.network.network import Network


def generate(
    net: Network,
    seeds: Source,
    *,
    classes: int | Iterable[int] | None = None,
    truncation_psi: float | None = None,
    truncation_cutoff: int | None = None,
    noise: str | None = None,
) -> list[Image.Image]:
    """A picture for each seed, in each of the `classes`, as `torchtfutil generate` draws it.

    `seeds` is a number, `Latents`, the path of a file of W, or a list of any of these. `noise` is
    "seed", "stored", "random" or "none". A W is truncated only if `truncation_psi` is given.
    The network's variables and torch's random numbers are left as they were.
    """
    points = points_of(net, seeds, classes, truncation_psi, truncation_cutoff, noise)
    return [each.picture() for each in points]


def map_seeds(
    net: Network,
    seeds: Source,
    *,
    classes: int | Iterable[int] | None = None,
    truncation_psi: float | None = None,
    truncation_cutoff: int | None = None,
    noise: str | None = None,
) -> Latents:
    """The W of each picture that `generate` draws with these arguments, or else its Z."""
    return as_latents(points_of(net, seeds, classes, truncation_psi, truncation_cutoff, noise))


def mix_styles(
    net: Network,
    rows: Source,
    columns: Source,
    layers: Iterable[int] | None = None,
    *,
    classes: int | Iterable[int] | None = None,
    truncation_psi: float | None = None,
    truncation_cutoff: int | None = None,
    noise: str | None = None,
) -> Image.Image:
    """A grid of each row with the `layers` of each column, framed by their own pictures.

    Rows and columns are what `generate` takes. By default, the first half of the layers is mixed,
    and the noise is the stored one.
    """
    options = (classes, truncation_psi, truncation_cutoff, noise, Noise.STORED)
    return mixing_grid(points_of(net, rows, *options), points_of(net, columns, *options), layers)


def mixing_grid(
    rows: Sequence[Point], columns: Sequence[Point], layers: Iterable[int] | None
) -> Image.Image:
    painter = rows[0].painter
    if not painter.has_w:
        raise Error(
            f"{painter.net.name} has no styles to mix: that needs a synthesis network which "
            "makes the picture from one style for each layer, as in StyleGAN. Leave out --mix."
        )
    half = range((painter.w_shape[-2] + 1) // 2)
    is_taken = layer_mask(painter, half if layers is None else layers)
    first = next((x for x in (*rows, *columns) if not x.keeps_noise), rows[0])
    given, shared = [each.styles() for each in columns], first.noise_values()

    def cell(point: Point, w: np.ndarray) -> np.ndarray:
        drawer, noise = (point, point.own_noise) if point.keeps_noise else (first, shared)
        return as_pixels(drawer.drawn(w, point.label, noise))

    def cells() -> Iterator[np.ndarray]:
        channels, height, width = painter.image_shape
        yield np.zeros([height, width, channels], np.uint8)
        yield from map(cell, columns, given)
        for row in rows:
            yield cell(row, own := row.styles())
            yield from (cell(row, np.where(is_taken, other, own)) for other in given)

    return as_image(tiled(cells(), len(columns) + 1, (len(rows) + 1) * (len(columns) + 1)))


def layer_mask(painter: Painter, layers: Iterable[int]) -> np.ndarray:
    """[layers, 1], true for the given ones."""
    name, chosen = painter.net.name, list(layers)
    if not painter.has_w:
        raise Error(f"{name} has no W, so its layers cannot be changed apart. Leave out --layers.")
    count = painter.w_shape[-2]
    for wrong in (x for x in chosen if x not in range(count)):
        raise Error(f"There is no layer {wrong}: {name} has 0 to {count - 1}.")
    return np.isin(np.arange(count), chosen)[:, None]
