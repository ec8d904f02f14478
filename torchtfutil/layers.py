"""Torch layers for what TensorFlow does in another way. Channels come first, as in torch.

Users' pickles name these classes, so they stay in this file.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.overrides import wrap_torch_function

from torchtfutil.base.errors import Error
from torchtfutil.compat.kernels import resize_kernels, shape_kernels, window_kernels

__all__ = [
    "DepthToSpace",
    "Resize",
    "SameAvgPool",
    "SameConv1d",
    "SameConv2d",
    "SameConv3d",
    "SameConvTranspose1d",
    "SameConvTranspose2d",
    "SameConvTranspose3d",
    "SameMaxPool",
    "SpaceToDepth",
]

_Sizes = int | Sequence[int]


def _each(sizes: Any, rank: int) -> list[Any]:
    return list(sizes) if isinstance(sizes, Sequence) else [sizes] * rank


def _require_rank(layer: nn.Module, x: torch.Tensor, *ranks: int) -> None:
    if x.ndim not in ranks:
        raise Error(
            f"{type(layer).__name__} takes [batch, channels, ...] with "
            f"{' or '.join(map(str, ranks))} axes, but was given {list(x.shape)}."
        )


class _Same(nn.Module):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: _Sizes,
        stride: _Sizes = 1,
        **options: Any,
    ) -> None:
        if given := [name for name in options if "padding" in name]:
            raise Error(f"{type(self).__name__} works out its own padding. Leave out {given[0]}.")
        super().__init__(in_channels, out_channels, kernel_size, stride, **options)


class _SameConv(_Same):
    def forward(self: Any, x: torch.Tensor) -> torch.Tensor:
        spans = [(n - 1) * gap + 1 for n, gap in zip(self.kernel_size, self.dilation, strict=True)]
        widths = window_kernels.padding_widths("SAME", x.shape[-len(spans) :], spans, self.stride)
        return super().forward(shape_kernels.pad(x, widths, 0))


class _SameConvTranspose(_Same):
    def forward(self: Any, x: torch.Tensor, output_size: Sequence[int] | None = None) -> Any:
        _require_rank(self, x, len(self.stride) + 2)
        geometry = self.stride, self.dilation, self.groups
        return same_transposed(x, self.weight, self.bias, *geometry, output_size)


def same_transposed(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    strides: Sequence[int],
    dilations: Sequence[int],
    groups: int,
    output_size: Sequence[int] | None = None,
) -> torch.Tensor:
    rank = len(strides)
    sizes = output_size or [n * stride for n, stride in zip(x.shape[2:], strides, strict=True)]
    shape = [x.shape[0], weight.shape[1] * groups, *sizes[-rank:]]
    y = window_kernels.convolve_transposed(x, weight, shape, strides, "SAME", dilations)
    return y.contiguous() if bias is None else y + bias.to(y.dtype).reshape(-1, *[1] * rank)


class SameConv1d(_SameConv, nn.Conv1d):
    """`nn.Conv1d` with TensorFlow's SAME padding, for any stride."""


class SameConv2d(_SameConv, nn.Conv2d):
    """`nn.Conv2d` with TensorFlow's SAME padding, for any stride."""


class SameConv3d(_SameConv, nn.Conv3d):
    """`nn.Conv3d` with TensorFlow's SAME padding, for any stride."""


class SameConvTranspose1d(_SameConvTranspose, nn.ConvTranspose1d):
    """`nn.ConvTranspose1d` with SAME padding: it gives `size * stride`, or `output_size`."""


class SameConvTranspose2d(_SameConvTranspose, nn.ConvTranspose2d):
    """`nn.ConvTranspose2d` with SAME padding: it gives `size * stride`, or `output_size`."""


class SameConvTranspose3d(_SameConvTranspose, nn.ConvTranspose3d):
    """`nn.ConvTranspose3d` with SAME padding: it gives `size * stride`, or `output_size`."""


class _SamePool(nn.Module):
    _kind: str

    def __init__(self, kernel_size: _Sizes, stride: _Sizes | None = None) -> None:
        super().__init__()
        self.kernel_size, self.stride = kernel_size, stride or kernel_size

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        _require_rank(self, x, 3, 4, 5)
        window, strides = _each(self.kernel_size, x.ndim - 2), _each(self.stride, x.ndim - 2)
        return window_kernels.pool(x, self._kind, window, strides, "SAME")

    def extra_repr(self) -> str:
        return f"kernel_size={self.kernel_size}, stride={self.stride}"


class SameMaxPool(_SamePool):
    """Max pooling with SAME padding, over all axes after the batch and the channels."""

    _kind = "max"


class SameAvgPool(_SamePool):
    """Average pooling with SAME padding, which does not count in the average."""

    _kind = "avg"


@wrap_torch_function(lambda x, *rest: [x])
def _resize(x: torch.Tensor, size: list[int], mode: str, *options: bool) -> torch.Tensor:
    """`compare_port` sees this as one call, and so can try it with other options."""
    return resize_kernels.resize(x, size, mode, *options)


class Resize(nn.Module):
    """TensorFlow 1's `tf.image.resize_*`, whose samples lie elsewhere than `F.interpolate`'s.

    `mode` is "bilinear", "nearest", "bicubic" or "area". A call may give a `size` of its own.
    """

    def __init__(
        self,
        size: _Sizes | None = None,
        scale_factor: float | Sequence[float] | None = None,
        mode: str = "bilinear",
        align_corners: bool = False,
        half_pixel_centers: bool = False,
    ) -> None:
        super().__init__()
        if mode not in ("bilinear", "nearest", "bicubic", "area"):
            raise Error(f"mode must be 'bilinear', 'nearest', 'bicubic' or 'area', not {mode!r}.")
        if size is not None and scale_factor is not None:
            raise Error("Resize takes a size or a scale_factor, not both.")
        if half_pixel_centers and (align_corners or mode == "area"):
            raise Error("half_pixel_centers goes with neither align_corners nor mode='area'.")
        self.size, self.scale_factor, self.mode = size, scale_factor, mode
        self.align_corners, self.half_pixel_centers = align_corners, half_pixel_centers

    def forward(self, x: torch.Tensor, size: _Sizes | None = None) -> torch.Tensor:
        _require_rank(self, x, 4)
        if (size := size or self.size) is None:
            if self.scale_factor is None:
                raise Error("Give Resize a size or a scale_factor, or call it with a size.")
            pairs = zip(x.shape[2:], _each(self.scale_factor, 2), strict=True)
            size = [math.floor(n * factor) for n, factor in pairs]
        x = x if self.mode == "nearest" or x.is_floating_point() else x.float()
        options = self.mode, self.align_corners, self.half_pixel_centers
        return _resize(x, _each(size, 2), *options)

    def extra_repr(self) -> str:
        names = "size", "scale_factor", "mode", "align_corners", "half_pixel_centers"
        return ", ".join(f"{k}={getattr(self, k)!r}" for k in names if getattr(self, k))


class DepthToSpace(nn.PixelShuffle):
    """`nn.PixelShuffle` with TensorFlow's order of channels: (row, column, channel)."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(_regrouped(x, (self.upscale_factor**2, -1)))


class SpaceToDepth(nn.PixelUnshuffle):
    """`nn.PixelUnshuffle` with TensorFlow's order of channels: (row, column, channel)."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return _regrouped(super().forward(x), (-1, self.downscale_factor**2))


def _regrouped(x: torch.Tensor, groups: tuple[int, int]) -> torch.Tensor:
    return x.unflatten(-3, groups).transpose(-4, -3).flatten(-4, -3)
