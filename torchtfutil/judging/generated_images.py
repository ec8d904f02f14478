"""A generator's pictures for metrics. No draw depends on the batch size or on the ranks."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from torchtfutil.base.draws import seeded
from torchtfutil.base.errors import Error
from torchtfutil.base.pixel_ranges import convert_images_to_uint8
from torchtfutil.datasets.data import TrainingSet
from torchtfutil.drawing.painter import Painter
from torchtfutil.drawing.seeds import seed_latents
from torchtfutil.network.network import Network

_PIXELS_IN_BLOCK, _MOST_IN_BLOCK = 2**20, 64


def own_painter(generator: Network, device: torch.device, in_float32: bool = False) -> Painter:
    """Without truncation, and on a copy, since a call may change a network's state."""
    Painter(generator)  # refuses what is no generator, before it is copied
    network = copy.deepcopy(generator).to(device).eval().freeze()
    return Painter(network.float() if in_float32 else network).untruncated


class GeneratedImages:
    """Image `i` has the latent of the seed `seed * count + i`, and the label of a real image.

    A network draws the noise of a whole call at once. So it is always called on the same blocks
    of images, whose size follows from that of the pictures alone.
    """

    def __init__(self, painter: Painter, count: int, seed: int, reals: TrainingSet | None) -> None:
        self.painter, self._count, self._seed, self._reals = painter, count, seed, reals
        fitting = _PIXELS_IN_BLOCK // math.prod(painter.image_shape[1:])
        self._fixed_rows = painter.net.input_shape[0]
        self.block = self._fixed_rows or min(max(fitting, 1), _MOST_IN_BLOCK)
        if reals is None and painter.num_classes is None:
            raise Error(f"{painter.net.name} takes class numbers. Give --data, to draw them from.")

    def __len__(self) -> int:
        return self._count

    def take(self, numbers: range) -> torch.Tensor:
        """As bytes. `numbers` must begin at the start of a block."""
        parts = []
        for start in numbers[:: self.block]:
            rows = self.filled(range(start, min(start + self.block, numbers.stop)))
            with self.noise_of(rows):
                parts.append(self.painter.from_latents(self.latents(rows), self.labels(rows), True))
        pictures = torch.cat(parts)[: len(numbers)]
        if not pictures.isfinite().all():
            raise Error(f"{self.painter.net.name} makes pictures that are not finite.")
        return convert_images_to_uint8(pictures)

    def filled(self, rows: range) -> range:
        return range(rows.start, rows.start + (self._fixed_rows or len(rows)))

    def latents(self, rows: range, offset: int = 0) -> torch.Tensor:
        seeds = [(self._seed * self._count + offset + row) % 2**32 for row in rows]
        net = self.painter.net
        return torch.from_numpy(seed_latents(net, seeds)).to(net.device, torch.float32)

    def labels(self, rows: range) -> torch.Tensor | None:
        painter, reals = self.painter, self._reals
        if painter.num_classes == 0:
            return None
        if reals is None:
            return painter.labels((self.uniform(rows, 0) * painter.num_classes).astype(int))
        labels = reals.labels_of(list((self.uniform(rows, 0) * len(reals.images)).astype(int)))
        return torch.from_numpy(labels).reshape(len(rows), *painter.net.input_shapes[1][1:])  # type: ignore[arg-type]

    def uniform(self, rows: range, purpose: int) -> np.ndarray:
        return np.random.default_rng([self._seed, rows.start, purpose, 1]).random(len(rows))

    @contextmanager
    def noise_of(self, rows: range) -> Iterator[None]:
        seed = np.random.default_rng([self._seed, rows.start, 0, 2]).integers(2**62)
        with seeded(int(seed), self.painter.net.device):
            yield
