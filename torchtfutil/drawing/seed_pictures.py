"""Pictures from seeds and from styles, and interpolations between them."""

import functools
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from torchtfutil.base import picture_writer
from torchtfutil.base.errors import Error
from torchtfutil.base.pil_images import as_pixels
from torchtfutil.drawing.seeds import seed_latents
from torchtfutil.network.network import Network
from torchtfutil.storage.network_choice import is_picture


@dataclass
class Painter:
    """Draws with one generator. `noise_seed` seeds its random ops; None seeds them afresh."""

    net: Network
    labels: list[Any]
    kwargs: dict[str, Any]
    noise_seed: int | None = 0

    def _reseed(self) -> None:
        torch.manual_seed(secrets.randbits(63) if self.noise_seed is None else self.noise_seed)

    def _draw(self, net: Network, inputs: Sequence[Any], kwargs: dict[str, Any]) -> np.ndarray:
        """The largest of the outputs that are pictures, as bytes."""
        self._reseed()
        outputs = net.run(*inputs, return_as_list=True, **kwargs)
        images = max((each for each in outputs if is_picture(each.shape)), key=np.size)
        if not np.isfinite(images).all():
            raise Error(
                f"{net.name} gave values that are not finite. Its weights may have diverged."
            )
        return as_pixels(images[0])

    def from_latents(self, latents: np.ndarray) -> np.ndarray:
        return self._draw(self.net, [latents, *self.labels], self.kwargs)

    @functools.cached_property
    def has_styles(self) -> bool:
        """Whether a component makes the whole picture, from one style for each layer."""
        part = self.net.components.get("synthesis")
        if not (part and len(part.input_shape) == 3 and any(map(is_picture, part.output_shapes))):
            return False
        fixed = {name: False for name in self.kwargs if name == "randomize_noise"}
        steady = Painter(self.net, self.labels, self.kwargs | fixed)
        whole, split = (
            steady.from_latents(seed_latents(self.net, 0)),
            steady.from_styles(steady.styles(0)),
        )
        return whole.shape == split.shape and np.allclose(whole, split, rtol=0, atol=1)

    @torch.no_grad()
    def styles(self, seed: int) -> list[np.ndarray]:
        """The inputs of the synthesis network as it gets them, which is after truncation."""
        part = self.net.components.synthesis
        layers = [f"{part.name}/{name}" for name in part.input_names]
        self._reseed()
        inputs = (seed_latents(self.net, seed), *self.labels)
        found = self.net.get_activations(*inputs, layers=layers, **self.kwargs)
        return [each.numpy(force=True) for each in found.values()]

    def from_styles(self, styles: list[np.ndarray]) -> np.ndarray:
        part = self.net.components.synthesis
        kwargs = {name: x for name, x in self.kwargs.items() if name == "randomize_noise"}
        return self._draw(part, styles, {} if part._body.unread_arguments(kwargs) else kwargs)


def interpolation(painter: Painter, seeds: Sequence[int], frames: int) -> Iterator[np.ndarray]:
    """`frames` pictures from each seed to the next, and from the last back to the first."""
    points = [
        painter.styles(x) if painter.has_styles else [seed_latents(painter.net, x)] for x in seeds
    ]
    for start, end in zip(points, [*points[1:], points[0]], strict=True):
        for share in np.arange(frames) / frames:
            if painter.has_styles:
                yield painter.from_styles(
                    [a + (b - a) * share for a, b in zip(start, end, strict=True)]
                )
            else:
                yield painter.from_latents(_along_arc(start[0], end[0], share))


def _along_arc(start: np.ndarray, end: np.ndarray, share: float) -> np.ndarray:
    """A straight line would pass through latents that are shorter than any seen in training."""
    cosine = np.vdot(start, end) / (np.linalg.norm(start) * np.linalg.norm(end))
    angle = np.arccos(np.clip(cosine, -1, 1))
    if np.sin(angle) < 1e-6:
        return start + (end - start) * share
    return (np.sin((1 - share) * angle) * start + np.sin(share * angle) * end) / np.sin(angle)


def style_mixing(
    painter: Painter, rows: Sequence[int], columns: Sequence[int], layers: Sequence[int] | None
) -> np.ndarray:
    """Each row's seed with the `layers` of each column's, framed by the seeds' own pictures."""
    if not painter.has_styles:
        raise Error(
            f"{painter.net.name} has no styles to mix: that needs a component `synthesis` which "
            "makes the picture from one style for each layer, as in StyleGAN. Leave out --mix."
        )
    count = painter.net.components.synthesis.input_shape[1]
    layers = list(range((count + 1) // 2) if layers is None else layers)
    if max(layers) >= count:
        raise Error(f"--styles cannot take {max(layers)}: {painter.net.name} has 0 to {count - 1}.")
    styles = {seed: painter.styles(seed) for seed in {*rows, *columns}}
    cells = [painter.from_styles(styles[seed]) for seed in columns]
    cells.insert(0, np.zeros_like(cells[0]))
    for row in rows:
        cells.append(painter.from_styles(styles[row]))
        for column in columns:
            mixed = styles[row][0].copy()
            mixed[:, layers] = styles[column][0][:, layers]
            cells.append(painter.from_styles([mixed, *styles[row][1:]]))
    return picture_writer.tiled(cells, len(columns) + 1)
