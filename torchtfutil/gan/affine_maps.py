"""Affine maps of images, filtered as in appendix B of Karras et al. (2020).

An image is mirrored outwards, doubled in size, sampled bilinearly and halved again. The maps are
on the host, so no size has to be read back from the device.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from torchtfutil.base.transfers import upload

# Daubechies' symlet of order 6. It is orthogonal, so halving undoes doubling.
_TAPS = (
    *(0.015404109327027373, 0.0034907120842174702, -0.11799011114819057, -0.048311742585633),
    *(0.4910559419267466, 0.787641141030194, 0.3379294217276218, -0.07263752278646252),
    *(-0.021060292512300564, 0.04472490177066578, 0.0017677118642428036, -0.007800708325034148),
)
_BEFORE, _AFTER = 5, 6  # taps on each side of the one that lies on a pixel
_BLOCK = 16  # pixels that one small matrix product filters, which is faster than a convolution


def warp(images: torch.Tensor, sources: np.ndarray) -> torch.Tensor:
    """`sources` [batch, 3, 3] take a result's (x, y, 1) to its image's, in pixels from the centre.

    It can be differentiated by `images` any number of times.
    """
    size = np.array(images.shape[:1:-1])
    centre = (size - 1) / 2
    # All positions below are in pixels of the doubled image, in which pixel i lies at 2 i.
    samples = 2 * size - 1 + _BEFORE + _AFTER
    linear, half_extent = sources[:, :2, :2], (samples - 1) / 2
    middle = linear @ (half_extent - _BEFORE - 2 * centre) + 2 * (sources[:, :2, 2] + centre)
    reach = np.abs(linear) @ half_extent
    most = 2 * (size.max() + _AFTER)  # beyond this margin, sampling does the mirroring
    low = np.clip((middle - reach).min(0), -most, 0)
    high = np.clip((middle + reach).max(0), 2 * size, 2 * size + most)
    first = np.floor(low / 2).astype(int)
    blocks = np.ceil((high + 1 - 2 * first) / (2 * _BLOCK)).astype(int)
    radius = _BLOCK * blocks - 0.5
    offset = middle - 2 * first - radius
    theta = np.concatenate([linear * half_extent, offset[..., None]], 2) / radius[:, None]
    shape = [len(images), 1, *samples[::-1].tolist()]
    grid = F.affine_grid(on_device_of(images, theta), shape, align_corners=True)

    def resample(x: torch.Tensor) -> torch.Tensor:
        for axis in (0, 1):
            x = _filtered(x.mT, int(first[axis]), int(blocks[axis]), doubles=True)
        x = F.grid_sample(x, grid.to(x.device), padding_mode="reflection", align_corners=True)
        for length in size.tolist():
            x = _filtered(x.mT, 0, math.ceil(length / _BLOCK), doubles=False)[:, :, :length]
        return x.contiguous()

    is_followed = images.requires_grad and torch.is_grad_enabled()
    return _with_all_derivatives(resample, images) if is_followed else resample(images)


def on_device_of(images: torch.Tensor, values: np.ndarray) -> torch.Tensor:
    return _sent(values, images.dtype, images.device)


def _sent(values: np.ndarray, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return upload(torch.from_numpy(values).to(dtype).contiguous(), device)


def _filtered(x: torch.Tensor, first: int, blocks: int, doubles: bool) -> torch.Tensor:
    """Doubles or halves the number of rows, for `blocks` blocks from the coarse row `first`."""
    rows, band = _plan(x.shape[2], first, blocks, doubles, x.dtype, x.device)
    windows = x.contiguous().index_select(2, rows).unflatten(2, (blocks, -1))
    return (band @ windows).flatten(2, 3)


@functools.lru_cache(maxsize=1024)
@torch.inference_mode(False)  # or autograd could not use the cached tensors later
def _plan(
    count: int, first: int, blocks: int, doubles: bool, dtype: torch.dtype, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    """The rows that each block reads, mirrored at the ends, and the matrix that filters them."""
    if doubles:
        fine, coarse = np.arange(2 * _BLOCK), np.arange(-(_AFTER // 2), _BLOCK + _AFTER // 2)
        rows = first + _BLOCK * np.arange(blocks)[:, None] + coarse
    else:
        fine, coarse = np.arange(-_BEFORE, 2 * _BLOCK - 1 + _AFTER), np.arange(_BLOCK)
        rows = 2 * _BLOCK * np.arange(blocks)[:, None] + fine + _BEFORE
    tap = fine[:, None] - 2 * coarse + _BEFORE
    band = np.where((tap >= 0) & (tap < len(_TAPS)), np.take(_TAPS, tap, mode="clip"), 0)
    band = band * math.sqrt(2) if doubles else band.T / math.sqrt(2)
    period = max(2 * count - 2, 1)
    rows = np.minimum(rows % period, -rows % period).ravel()
    return _sent(rows, torch.int64, device), _sent(band, dtype, device)


_Map = Callable[[torch.Tensor], torch.Tensor]


def _with_all_derivatives(linear: _Map, x: torch.Tensor) -> torch.Tensor:
    """`linear(x)`, from its first derivative alone. torch 2.10 has no second for `grid_sample`."""
    leaf = x.detach().requires_grad_()
    y = linear(leaf)

    def transposed(slopes: torch.Tensor) -> torch.Tensor:
        try:
            return torch.autograd.grad(y, leaf, slopes, retain_graph=True)[0]
        except NotImplementedError:  # on MPS, older torch has not even the first
            with torch.enable_grad():
                zeros = torch.zeros_like(leaf, device="cpu", requires_grad=True)
                return torch.autograd.grad(linear(zeros), zeros, slopes.cpu())[0].to(leaf.device)

    return _Linear.apply(x, y.detach(), linear, transposed)


class _Linear(torch.autograd.Function):
    """The derivative of a linear map is its transpose, whose derivative is the map again."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, y: torch.Tensor, linear: _Map, transposed: _Map) -> Any:
        ctx.maps = linear, transposed
        return y.clone()

    @staticmethod
    def backward(ctx: Any, slopes: torch.Tensor) -> Any:
        linear, transposed = ctx.maps
        with torch.autocast(slopes.device.type, enabled=False):
            result = transposed(slopes.detach())
        return _Linear.apply(slopes, result, transposed, linear), None, None, None
