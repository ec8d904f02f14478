"""Enlarging by repeating pixels."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

#: torch finds the source pixel by a floating-point product, which is exact for these.
EXACT_FACTORS = frozenset(2**power for power in range(16))


def enlarge(x: Tensor, factors: Sequence[int]) -> Tensor:
    return F.interpolate(x, scale_factor=tuple(map(float, factors)))


def spread_taps(w: Tensor) -> Tensor:
    """The transposed filter that does at stride 2 what `w` does to an image enlarged twofold."""
    w = F.pad(w.flip(2, 3).transpose(0, 1), [1] * 4)
    w = w[:, :, 1:] + w[:, :, :-1]
    return w[:, :, :, 1:] + w[:, :, :, :-1]
