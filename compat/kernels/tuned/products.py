"""Convolutions of small images as matrix products, all channels-last and without padding.

oneDNN rearranges the weights at every call, which takes longer than applying them to few pixels.
"""

import itertools
from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

MAX_PIXELS = 512
MIN_WEIGHTS = 2**18


def pays(x: Tensor, w: Tensor) -> bool:
    return w.numel() >= MIN_WEIGHTS and x.numel() <= MAX_PIXELS * x.shape[1]


def convolve(x: Tensor, w: Tensor, bias: Tensor | None, strides: Sequence[int]) -> Tensor:
    patches = x.unfold(2, w.shape[2], strides[0]).unfold(3, w.shape[3], strides[1])
    matrix = w.permute(0, 2, 3, 1).flatten(1)
    lines = patches.permute(0, 2, 3, 4, 5, 1).contiguous().flatten(3)
    return F.linear(lines, matrix, bias).permute(0, 3, 1, 2)


def convolve_transposed(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    strides: Sequence[int],
    crops: Sequence[int],
    spares: Sequence[int],
) -> Tensor:
    """`crops` and `spares` are torch's `padding` and `output_padding`."""
    (batch, _, height, width), (_, outputs, rows, columns) = x.shape, w.shape
    down, across = strides
    stamps = x.permute(0, 2, 3, 1).flatten(0, 2) @ w.permute(0, 2, 3, 1).flatten(1)
    stamps = stamps.view(batch, height, width, rows, columns, outputs)
    tall, wide = (height - 1) * down + rows + spares[0], (width - 1) * across + columns + spares[1]
    y = x.new_zeros(batch, tall, wide, outputs)
    for i, j in itertools.product(range(rows), range(columns)):
        y[:, i::down, j::across][:, :height, :width].add_(stamps[:, :, :, i, j])
    y = y[:, crops[0] : tall - crops[0], crops[1] : wide - crops[1]]
    return (y.contiguous() if bias is None else y + bias).permute(0, 3, 1, 2)
