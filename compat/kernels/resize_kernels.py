"""Resizing with TensorFlow 1's sample positions. Data is channels-first.

By default sample `i` of the result lies at `i * size / new_size` in the source, so the picture
shifts towards the origin. torch has no such mode. Positions are worked out in float32, as
TensorFlow does, because their rounding decides which pixel is the nearest.
"""

import functools
import math

import torch
from torch import Tensor

from torchtfutil.compat.ir.kernel import Continuity, kernel
from torchtfutil.compat.ir.shapes import Sizes

_CUBIC_STEPS = 1024  # TensorFlow reads its cubic weights from a table of this many positions


@kernel(continuity=Continuity.UNBOUNDED)
def resize(x: Tensor, sizes: Sizes, method: str, corners: bool, half_pixel: bool) -> Tensor:
    if min(sizes) < 1:
        raise ValueError(f"an image cannot be resized to {list(sizes)}")
    if method == "area":  # sums first, so that an area of equal values keeps their value
        scales = [_scale(x, axis, size, corners) for axis, size in enumerate(sizes, 2)]
        sums = _resize_axis(x, 3, sizes[1], method, corners, False)
        return _resize_axis(sums, 2, sizes[0], method, corners, False) * (1 / math.prod(scales))
    # Indexing is fastest on contiguous memory, so work in the order in which `x` is stored.
    channels_last = x.stride(1) == 1 and x.shape[1] > 1
    x = x.permute(0, 2, 3, 1) if channels_last else x
    steps = list(zip((1, 2) if channels_last else (2, 3), sizes, strict=True))
    # Columns cost more than rows, so they are done while there are fewest rows.
    for axis, size in steps if sizes[0] < x.shape[steps[0][0]] else steps[::-1]:
        x = _resize_axis(x, axis, size, method, corners, half_pixel)
    return x.permute(0, 3, 1, 2) if channels_last else x


def _scale(x: Tensor, axis: int, size: int, corners: bool) -> Tensor:
    shrink = int(corners and size > 1)
    ratio = (x.shape[axis] - shrink) / (size - shrink)
    return torch.full((), ratio, dtype=torch.float32, device=x.device)


def _resize_axis(
    x: Tensor, axis: int, size: int, method: str, corners: bool, half_pixel: bool
) -> Tensor:
    have, shrink = x.shape[axis], int(corners and size > 1)
    scale = _scale(x, axis, size, corners)
    steps = torch.arange(size, dtype=torch.float32, device=x.device)
    positions = (steps + 0.5 * half_pixel) * scale

    def pick(indices: Tensor) -> Tensor:
        indices = indices.long().clamp(0, have - 1)
        if axis == x.ndim - 1:  # on the last axis, index_select is several times slower
            return x.gather(axis, indices.expand(*x.shape[:-1], size))
        return x.index_select(axis, indices)

    def along(weights: Tensor) -> Tensor:
        return weights.to(x.dtype).reshape(-1, *[1] * (x.ndim - 1 - axis))

    if method == "nearest":
        # With `corners`, a half rounds up. The sum `positions + 0.5` would be inexact in float32.
        return pick(positions.floor() + (positions.frac() >= 0.5) if corners else positions)
    positions = positions - 0.5 * half_pixel
    first = positions.floor()
    if method == "bilinear":
        return _lerp(pick(first), pick(positions.ceil()), along(positions - first))
    if method == "bicubic":
        indices = [first + offset for offset in (-1, 0, 1, 2)]
        weights = _cubic_weights(positions - first, -0.5 if half_pixel else -0.75)
        if half_pixel:  # samples beyond the edge are left out, rather than repeated
            weights = [w * ((i >= 0) & (i < have)) for w, i in zip(weights, indices, strict=True)]
            total = functools.reduce(torch.add, weights)
            weights = [w / total for w in weights]
    else:
        reach = math.ceil((have - shrink) / (size - shrink)) + (have % size != 0 or corners)
        indices, ends = [first + offset for offset in range(reach)], (steps + 1) * scale
        weights = [(ends.minimum(i + 1) - positions.maximum(i)).clamp(min=0) for i in indices]
        # A NaN beyond the area must not count, even with a weight of 0.
        indices = [torch.where(w > 0, i, first) for w, i in zip(weights, indices, strict=True)]
    y = pick(indices[0]) * along(weights[0])
    for index, weight in zip(indices[1:], weights[1:], strict=True):
        y = y.addcmul(pick(index), along(weight))
    return y


def _lerp(a: Tensor, b: Tensor, share: Tensor) -> Tensor:
    """torch.lerp starts from the nearer end, which gives other results beside an infinity."""
    return (b - a).mul_(share).add_(a)


def _cubic_weights(fraction: Tensor, a: float) -> list[Tensor]:
    """Keys' kernel at the four samples around each position."""
    t = (fraction * _CUBIC_STEPS).round() / _CUBIC_STEPS
    near = [((a + 2) * d - (a + 3)) * d * d + 1 for d in (t, 1 - t)]
    far = [a * (d - 1) * (d - 2) ** 2 for d in (1 + t, 2 - t)]
    return [far[0], *near, far[1]]


@kernel(needs_float32=True)
def crop_and_resize(
    x: Tensor, boxes: Tensor, images: Tensor, sizes: Sizes, nearest: bool, outside: float
) -> Tensor:
    """Each box is (top, left, bottom, right), as fractions of the image that `images` names."""
    if bool(((images < 0) | (images >= len(x))).any()):
        raise ValueError(f"a box names an image outside the batch of {len(x)}")
    pixels, images = x.permute(0, 2, 3, 1), images.long()[:, None, None]
    height, width = x.shape[2:]
    rows = _box_positions(boxes[:, 0], boxes[:, 2], height, sizes[0])[:, :, None]
    columns = _box_positions(boxes[:, 1], boxes[:, 3], width, sizes[1])[:, None, :]

    def at(row: Tensor, column: Tensor) -> Tensor:
        return pixels[images, row.long().clamp(0, height - 1), column.long().clamp(0, width - 1)]

    if nearest:
        y = at(rows + 0.5, columns + 0.5)
    else:
        down, across = ((each - each.floor())[..., None] for each in (rows, columns))
        top, bottom = (
            _lerp(at(row, columns), at(row, columns.ceil()), across) for row in (rows, rows.ceil())
        )
        y = _lerp(top, bottom, down)
    inside = (rows >= 0) & (rows <= height - 1) & (columns >= 0) & (columns <= width - 1)
    return y.where(inside[..., None], outside).permute(0, 3, 1, 2)


def _box_positions(start: Tensor, end: Tensor, have: int, size: int) -> Tensor:
    if size == 1:
        return (0.5 * (start + end) * (have - 1))[:, None]
    step = (end - start) * (have - 1) / (size - 1)
    return (start * (have - 1))[:, None] + torch.arange(size, device=start.device) * step[:, None]
