"""Adaptive augmentation of a discriminator's inputs (Karras et al., 2020)."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from torchtfutil.base import process_group
from torchtfutil.base.errors import Error
from torchtfutil.gan.affine_maps import on_device_of, warp

KINDS = {
    "blit": ("flip", "turn", "shift"),
    "geometric": ("zoom", "rotate", "stretch", "slide"),
    "color": ("brightness", "contrast", "invert", "hue", "saturation"),
}
ALL_KINDS = ",".join(KINDS)
MOST_STRENGTH = 0.8  # above this, the paper finds the transforms in the generator's images
_STEPS_AN_ADJUSTMENT = 4
_COLOUR_CHANNELS = {2: 1, 4: 3}  # the last of these is alpha


class Augmenter(nn.Module):
    """Random transforms for all that a discriminator sees, real or fake (Karras et al., 2020).

    Call it on floats `[batch, channels, height, width]` from -1 to 1. Each image gets each
    transform with the probability `strength`, by torch's CPU generator. The result can be
    differentiated twice. `kinds` has some of `blit`, `geometric` and `color`, or single transforms.

    `adapt` moves the strength until the mean sign of the real images' scores is `target`, at a
    speed of 1 in `kimg` thousand images. `state_dict` holds all that it has learnt.
    """

    strength: float  #: The probability of each transform. It can be set.

    def __init__(
        self,
        strength: float = 0.0,
        kinds: str | Iterable[str] = ALL_KINDS,
        *,
        target: float = 0.6,
        kimg: float = 500,
    ) -> None:
        super().__init__()
        if not (0 <= strength <= 1 and 0 < target < 1 and kimg > 0):
            raise Error(
                "An Augmenter needs a strength from 0 to 1, a target between 0 and 1, and kimg "
                f"above 0, not {strength}, {target} and {kimg}."
            )
        self.strength, self._transforms = float(strength), transforms_of(kinds)
        self._target, self._kimg = target, kimg
        self._signs = self._images = self._steps = 0  # since the last adjustment

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        """The images, transformed. It never waits for the device."""
        if not (torch.is_tensor(images) and images.ndim == 4 and images.is_floating_point()):
            given = type(images).__name__
            if torch.is_tensor(images):
                given = f"{images.dtype} of shape {list(images.shape)}"
            raise Error(
                f"An Augmenter takes a tensor of floats [batch, channels, height, width], not "
                f"{given}. convert_images_from_uint8 makes one from bytes."
            )
        if not (self.strength and images.numel()):
            return images
        count, channels, height, width = images.shape
        draws = _Draws(count, self.strength, self._transforms)
        sources, colours = _sources(draws, width, height), _colours(draws, channels)
        with torch.autocast(images.device.type, enabled=False):
            x = images.to(torch.promote_types(images.dtype, torch.float32))
            if (sources != np.eye(3)).any():
                x = warp(x, sources)
            if (colours != np.eye(channels, channels + 1)).any():
                matrix, offset = on_device_of(x, colours).split([channels, 1], 2)
                x = torch.baddbmm(offset, matrix, x.flatten(2)).view(images.shape)
        return x.to(images.dtype)

    def adapt(self, real_scores: torch.Tensor, fake_scores: torch.Tensor | None = None) -> float:
        """Call it once a step on every rank, with the scores of augmented real images.

        Returns their mean sign over all ranks, for which it waits. The scores are logits, unless
        `fake_scores` are given: a Wasserstein critic's have no natural zero, so the point midway
        between the two means stands for it. The strength is not raised above 0.8.
        """
        scores = real_scores.detach().float()
        if fake_scores is not None:
            scores = scores - (scores.mean() + fake_scores.detach().float().mean()) / 2
        own = scores.sign().nan_to_num().sum()
        pair = torch.stack([own, torch.full_like(own, scores.numel())])
        signs, images = map(int, process_group.summed([pair], pair.device)[0].tolist())
        self._signs, self._images = self._signs + signs, self._images + images
        self._steps += 1
        if self._steps == _STEPS_AN_ADJUSTMENT:
            direction = float(np.sign(self._signs - self._target * self._images))
            moved = self.strength + direction * self._images / (1000 * self._kimg)
            self.strength = min(max(moved, 0.0), max(self.strength, MOST_STRENGTH))
            self._signs = self._images = self._steps = 0
        return signs / max(images, 1)

    def get_extra_state(self) -> dict[str, Any]:
        """The strength, and the counts since it last moved. `state_dict` calls this."""
        counts = {"signs": self._signs, "images": self._images, "steps": self._steps}
        return {"strength": self.strength, **counts}

    def set_extra_state(self, state: Mapping[str, Any]) -> None:
        """The inverse of `get_extra_state`. `load_state_dict` calls this."""
        self.strength = state["strength"]
        self._signs, self._images, self._steps = state["signs"], state["images"], state["steps"]


def transforms_of(kinds: str | Iterable[str]) -> frozenset[str]:
    names = [each.strip() for each in (kinds.split(",") if isinstance(kinds, str) else kinds)]
    found = frozenset(each for name in names for each in KINDS.get(name, [name]))
    if unknown := found.difference(*KINDS.values()):
        known = "; ".join(f"{kind} ({', '.join(members)})" for kind, members in KINDS.items())
        raise Error(f"There is no augmentation {min(unknown)!r}. Choose among {known}.")
    return found


class _Draws:
    """A transform's amount for each image. It is 0 for those that are left alone."""

    def __init__(self, count: int, strength: float, transforms: frozenset[str]) -> None:
        self.count, self._strength, self._transforms = count, strength, transforms
        self._random = np.random.default_rng(int(torch.randint(2**62, (), device="cpu")))

    def uniform(self, name: str, low: float, high: float, *shape: int) -> np.ndarray:
        return self._random.uniform(low, high, (*shape, self.count)) * self._chosen(name)

    def normal(self, name: str, deviation: float, *shape: int) -> np.ndarray:
        return self._random.normal(0, deviation, (*shape, self.count)) * self._chosen(name)

    def _chosen(self, name: str) -> np.ndarray:
        chance = self._strength if name in self._transforms else 0
        if name == "rotate":  # it has two tries, one on each side of the stretch
            chance = 1 - math.sqrt(max(1 - chance, 0))
        return self._random.random(self.count) < chance


