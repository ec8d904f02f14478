"""Winograd's minimal filtering, down the rows only.

Six rows go through a fixed matrix, each meets a filter of one row, and another matrix gives
7 - taps rows of the result: for 3 taps, 6 row convolutions in place of 12. Rows are contiguous in
channels-last memory, so both transforms are plain matrix products. Transforming the columns too
costs about what it saves, and eight rows would more than double the largest rounding error.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchtfutil.compat.kernels.tuned.magnitudes import MODERATE, is_moderate

TILE = 6
TAPS = range(2, 6)
#: The transforms cost by the channel, and the savings grow with inputs times outputs.
MIN_CHANNELS = 48
#: The filters are larger, and reading them outweighs the savings on fewer pixels than this.
MIN_PIXELS = 32 * 32
#: A row's rounding noise grows with the largest row of its tile, and would hide a far fainter row.
MAX_CONTRAST = 2**14
_POINTS = (0, 1, -1, 0.5, -2)  # with infinity; these round less than a symmetrical set
#: What is added to the product at this point is added to every row of the result.
UNIT_POINT = _POINTS.index(1)


class Matrices(NamedTuple):
    inputs: Tensor  # [TILE, TILE]
    taps: Tensor  # [TILE, taps]
    outputs: Tensor  # [rows, TILE]


def is_allowed() -> bool:
    """Not if the user lets matrix products round to 16 or 19 bits: the transforms magnify that."""
    precision = torch.backends.mkldnn.matmul.fp32_precision  # type: ignore[attr-defined]
    return precision not in ("bf16", "tf32")


def pays(size: Sequence[int | None], inputs: float, outputs: float) -> bool:
    pixels = math.prod(each or MIN_PIXELS for each in size)
    return pixels >= MIN_PIXELS and 2 / (1 / inputs + 1 / outputs) >= MIN_CHANNELS and is_allowed()


def suits_filter(w: Tensor) -> bool:
    """False if it has an infinity, or only round numbers, whose direct sums may be exact."""
    sample = w[:, :4]
    return is_moderate(w) and not torch.equal(sample, sample.bfloat16().to(w.dtype))


def suits_image(x: Tensor) -> bool:
    """False if it is flat, or has a NaN or a pixel of zeros, where the noise would show."""
    if not x.numel():
        return True
    faintest, strongest = map(float, torch.linalg.vector_norm(x, dim=1).aminmax())
    return faintest < strongest <= min(faintest * MAX_CONTRAST, MODERATE)


def rows_per_tile(taps: int) -> int:
    return TILE + 1 - taps


@functools.cache
def matrices(taps: int) -> Matrices:
    """Correlation is the transpose of a polynomial product by evaluation and interpolation."""

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])

    interpolation = np.linalg.inv(evaluation(TILE)).T
    parts = interpolation, evaluation(taps), evaluation(rows_per_tile(taps)).T
    with torch.inference_mode(False):
        return Matrices(*(torch.tensor(x.copy(), dtype=torch.float32, device="cpu") for x in parts))


def transform_filter(w: Tensor) -> list[Tensor]:
    """`TILE` filters of one row."""
    rows = w.permute(2, 0, 3, 1)
    mixed = matrices(len(rows)).taps @ rows.reshape(len(rows), -1)
    return [each[:, None].permute(0, 3, 1, 2) for each in mixed.view(TILE, *rows.shape[1:])]


def transform_rows(x: Tensor, taps: int) -> list[Tensor]:
    """`TILE` images with one row for each tile of each sample."""
    lines = x.permute(0, 2, 3, 1).flatten(2)
    tiles = lines.unfold(1, TILE, rows_per_tile(taps)).flatten(0, 1).transpose(1, 2)
    return _mix_rows(matrices(taps).inputs, tiles, x.shape)


def restore_rows(products: list[Tensor], taps: int) -> Tensor:
    batch, channels, _, width = products[0].shape
    tiles = torch.stack([each.permute(0, 2, 3, 1).flatten(2) for each in products], 2).flatten(0, 1)
    lines = torch.bmm(matrices(taps).outputs.expand(len(tiles), -1, -1), tiles)
    return lines.view(batch, -1, width, channels).permute(0, 3, 1, 2)


def spread_rows(y: Tensor, taps: int) -> list[Tensor]:
    """The adjoint of `restore_rows`."""
    _, channels, _, width = y.shape
    tiles = y.permute(0, 2, 3, 1).reshape(-1, rows_per_tile(taps), width * channels)
    return _mix_rows(matrices(taps).outputs.T, tiles, y.shape)


def _mix_rows(matrix: Tensor, tiles: Tensor, shape: torch.Size) -> list[Tensor]:
    batch, channels, _, width = shape
    mixed = tiles.new_empty(TILE, len(tiles), width * channels)
    for tile, result in zip(tiles, mixed.unbind(1), strict=True):
        torch.mm(matrix, tile, out=result)
    return list(mixed.view(TILE, batch, -1, width, channels).permute(0, 1, 4, 2, 3))
