"""Kernels for a band of diagonals, from `low` to `high`. Those above the main one are positive.

A band is packed as rows of equal length, the highest diagonal first. `align` says to which end the
shorter ones are moved: first for those above the main diagonal, then for those below it.
"""

import torch
from torch import Tensor

from torchtfutil.compat.ir.kernel import Continuity, kernel


def band_length(rows: int, columns: int, low: int, high: int) -> int:
    """That of the longest diagonal."""
    if not -rows <= low <= high <= columns:
        raise ValueError(f"a {rows} by {columns} matrix has no diagonals from {low} to {high}")
    return min(rows + min(high, 0), columns - max(low, 0))


def matrix_side(length: int, low: int, high: int, rows: int, columns: int, axis: int) -> int:
    """A size of the matrix for a band. One that is given as -1 is the least that holds it."""
    given, least = (rows, columns)[axis], (length - min(high, 0), length + max(low, 0))
    if rows == -1 and columns == -1:
        return max(least)
    return least[axis] if given == -1 else given


def _extents(x: Tensor, diagonals: Tensor, length: int, align: str) -> tuple[Tensor, Tensor]:
    """Where each of these diagonals begins in its packed row, and its own length."""
    own = torch.minimum(x.shape[-2] + diagonals.clamp(max=0), x.shape[-1] - diagonals.clamp(min=0))
    above, below = (length - own if word == "RIGHT" else own * 0 for word in align.split("_"))
    return torch.where(diagonals > 0, above, below), own


def _packed_shape(x: Tensor, low: int, high: int, is_single: bool) -> tuple[int, ...]:
    if is_single != (low == high):
        expected = "one diagonal" if is_single else "a band of several diagonals"
        raise ValueError(f"k is ({low}, {high}), where {expected} was expected")
    length = band_length(x.shape[-2], x.shape[-1], low, high)
    return (*x.shape[:-2], length) if is_single else (*x.shape[:-2], high - low + 1, length)


@kernel(continuity=Continuity.UNBOUNDED)
def band_of(x: Tensor, low: int, high: int, is_single: bool, padding: Tensor, align: str) -> Tensor:
    shape = _packed_shape(x, low, high, is_single)
    if not x.numel():  # whose other sizes can be absurd
        return x.reshape(shape)
    diagonals = torch.arange(high, low - 1, -1, device=x.device)[:, None]
    start, own = _extents(x, diagonals, shape[-1], align)
    steps = torch.arange(shape[-1], device=x.device) - start
    inside = (steps >= 0) & (steps < own)
    places = (steps - diagonals.clamp(max=0)) * x.shape[-1] + steps + diagonals.clamp(min=0)
    return torch.where(inside, x.flatten(-2)[..., places * inside], padding).reshape(shape)


@kernel(continuity=Continuity.UNBOUNDED)
def with_band(x: Tensor, band: Tensor, low: int, high: int, align: str) -> Tensor:
    shape = _packed_shape(x, low, high, band.ndim < x.ndim)
    if band.shape != shape:
        raise ValueError(f"the diagonals of {list(x.shape)} are {shape}, not {tuple(band.shape)}")
    if not band.numel():
        return x.clone()
    rows, columns = (torch.arange(size, device=x.device) for size in x.shape[-2:])
    diagonals = columns - rows[:, None]
    inside = (diagonals >= low) & (diagonals <= high)
    steps = torch.minimum(rows[:, None], columns) + _extents(x, diagonals, shape[-1], align)[0]
    places = (high - diagonals) * shape[-1] + steps
    return torch.where(inside, band.flatten(x.ndim - 2)[..., places * inside], x)
