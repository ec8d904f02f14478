"""Enlarging by whole factors."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from torchtfutil.compat.ir.kernel import Speller, kernel, spells

#: torch finds the source pixel by a floating-point product, which is exact for these.
EXACT_FACTORS = frozenset(2**power for power in range(16))


@kernel(fresh=True)
def enlarge(x: Tensor, factors: Sequence[int]) -> Tensor:
    return F.interpolate(x, scale_factor=tuple(map(float, factors)))


@spells(enlarge)
def _spell_enlarge(s: Speller, x: fx.Node, factors: Any) -> str:
    return f"F.interpolate({s(x)}{s.options(scale_factor=(tuple(map(float, factors)), 1))})"


def with_midpoints(x: Tensor) -> Tensor:
    """TensorFlow 1's bilinear doubling: each pixel stays, and the last row and column repeat."""
    batch, channels, height, width = x.shape
    y = x.new_empty(batch, 2 * height, 2 * width, channels).permute(0, 3, 1, 2)
    rows = y[:, :, ::2]
    torch.lerp(x, x, 0.0, out=rows[..., ::2])  # as in TensorFlow, an infinity becomes NaN
    rows[..., -1] = rows[..., -2]
    torch.lerp(x[..., :-1], x[..., 1:], 0.5, out=rows[..., 1:-1:2])
    torch.lerp(rows[:, :, :-1], rows[:, :, 1:], 0.5, out=y[:, :, 1:-1:2])
    y[:, :, -1] = rows[:, :, -1]
    return y


def spread_taps(w: Tensor) -> Tensor:
    """The transposed filter that does at stride 2 what `w` does to an image enlarged twofold."""
    w = F.pad(w.flip(2, 3).transpose(0, 1), [1] * 4)
    w = w[:, :, 1:] + w[:, :, :-1]
    return w[:, :, :, 1:] + w[:, :, :, :-1]
