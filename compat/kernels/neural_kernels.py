"""Kernels for normalisation and for windows. Data is channels-first."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from torchtfutil.compat.ir.kernel import Continuity, kernel
from torchtfutil.compat.ir.shapes import Sizes
from torchtfutil.compat.kernels import array_kernels, math_kernels, shape_kernels, window_kernels
from torchtfutil.compat.kernels.window_kernels import Padding


@kernel(continuity=Continuity.UNBOUNDED)
def batch_norm(
    x: Tensor,
    scale: Tensor,
    offset: Tensor,
    mean: Tensor | None,
    variance: Tensor | None,
    epsilon: float,
) -> Tensor:
    """Without `mean` and `variance`, those of the batch are used."""
    if mean is None or variance is None:
        if all(size == 1 for size in x.shape[2:]):
            # A lone value must give exactly `offset`, or rounding decides a ReLU that follows.
            x = x - x[:1].detach()
        # F.batch_norm refuses a batch with one value per channel, which TensorFlow accepts.
        return torch.batch_norm(x, scale, offset, None, None, True, 0.0, epsilon, not x.is_cpu)
    return F.batch_norm(x, mean.detach(), variance.detach(), scale, offset, eps=epsilon)


def batch_mean(x: Tensor, like: Tensor) -> Tensor:
    return x.detach().mean([0, *range(2, x.ndim)], dtype=like.dtype)


def batch_variance(x: Tensor, mean: Tensor) -> Tensor:
    """With Bessel's correction, as TensorFlow's fused kernel reports it."""
    deviations = x.detach() - mean.reshape(-1, *[1] * (x.ndim - 2))
    return deviations.square().sum([0, *range(2, x.ndim)]) / max(x.numel() // len(mean) - 1, 1)


@kernel(continuity=Continuity.BOUNDED)
def local_response_norm(x: Tensor, radius: int, bias: float, alpha: float, beta: float) -> Tensor:
    channels = x.shape[1]
    radius = min(radius, channels - 1)
    squares = shape_kernels.pad(x.square(), [(radius, radius), (0, 0), (0, 0)], 0)
    energy = squares[:, :channels]
    for start in range(1, 2 * radius + 1):
        energy = energy + squares[:, start : start + channels]
    return x * (energy * alpha + bias).pow(-beta)


@kernel(continuity=Continuity.BOUNDED)
def windows(
    x: Tensor, window: Sizes, strides: Sizes, rates: Sizes, padding: Padding, fill: float
) -> Tensor:
    """All windows over `x`, with the shape [batch, channels, *positions, *window]."""
    spans = [(size - 1) * rate + 1 for size, rate in zip(window, rates, strict=True)]
    if isinstance(padding, str):
        widths = window_kernels.padding_widths(padding, x.shape[2:], spans, strides)
        x = shape_kernels.pad(x, widths, fill)
    for axis, (span, stride, rate) in enumerate(zip(spans, strides, rates, strict=True)):
        x = x.unfold(2 + axis, span, stride)[..., ::rate]
    return x


@kernel(continuity=Continuity.BOUNDED)
def first_maximum(x: Tensor, rank: int) -> Tensor:
    """Of equal values in a window, the first gets all of the gradient. NaN is skipped."""
    return math_kernels.without_nan(x, -math.inf).flatten(rank).max(-1).values


def positions_of_maxima(
    x: Tensor, window: Sizes, strides: Sizes, padding: Padding, counts_batch: bool
) -> Tensor:
    """As indices into a flattened channels-last image, or batch of images."""
    batch, channels, height, width = x.shape
    order = torch.arange(x.numel() if counts_batch else channels * height * width, device=x.device)
    order = order.reshape(-1, height, width, channels).permute(0, 3, 1, 2).expand(batch, -1, -1, -1)
    values = windows(x, window, strides, (1, 1), padding, math_kernels.lowest(x)).flatten(4)
    places = windows(order, window, strides, (1, 1), padding, -1).flatten(4)
    is_best = ((values == values.amax(4, True)) | values.isnan()) & (places >= 0)
    return places.gather(4, is_best.int().argmax(4, True))[..., 0]


@kernel(continuity=Continuity.UNBOUNDED)
def rows_at(table: Tensor, indices: Tensor) -> Tensor:
    """Unlike indexing, this refuses negative indices."""
    if not table.is_cpu:
        return array_kernels.gather(table, indices, 0, 0)
    rows = table.index_select(0, indices.reshape(-1).long())
    return rows.reshape(*indices.shape, *table.shape[1:])


def class_scores(scores: Tensor, labels: Tensor) -> Tensor:
    """As in TensorFlow, a label out of range is an error on a CPU, and gives NaN on a GPU."""
    places = labels.long().unsqueeze(-1)
    if scores.is_cpu:
        return scores.gather(-1, places).squeeze(-1)
    inside = places.clamp(0, scores.shape[-1] - 1)
    marks = torch.ones_like(inside, dtype=scores.dtype).masked_fill(inside != places, math.nan)
    return (scores.gather(-1, inside) * marks).squeeze(-1)  # a product, so the gradient has it too


def top_indices(x: Tensor, count: int) -> Tensor:
    """Of equal values the first comes first, which torch.topk does not promise."""
    return x.argsort(stable=True, dim=-1, descending=True).narrow(-1, 0, count).int()


def with_rows(table: Tensor, indices: Tensor, rows: Tensor, adds: bool) -> Tensor:
    flat = indices.reshape(-1).long()
    rows = rows.expand(indices.shape + table.shape[1:]).reshape(len(flat), *table.shape[1:])
    return array_kernels.scatter_nd(table, flat[:, None], rows, adds)
