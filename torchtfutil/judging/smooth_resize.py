"""Resizing pictures with antialiasing, differentiably on any device."""

import functools
from collections.abc import Sequence

import torch
import torch.nn.functional as F

from torchtfutil.base.transfers import upload


def smoothly_resized(pictures: torch.Tensor, size: Sequence[int], mode: str) -> torch.Tensor:
    """torch's `interpolate`. MPS lacks its gradient, so a GPU multiplies by the same weights."""
    if pictures.is_cpu:
        return F.interpolate(pictures, list(size), mode=mode, antialias=True)
    down, across = (
        _weights(old, new, mode, pictures.device)
        for old, new in zip(pictures.shape[2:], size, strict=True)
    )
    return down @ pictures @ across.T


@functools.lru_cache(maxsize=16)
@torch.inference_mode(False)  # or autograd could not use the cached tensors later
def _weights(old: int, new: int, mode: str, device: torch.device) -> torch.Tensor:
    units = torch.eye(old, dtype=torch.float32, device="cpu")[None, None]
    return upload(smoothly_resized(units, [new, old], mode)[0, 0], device)