def _sources(draws: _Draws, width: int, height: int) -> np.ndarray:
    """For each image, the inverse of its moves, as a matrix for (x, y, 1)."""

    def matrix(xx: Any = 1, xy: Any = 0, yx: Any = 0, yy: Any = 1, by: Any = (0, 0)) -> np.ndarray:
        entries = np.zeros([draws.count, 9])
        for index, entry in enumerate([xx, xy, by[0], yx, yy, by[1], 0, 0, 1]):
            entries[:, index] = entry
        return entries.reshape(-1, 3, 3)

    def rotation(angle: np.ndarray) -> np.ndarray:
        return matrix(np.cos(angle), -np.sin(angle), np.sin(angle), np.cos(angle))

    size = np.array([[width], [height]])
    zoom, stretch = 2 ** draws.normal("zoom", 0.2), 2 ** draws.normal("stretch", 0.2)
    return (
        matrix(xx=1 - 2 * np.floor(draws.uniform("flip", 0, 2)))
        @ rotation(np.floor(draws.uniform("turn", 0, 4)) * np.pi / 2)
        @ matrix(by=-np.round(draws.uniform("shift", -0.125, 0.125, 2) * size))
        @ matrix(xx=1 / zoom, yy=1 / zoom)
        @ rotation(draws.uniform("rotate", -np.pi, np.pi))
        @ matrix(xx=1 / stretch, yy=stretch)
        @ rotation(draws.uniform("rotate", -np.pi, np.pi))
        @ matrix(by=-draws.normal("slide", 0.125, 2) * size)
    )


def _colours(draws: _Draws, channels: int) -> np.ndarray:
    """For each image, a matrix from a pixel's channels and 1 to its new channels."""
    count = _COLOUR_CHANNELS.get(channels, channels)
    brightness, contrast, inverted, hue, saturation = (
        each[:, None, None]
        for each in (
            draws.normal("brightness", 0.2),
            2 ** draws.normal("contrast", 0.5),
            np.floor(draws.uniform("invert", 0, 2)),
            draws.uniform("hue", -np.pi, np.pi),
            2 ** draws.normal("saturation", 1),
        )
    )
    # A colour is a grey plus the rest, and each transform acts on the two separately.
    grey = np.full([count, count], 1 / count)
    rest = np.eye(count) - grey
    if count == 3:
        rest = np.cos(hue) * rest + np.sin(hue) * np.cross(np.eye(3), np.full(3, 3**-0.5))
    grey_gain = contrast * (1 - 2 * inverted)
    matrices = np.tile(np.eye(channels, channels + 1), [draws.count, 1, 1])
    matrices[:, :count, :count] = grey_gain * grey + contrast * saturation * rest
    matrices[:, :count, -1:] = grey_gain * brightness
    return matrices
