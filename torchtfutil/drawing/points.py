"""What a picture is drawn from: a seed or a row of a file, with its class and its noise."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from PIL import Image

from torchtfutil.base.draws import seeded
from torchtfutil.base.errors import Error, listing, warn
from torchtfutil.base.pil_images import to_pil
from torchtfutil.drawing import noise_modes
from torchtfutil.drawing.latent_files import Latents
from torchtfutil.drawing.noise_modes import Noise, NoiseValues
from torchtfutil.drawing.painter import Painter
from torchtfutil.drawing.seeds import checked_seed, seed_latents, seed_noise
from torchtfutil.network.network import Network

#: A seed, `Latents`, the path of a file of them, or a list of any of these.
Source = Any


@dataclass(frozen=True, slots=True)
class Point:
    """It is drawn from the first that it has of `w`, `z` and `seed`. Both arrays have one row."""

    painter: Painter
    name: str
    noise: Noise
    seed: int | None = None
    w: Any = None
    z: Any = None
    class_index: int | None = None
    own_noise: NoiseValues = field(default_factory=dict)

    @property
    def label(self) -> torch.Tensor | None:
        return None if self.class_index is None else self.painter.labels([self.class_index])

    @property
    def keeps_noise(self) -> bool:
        """Whether it has its own in a film or a mixture, where the others share one."""
        return bool(self.own_noise) or self.noise is Noise.NONE

    def named(self, name: str) -> "Point":
        return replace(self, name=name)

    def latents(self) -> Any:
        return seed_latents(self.painter.net, self.seed or 0) if self.z is None else self.z

    @torch.no_grad()
    def styles(self) -> np.ndarray:
        """Its W, or the Z that stands in for that."""
        if self.w is not None:
            return self.w
        with seeded(self.seed or 0, self.painter.net.device):
            return self.painter.to_w(self.latents(), self.label).numpy(force=True)

    def noise_values(self) -> NoiseValues:
        if self.noise is Noise.SEED:
            return seed_noise(self.painter.net, self.seed or 0)
        return self.own_noise

    def picture(self) -> Image.Image:
        if self.w is not None:
            return self.drawn(self.w, self.label, self.noise_values())
        return self._render(self.painter.from_latents, self.latents(), self.label, None)

    def drawn(self, w: Any, label: Any, noise: NoiseValues) -> Image.Image:
        """Another picture, with the random numbers of this one."""
        return self._render(self.painter.from_w, w, label, noise)

    @torch.no_grad()
    def _render(self, draw: Any, x: Any, label: Any, noise: NoiseValues | None) -> Image.Image:
        values = self.noise_values() if noise is None else noise
        with noise_modes.applied(self.painter, self.noise, self.seed or 0, values) as is_random:
            images = draw(x, label, is_random).cpu()
        if not images.isfinite().all():
            name = self.painter.net.name
            raise Error(f"{name} gave values that are not finite. Its weights may have diverged.")
        return to_pil(images, channels_first=True)


def points_of(
    net: Network,
    source: Source,
    classes: int | Iterable[int] | None = None,
    truncation_psi: float | None = None,
    truncation_cutoff: int | None = None,
    noise: str | None = None,
    seeds_noise: Noise = Noise.SEED,
) -> list[Point]:
    """A point for each seed or row, in each class. `seeds_noise` is the default for seeds."""
    painter = Painter(net, truncation_psi, truncation_cutoff)
    mode = None if noise is None else noise_modes.named(noise)
    points, count = list[Point](), 0
    for item in _items(source):
        if isinstance(item, Latents | str | os.PathLike):
            rows = list(_rows(painter, item, mode, count))
            points, count = points + rows, count + len(rows)
        else:
            seed = checked_seed(item)
            points.append(Point(painter, f"seed{seed:04d}", mode or seeds_noise, seed))
    if not points:
        raise Error("There is nothing to draw. Give at least one seed or W.")
    points = _in_classes(painter, points, None if classes is None else list(_items(classes)))
    if any(each.noise is Noise.NONE for each in points):
        noise_modes.check_silence(painter)
    if truncation_psi is not None:
        return [x if x.w is None else _truncated(x, truncation_psi) for x in points]
    if truncation_cutoff is not None and any(each.w is not None for each in points):
        raise Error("A W that is read is truncated only with --truncation-psi. Give that too.")
    return points


def _items(source: Any) -> Iterator[Any]:
    if isinstance(source, np.ndarray | torch.Tensor):
        if torch.as_tensor(source).is_floating_point():
            raise Error("An array does not say what it is. Pass Latents(w=...) or Latents(z=...).")
        source = source.tolist()
    if isinstance(source, Iterable) and not isinstance(source, str):
        for each in source:
            yield from _items(each)
    else:
        yield source


def _rows(painter: Painter, item: Any, mode: Noise | None, first: int) -> Iterator[Point]:
    title = "These Latents" if isinstance(item, Latents) else str(item)
    latents, net = item if isinstance(item, Latents) else Latents.load(item), painter.net
    w, z = _fitted(painter, latents, title)
    stored = {name: getattr(latents, name) for name in ("truncation_psi", "truncation_cutoff")}
    if w is None and any(value is not None for value in stored.values()):
        painter = Painter(net, **stored | painter.truncation)
    own, variables = {} if mode else latents.noise, painter.noise
    if odd := [k for k in own if k not in variables or variables[k].shape != own[k].shape[1:]]:
        raise Error(
            f"{title}: the noise {listing(odd, 3)} does not fit {net.name}, so it was made for "
            "another network. Add --noise stored to draw without it."
        )
    mode = mode or noise_modes.named(latents.noise_mode or Noise.STORED)
    if mode is Noise.SEED and latents.seeds is None:
        raise Error(f"{title}: there are no seeds to draw noise from. Leave out --noise seed.")
    for row in range(len(latents)):
        yield Point(
            painter,
            f"w{first + row:04d}",
            mode,
            None if latents.seeds is None else checked_seed(latents.seeds[row]),
            None if w is None else w[row : row + 1],
            None if z is None else z[row : row + 1],
            None if latents.classes is None else int(latents.classes[row]),
            {name: values[row] for name, values in own.items()},
        )


def _fitted(painter: Painter, latents: Latents, title: str) -> tuple[Any, Any]:
    """W with a row for each layer, or else Z."""
    w, z, name, wanted = latents.w, latents.z, painter.net.name, painter.w_shape
    if w is None or (z is not None and not painter.has_w):
        if z.shape[1:] != painter.latent_shape:
            raise Error(
                f"{title}: each Z has shape {list(z.shape[1:])}, but {name} takes "
                f"{list(painter.latent_shape)}. Use the network that it was made for."
            )
        return None, z
    shape = w.shape[1:]
    if not painter.has_w:
        if shape == (1, *wanted):
            return None, w[:, 0]
        raise Error(
            f"{title}: this is a W of shape {list(shape)}, but {name} has no mapping network, and "
            f"takes Z of shape {list(wanted)}. If it is Z, write it with np.savez(path, z=array)."
        )
    if shape not in (wanted, (*wanted[:-2], 1, wanted[-1])):
        may_be_rows = len(w) == 1 and shape[1:] == wanted[1:]
        raise Error(
            f"{title}: each W has shape {list(shape)}, but {name} takes {list(wanted)}. Use the "
            "network that it was made for."
            + f" If these are {shape[0]} separate Ws, save array[:, None]."
            * may_be_rows
        )
    return np.broadcast_to(w, (len(w), *wanted)), None


def _in_classes(painter: Painter, points: list[Point], classes: list[int] | None) -> list[Point]:
    name = painter.net.name
    settled = [x for x in points if x.w is not None and not painter.labels_pass_w]
    if classes is None:
        painter.labels(sorted({x.class_index for x in points if x.class_index is not None}) or None)
        lacking = sum(x.class_index is None for x in points)
        if painter.num_classes and lacking > sum(x.class_index is None for x in settled):
            count = painter.num_classes
            warn(f"{name} has {count} classes; without --class its label is all zeros.")
        return points
    if not classes:
        raise Error("The list of classes is empty. Give at least one, or None.")
    painter.labels(classes)
    if any([x.class_index] != classes for x in settled):
        problem = f"The class is part of a W of {name}, so --class cannot change a W that is read."
        if len(classes) > 1:
            raise Error(f"{problem} Leave it out.")
        warn(problem)
    return [
        replace(x, class_index=index, name=x.name + f"-class{index}" * (len(classes) > 1))
        for x in points
        for index in classes
    ]


@torch.no_grad()
def _truncated(point: Point, psi: float) -> Point:
    """The network's own truncation to 0 shows its average W, and which layers it truncates."""
    painter, net = point.painter, point.painter.net
    to_average = Painter(net, **painter.truncation | {"truncation_psi": 0})
    one, other = (replace(point, painter=to_average, w=None, z=None, seed=x) for x in (0, 1))
    average = one.styles()
    is_truncated = np.isclose(average, other.styles(), atol=1e-5).all(-1, keepdims=True)
    return replace(point, w=np.where(is_truncated, average + psi * (point.w - average), point.w))


def as_latents(points: Sequence[Point]) -> Latents:
    """What draws the same pictures again."""
    first, painter = points[0], points[0].painter
    forms = {
        (x.noise, x.seed is None, x.class_index is None, *x.own_noise)
        + (() if painter.has_w else (*x.painter.truncation.items(),))
        for x in points
    }
    if len(forms) > 1:
        raise Error(
            "One file cannot hold these points, since they differ in having a seed, a class, "
            "noise or truncation. Save those of each source by themselves."
        )
    styles = np.concatenate([each.styles() for each in points])
    return Latents(
        **({"w": styles} if painter.has_w else {"z": styles, **painter.truncation}),
        classes=None if first.class_index is None else [x.class_index for x in points],
        noise={name: np.stack([x.own_noise[name] for x in points]) for name in first.own_noise},
        seeds=None if first.seed is None else [x.seed for x in points],
        noise_mode=first.noise.value,
    )
