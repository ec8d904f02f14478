"""A smooth closed loop through points."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image

from torchtfutil.base.errors import Error, whole_number
from torchtfutil.drawing.noise_modes import Noise
from torchtfutil.drawing.points import Point, Source, points_of
from torchtfutil.network.network import Network


def interpolate(
    net: Network,
    seeds: Source,
    frames: int = 25,
    *,
    classes: int | Iterable[int] | None = None,
    truncation_psi: float | None = None,
    truncation_cutoff: int | None = None,
    noise: str | None = None,
) -> Iterator[Image.Image]:
    """The frames of a smooth loop through what `generate` would draw, for `save_film`.

    There are `frames` from each picture to the next, and from the last to the first. Each is drawn
    when it is asked for. By default, seeds have the stored noise.
    """
    options = (classes, truncation_psi, truncation_cutoff, noise, Noise.STORED)
    return loop_through(points_of(net, seeds, *options), frames)


def loop_through(points: Sequence[Point], frames: int) -> Iterator[Image.Image]:
    whole_number(frames, "frames", 1)
    if len({x.noise is Noise.NONE for x in points}) > 1:  # so that it can fade into the others'
        zeros = {name: np.zeros(x.shape) for name, x in points[0].painter.noise.items()}
        silent: dict[str, Any] = {"noise": Noise.STORED, "own_noise": zeros}
        points = [replace(x, **silent) if x.noise is Noise.NONE else x for x in points]
    first, painter = points[0], points[0].painter
    if len(points) < 2:
        raise Error("A film goes from point to point. Give it two or more seeds, Ws or classes.")
    blends_labels = painter.labels_pass_w and len({x.class_index for x in points}) > 1
    if blends_labels and painter.takes_class_numbers:
        raise Error(
            f"{painter.net.name} takes its class as a number, so there is nothing between two "
            "classes to draw. Make a film of each class."
        )
    keys = np.stack([each.styles() for each in points]).astype(np.float64)
    styles = _Spline(keys)
    # A path between latents would pass some that are shorter than any seen in training.
    log_lengths = _Spline(np.log([_length(each) for each in keys]))
    shared = next((x for x in points if not x.keeps_noise), first).noise_values()
    if any(each.own_noise for each in points):
        shared = {name: x.numpy(force=True) for name, x in painter.noise.items()} | dict(shared)

    def frame(index: int, share: float) -> Image.Image:
        start, end = points[index], points[(index + 1) % len(points)]
        w, label, eased = styles(index, share), start.label, _eased(share)
        if not painter.has_w:
            w = w * np.exp(log_lengths(index, share)) / _length(w)
        if blends_labels:
            ends = ((1 - eased, label), (eased, end.label))
            parts = [weight * x for weight, x in ends if x is not None]
            label = torch.stack(parts).sum(0) if parts else None
        values = dict(shared)
        for name in {*start.own_noise, *end.own_noise}:
            a, b = (each.own_noise.get(name, shared[name]) for each in (start, end))
            mixed, length = a + (b - a) * eased, _length(a) + (_length(b) - _length(a)) * eased
            values[name] = mixed * length / _length(mixed)
        return first.drawn(w, label, values)

    return (frame(index, step / frames) for index in range(len(points)) for step in range(frames))


class _Spline:
    """The closed cubic spline through the keys. Its speed and acceleration are continuous."""

    def __init__(self, keys: np.ndarray) -> None:
        # At a key, a B-spline is the control points weighted 1, 4, 1. That filter is undone here.
        response = (4 + 2 * np.cos(2 * np.pi * np.fft.rfftfreq(len(keys)))) / 6
        self._controls = np.fft.irfft(np.fft.rfft(keys.T) / response, len(keys)).T

    def __call__(self, index: int, share: float) -> Any:
        t, s = share, 1 - share
        weights = np.array([s**3, 4 - 3 * t * t * (1 + s), 4 - 3 * s * s * (1 + t), t**3]) / 6
        near = np.arange(index - 1, index + 3) % len(self._controls)
        return np.tensordot(weights, self._controls[near], 1)


def _eased(share: float) -> float:
    """From 0 to 1, at rest at both ends. A spline would overshoot, and give negative labels."""
    return share**3 * (10 - 15 * share + 6 * share**2)


def _length(x: np.ndarray) -> float:
    return max(float(np.linalg.norm(x)), 1e-12)
