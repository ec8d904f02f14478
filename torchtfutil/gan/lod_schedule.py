"""Progressive growing: `lod` is the number of halvings below the full resolution."""

import math

import torch
import torch.nn.functional as F


def lod_at(kimg: float, first_lod: float, hold_kimg: float, fade_kimg: float) -> float:
    """Each level is held, then faded into the next. A fractional start is partway into a fade."""
    top = math.ceil(first_lod)
    if top != first_lod:
        kimg += hold_kimg + (top - first_lod) * fade_kimg
    levels, within = divmod(kimg, hold_kimg + fade_kimg)
    return max(top - levels - max(within - hold_kimg, 0) / fade_kimg, 0.0)


def at_lod(images: torch.Tensor, lod: float) -> torch.Tensor:
    """Real images with just the detail that the generator has at `lod`, at their full size."""

    def blocky(halvings: int) -> torch.Tensor:
        side = 2**halvings
        return F.interpolate(F.avg_pool2d(images, side), scale_factor=side) if halvings else images

    level, share = divmod(lod, 1)
    sharper = blocky(int(level))
    return torch.lerp(sharper, blocky(int(level) + 1), share) if share else sharper
