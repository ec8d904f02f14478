"""Convolution weights in the form in which a CPU applies them fastest."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from torchtfutil.compat.fast import winograd
from torchtfutil.compat.trace import kernels

Pair = Sequence[int]


def channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


class Filter:
    """Takes `(steps - 1) * strides[0] + spans[0]` padded rows, and gives `steps` rows.

    `steps` must be a multiple of `grain`.
    """

    def __init__(
        self, w: Tensor, strides: Pair, dilations: Pair, groups: int, by_winograd: bool
    ) -> None:
        self.strides, self.dilations, self.groups = strides, dilations, groups
        self.inputs, self.outputs = w.shape[1] * groups, len(w)
        self.spans = kernels.filter_spans(w, dilations)
        self.grain = winograd.rows_per_tile(w.shape[2]) if by_winograd else 1
        self._parts = list(map(channels_last, winograd.transform_filter(w) if by_winograd else [w]))
        self.nbytes = sum(each.nbytes for each in self._parts)

    def __call__(self, x: Tensor) -> Tensor:
        options = (None, self.strides, 0, self.dilations, self.groups)
        if self.grain == 1:
            return F.conv2d(channels_last(x), self._parts[0], *options)
        pairs = zip(winograd.transform_rows(x, self.spans[0]), self._parts, strict=True)
        return winograd.restore_rows([F.conv2d(*pair, *options) for pair in pairs], self.spans[0])


class TransposedFilter:
    """Takes `steps + reach - 1` padded rows, and gives `steps * strides[0]` rows.

    Row `p` of each step is a correlation of `reach` input rows with every `strides[0]`-th tap
    from `p` on. With Winograd's method, each such phase is computed on its own.
    """

    def __init__(self, w: Tensor, strides: Pair, groups: int, by_winograd: bool) -> None:
        self.strides, self.groups = strides, groups
        self.inputs, self.outputs = len(w), w.shape[1] * groups
        self.spans, step = w.shape[2:], strides[0]
        self.reach = -(-self.spans[0] // step)
        self.grain = winograd.rows_per_tile(self.reach) if by_winograd else 1
        phases = [[w]]
        if by_winograd:
            taps = [w[:, :, phase::step].flip(2) for phase in range(step)]
            phases = [winograd.transform_filter(x) if x.shape[2] > 1 else [x] for x in taps]
        self._phases = [list(map(channels_last, each)) for each in phases]
        self.nbytes = sum(x.nbytes for each in phases for x in each)

    def __call__(self, x: Tensor, crop: int, spare: int) -> Tensor:
        """`crop` and `spare` are for the columns, as torch's `padding` and `output_padding`."""
        (step, across), reach = self.strides, self.reach
        if self.grain == 1:
            ends = (step * (reach - 1), crop), (step * reach - self.spans[0], spare)
            w = self._phases[0][0]
            return F.conv_transpose2d(channels_last(x), w, None, self.strides, *ends, self.groups)
        options = (None, (1, across), (0, crop), (0, spare), self.groups)
        transformed, results = winograd.transform_rows(x, reach), []
        for parts in self._phases:
            sources = transformed if len(parts) > 1 else [channels_last(x[:, :, reach - 1 :])]
            ys = [F.conv_transpose2d(*pair, *options) for pair in zip(sources, parts, strict=True)]
            results.append(winograd.restore_rows(ys, reach) if len(parts) > 1 else ys[0])
        lines = torch.stack([y.permute(0, 2, 3, 1) for y in results], 2)
        return lines.flatten(1, 2).permute(0, 3, 1, 2)
