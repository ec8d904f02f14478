"""How far apart two sets of features are. All is in float64, a block at a time."""

import math
from collections.abc import Iterable, Iterator

import numpy as np
import torch

from torchtfutil.base.devices import place_for_float64
from torchtfutil.judging.shared_jobs import shared

BLOCK_ROWS = 4096
_SUBSETS, _SUBSET_ROWS = 100, 1000
NEIGHBOURS = 3


def gaussian(batches: Iterable[torch.Tensor], device: torch.device) -> torch.Tensor:
    """The mean as the first row, and below it a root `R` of the covariance `R.T @ R`.

    A QR decomposition gives both, if a column of ones comes first. The covariance itself is never
    formed, so it needs no square root, which goes wrong with fewer rows than features.
    """
    held: list[torch.Tensor] = []
    count, waiting, device = 0, 0, place_for_float64(device)
    for batch in batches:
        held.append(torch.nn.functional.pad(batch.to(device).double(), (1, 0), value=1))
        count, waiting = count + len(batch), waiting + len(batch)
        if waiting >= BLOCK_ROWS:
            held, waiting = [torch.linalg.qr(torch.cat(held), mode="r").R], 0
    r = torch.linalg.qr(torch.cat(held), mode="r").R.cpu()
    return torch.cat([r[:1, 1:] / r[0, 0], r[1:, 1:] / math.sqrt(count - 1)])


def frechet_distance(a: torch.Tensor, b: torch.Tensor) -> float:
    """Between two results of `gaussian` (Heusel et al. 2017)."""
    spreads = a[1:].square().sum() + b[1:].square().sum()
    overlap = torch.linalg.svdvals(a[1:] @ b[1:].T).sum()
    return max(float((a[0] - b[0]).square().sum() + spreads - 2 * overlap), 0.0)


def kernel_distance(a: torch.Tensor, b: torch.Tensor, seed: int, device: torch.device) -> float:
    """The unbiased squared MMD with a cubic kernel, over subsets (Binkowski et al. 2018)."""
    size, device = min(len(a), len(b), _SUBSET_ROWS), place_for_float64(device)

    def kernel(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return (x @ y.T / x.shape[1] + 1) ** 3

    def estimate(numbers: range) -> float:
        random = np.random.default_rng([seed, numbers[0]])
        x, y = (z[random.choice(len(z), size, replace=False)].to(device).double() for z in (a, b))
        within = (kernel(x, x) + kernel(y, y)).fill_diagonal_(0).sum() / (size * (size - 1))
        return float(within - 2 * kernel(x, y).mean())

    subsets = 1 if len(a) == len(b) == size else _SUBSETS
    return math.fsum(shared(estimate, subsets, 1)) / subsets


def precision_and_recall(
    real: torch.Tensor, generated: torch.Tensor, device: torch.device
) -> tuple[float, float]:
    """The share of each set that lies in the other's manifold (Kynkaanniemi et al. 2019).

    A manifold is the balls around a set's members that reach their third nearest neighbours.
    """
    device = place_for_float64(device)
    real_radii, generated_radii = (_radii(each, device) for each in (real, generated))

    def hits(rows: range) -> tuple[int, torch.Tensor]:
        own_radii = generated_radii[rows.start : rows.stop, None]
        precise, recalled = torch.zeros(len(rows), dtype=torch.bool, device=device), []
        blocks = _squared_distances(generated[rows.start : rows.stop], real, device)
        for block, radii in zip(blocks, real_radii.split(BLOCK_ROWS), strict=True):
            precise |= (block <= radii).any(1)
            recalled.append((block <= own_radii).any(0))
        return int(precise.sum()), torch.cat(recalled).cpu()

    precise, recalled = zip(*shared(hits, len(generated), BLOCK_ROWS, "Comparing"), strict=True)
    return sum(precise) / len(generated), int(torch.stack(recalled).any(0).sum()) / len(real)


def _radii(features: torch.Tensor, device: torch.device) -> torch.Tensor:
    def radii(rows: range) -> torch.Tensor:
        own, nearest = features[rows.start : rows.stop], []
        for block in _squared_distances(own, features, device):
            nearest.append(block.topk(min(NEIGHBOURS + 1, block.shape[1]), largest=False).values)
        farthest = torch.cat(nearest, 1).kthvalue(NEIGHBOURS + 1).values  # the first is itself
        # Rounding must not put a copy of a member outside a ball whose radius is zero.
        return farthest.cpu() + 1e-12 * own.square().sum(1).double()

    return torch.cat(list(shared(radii, len(features), BLOCK_ROWS, "Neighbours"))).to(device)


def _squared_distances(
    rows: torch.Tensor, columns: torch.Tensor, device: torch.device
) -> Iterator[torch.Tensor]:
    x = rows.to(device).double()
    lengths = x.square().sum(1, keepdim=True)
    for block in columns.split(BLOCK_ROWS):
        y = block.to(device).double()
        yield (lengths + y.square().sum(1)).addmm_(x, y.T, alpha=-2)
