"""What projection minimises."""

import math
from collections.abc import Iterable

import torch
import torch.nn.functional as F

from torchtfutil.judging.feature_network import FeatureNetwork

_SMALLEST_MAP = 8
#: In standard errors.
_CHANCE = 2
#: For a map of 1024 by 1024, this gives the paper's 1e5.
_STRUCTURE_WEIGHT = 0.1


class PictureLoss:
    """How far each picture, from -1 to 1, is from the target's bytes.

    Pixels and the network count equally for the `typical` pictures, whatever the network's scale.
    """

    def __init__(
        self, target: torch.Tensor, network: FeatureNetwork | None, typical: Iterable[torch.Tensor]
    ) -> None:
        self._target, self._distance = target / 127.5 - 1, network and network.distance_to(target)
        sizes = torch.cat([self._terms(each) for each in typical]).nanmean(0)
        self._weights = 1 / sizes.clamp(min=1e-20)

    def __call__(self, pictures: torch.Tensor) -> torch.Tensor:
        return (self._terms(pictures) * self._weights).sum(1)

    def squared_error(self, pictures: torch.Tensor) -> float:
        return float(self._errors(pictures.clamp(-1, 1)).square().mean())

    def _terms(self, pictures: torch.Tensor) -> torch.Tensor:
        errors = self._errors(pictures)
        terms = [_coarse_error(errors)]
        if self._distance:
            terms.append(self._distance((self._target + errors + 1) * 127.5).to(errors.device))
        return torch.stack(terms, 1)

    def _errors(self, pictures: torch.Tensor) -> torch.Tensor:
        """Where the target is black or white, any value beyond that is right: it is clipped."""
        errors = pictures - self._target
        return errors.masked_fill((self._target.abs() >= 1) & (errors * self._target > 0), 0)


def _coarse_error(errors: torch.Tensor) -> torch.Tensor:
    """For each row, the mean squared error summed over halved sizes, so that layout counts most."""
    total = errors.square().mean((1, 2, 3))
    while min(errors.shape[2:]) >= _SMALLEST_MAP:
        errors = F.avg_pool2d(errors, 2)
        total = total + errors.square().mean((1, 2, 3))
    return total


def noise_structure(maps: Iterable[torch.Tensor]) -> torch.Tensor:
    """How far the maps are from white noise (Karras et al. 2020, appendix D).

    It is the squared correlation of neighbours, at each size down to 8 by 8. The variance there is
    added, or a photo could hide under a chequerboard whose correlation cancels its own. Each counts
    in its standard errors, and only beyond those that chance gives, so one weight suits any size.
    """
    terms = []
    for noise in map(_as_planes, maps):
        while True:
            terms += [(noise * noise.roll(1, x)).sum() / math.sqrt(noise.numel()) for x in (1, 2)]
            terms.append((noise.square() - 1).sum() / math.sqrt(2 * noise.numel()))
            if min(noise.shape[1:]) <= _SMALLEST_MAP:
                break
            noise = 2 * F.avg_pool2d(noise, 2)  # which keeps the variance of white noise
    return _STRUCTURE_WEIGHT * F.softshrink(torch.stack(terms), _CHANCE).square().sum()


def restore_variance(noise: torch.Tensor) -> None:
    """Scales it in place to a variance of 1, or as near as chance would bring it."""
    spread, slack = noise.square().mean().sqrt(), _CHANCE / math.sqrt(2 * noise.numel())
    noise *= spread.clamp(1 - slack, 1 + slack) / spread.clamp(min=1e-12)


def _as_planes(noise: torch.Tensor) -> torch.Tensor:
    """[channels, height, width], from channels first or last."""
    noise = noise.squeeze()
    if noise.ndim == 3 and noise.shape[0] == noise.shape[1] != noise.shape[2]:
        noise = noise.movedim(2, 0)
    return noise.reshape(-1, *torch.atleast_2d(noise).shape[-2:])
