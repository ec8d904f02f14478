"""Turning tensors into pictures. Channels come last, as in TensorFlow."""

import math
from typing import Any

import torch

from torchtfutil.base.arrays import as_tensor, dtype_name, ranked
from torchtfutil.base.errors import Error, whole_number
from torchtfutil.base.maths import saturate_cast

_LAYOUTS = (
    "of rank 4, 5 or 6: [frames, height, width, channels], [batch, time, height, width, channels], "
    "or that with a last axis of samples"
)


def tensor_to_clip(tensor: Any) -> torch.Tensor:
    """Bytes, [time, height, width, channels]: the batch side by side, samples one below another."""
    return side_by_side(tensor, "tensor", axis=0)


def tensor_to_image_batch(tensor: Any) -> torch.Tensor:
    """Bytes, [batch, height, width, channels]: time from left to right, samples downwards."""
    return side_by_side(tensor, "tensor", axis=1)


def checked_frames(value: Any, what: str) -> torch.Tensor:
    return ranked(value, what, (4, 5, 6), _LAYOUTS)


def side_by_side(value: Any, what: str, axis: int) -> torch.Tensor:
    x = to_bytes(checked_frames(value, what), what)
    if x.ndim == 6:
        x = x.movedim(5, 2).flatten(2, 3)
    return x.movedim(axis, 2).flatten(2, 3) if x.ndim == 5 else x


def to_bytes(x: torch.Tensor, what: str) -> torch.Tensor:
    """TensorFlow's `convert_image_dtype` with saturation. The result is always a copy."""
    if x.dtype == torch.bool or x.is_complex():
        raise Error(f"{what} must hold floats or integers, but is {dtype_name(x.dtype)}.")
    if x.is_floating_point():
        return saturate_cast((x.detach() * 255.5).nan_to_num(0), torch.uint8)
    # An integer keeps the top 8 bits of its positive range.
    shift = torch.iinfo(x.dtype).max.bit_length() - 8
    wide = x.long().clamp(min=0) if x.dtype.is_signed else x.long()
    return ((wide >> shift if shift >= 0 else wide << -shift) & 255).to(torch.uint8)


def pixel_distribution(pos: Any, height: int, width: int) -> torch.Tensor:
    """For each (y, x), its bilinear weights on a grid: [batch, height, width].

    As in the original, pixels are numbered row by row: weight beyond the left or right edge lands
    in the neighbouring row, and weight before the first pixel or after the last is lost.
    """
    pos = _pairs_of_floats(ranked(pos, "pos", [2], "[batch, 2]"), "pos", "y and x")
    height, width = whole_number(height, "height", 1), whole_number(width, "width", 1)
    pixels = torch.arange(height * width, device=pos.device).view(height, width)
    y, x = pos[:, :, None, None].unbind(1)
    top, left = y.floor(), x.floor()
    rows = (top, top + 1 - y), (top + 1, y - top)
    columns = (left, left + 1 - x), (left + 1, x - left)
    corners = [
        across * down * (pixels == row.long() * width + column.long())
        for column, across in columns
        for row, down in rows
    ]
    return torch.stack(corners).sum(0)


def flow_to_rgb(flows: Any) -> torch.Tensor:
    """Direction as hue, and length as brightness from the shortest vector to the longest.

    If all are equally long, the result is NaN, as in the original; a summary shows that as black.
    """
    x, y = _pairs_of_floats(as_tensor(flows, "flows"), "flows", "x and y").unbind(-1)
    length = (x * x + y * y).sqrt()
    if length.numel():
        length = (length - length.min()) / (length.max() - length.min())
    sextant = (torch.atan2(y, x) + math.pi) / (2 * math.pi) * 6
    ramps = (sextant - 3).abs() - 1, 2 - (sextant - 2).abs(), 2 - (sextant - 4).abs()
    return torch.stack(ramps, -1).clamp(0, 1) * length[..., None]


def _pairs_of_floats(tensor: torch.Tensor, what: str, meaning: str) -> torch.Tensor:
    if tensor.shape[-1:] != (2,):
        shape = list(tensor.shape)
        raise Error(f"{what} must have a last axis of 2 ({meaning}), but has shape {shape}.")
    if not tensor.is_floating_point():
        raise Error(f"{what} must be floating-point, but is {dtype_name(tensor.dtype)}.")
    return tensor
