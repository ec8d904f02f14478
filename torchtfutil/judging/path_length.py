"""Perceptual path length (Karras et al. 2019 and 2020)."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch

from torchtfutil.base.devices import place_for_float64
from torchtfutil.base.errors import Error
from torchtfutil.judging.feature_network import FeatureNetwork
from torchtfutil.judging.generated_images import GeneratedImages
from torchtfutil.judging.metric_kinds import Metric
from torchtfutil.judging.shared_jobs import shared

EPSILON = 1e-4
_SECOND_END = 2**31  # how far the seeds of a path's two ends are apart


class PathLength:
    def __init__(
        self, images: GeneratedImages, network: FeatureNetwork, paths: Metric, batch: int
    ) -> None:
        self._images, self._network, self._paths, self._batch = images, network, paths, batch
        painter = images.painter
        if paths.space == "w" and not painter.has_w:
            raise Error(f"{painter.net.name} has no W. Use the metric ppl, which then walks in Z.")
        self.space = paths.space or ("w" if painter.has_w else "z")

    def mean(self) -> float:
        """Less the lowest and the highest hundredth. Every rank must call this."""
        blocks = shared(self.squared_speeds, len(self._images), self._images.block, "Paths")
        values = torch.cat(list(blocks)).double().numpy()
        low, high = (
            np.percentile(values, 1, method="lower"),
            np.percentile(values, 99, method="higher"),
        )
        return float(values[(low <= values) & (values <= high)].mean())

    def is_rounding(self) -> bool:
        """Whether the figure depends on the step, which that of a smooth function does not."""
        rows = range(min(self._images.block, len(self._images), 8))
        small, large = (float(self.squared_speeds(rows, EPSILON * n).mean()) for n in (1, 10))
        return max(small, large) > 2 * min(small, large)

    def squared_speeds(self, numbers: range, step: float = EPSILON) -> torch.Tensor:
        images, painter, rows = self._images, self._images.painter, self._images.filled(numbers)
        labels, ends = images.labels(rows), [images.latents(rows, n) for n in (0, _SECOND_END)]
        exact = place_for_float64(painter.net.device)
        places = torch.from_numpy(images.uniform(rows, 1) * self._paths.is_full).to(exact)
        pictures, speeds = [], []
        with _without_tf32():
            if self.space == "w":
                with images.noise_of(rows):
                    ends = [painter.to_w(z, labels) for z in ends]
            between, draw = (
                (_lerp, painter.from_w) if self.space == "w" else (_slerp, painter.from_latents)
            )
            a, b = (each.flatten(1).to(exact).double() for each in ends)
            for t in (places, places + step):
                point = between(a, b, t[:, None]).float().view(ends[0].shape).to(ends[0].device)
                with images.noise_of(rows):  # the same at both ends of a step
                    x = draw(point, labels, True)
                if self._paths.crops_face:
                    down, across = x.shape[2] // 8, x.shape[3] // 8
                    x = x[:, :, 3 * down : 7 * down, 2 * across : 6 * across]
                pictures.append((x[: len(numbers)] + 1) * 127.5)
            for x, y in zip(*(each.split(self._batch) for each in pictures), strict=True):
                speeds.append(self._network.distance_to(y)(x) / step**2)
        result = torch.cat(speeds).cpu()
        if not result.isfinite().all():
            raise Error(f"The distances between pictures of {painter.net.name} are not finite.")
        return result


def _lerp(a: torch.Tensor, b: torch.Tensor, t: torch.Tensor) -> torch.Tensor:
    return a + (b - a) * t


def _slerp(a: torch.Tensor, b: torch.Tensor, t: torch.Tensor) -> torch.Tensor:
    """On the sphere that latents lie near, since not every generator normalises them."""
    a, b = (x / x.norm(dim=1, keepdim=True) for x in (a, b))
    angle = (a * b).sum(1, keepdim=True).acos()
    return (
        math.sqrt(a.shape[1])
        * (a * (angle - t * angle).sin() + b * (t * angle).sin())
        / angle.sin()
    )


@contextmanager
def _without_tf32() -> Iterator[None]:
    """Even if the caller has asked for it: it rounds by more than a step moves a picture."""
    matmul = torch.backends.cuda.matmul
    with ExitStack() as undo:
        # With TF32 off for products, networks turn it off for convolutions too.
        if matmul.fp32_precision == "tf32":
            try:
                undo.callback(
                    torch.set_float32_matmul_precision, torch.get_float32_matmul_precision()
                )
                torch.set_float32_matmul_precision("highest")
            except RuntimeError:  # torch has two sets of switches, and refuses a mix of them
                undo.callback(setattr, matmul, "fp32_precision", "tf32")
                matmul.fp32_precision = "ieee"
        yield
