"""Convolution weights in the form in which a CPU applies them fastest."""

import functools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from torchtfutil.compat.kernels import window_kernels
from torchtfutil.compat.kernels.tuned import products, winograd
from torchtfutil.compat.kernels.tuned.affine import NOTHING, Affine

Pair = Sequence[int]


def channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


class Filter:
    """Takes `(steps - 1) * strides[0] + spans[0]` padded rows, and gives `steps` rows.

    `steps` must be a multiple of `grain`. With Winograd's method, `directly` makes one without.
    """

    def __init__(
        self, w: Tensor, strides: Pair, dilations: Pair, groups: int, by_winograd: bool
    ) -> None:
        by_winograd = by_winograd and winograd.suits_filter(w)
        directly = functools.partial(Filter, w, strides, dilations, groups, False)
        self.directly: Callable[[], Filter] | None = directly if by_winograd else None
        self.strides, self.dilations, self.groups = strides, dilations, groups
        self.inputs, self.outputs = w.shape[1] * groups, len(w)
        self.spans = window_kernels.filter_spans(w, dilations)
        self.grain = winograd.rows_per_tile(w.shape[2]) if by_winograd else 1
        self._parts = list(map(channels_last, winograd.transform_filter(w) if by_winograd else [w]))
        self.nbytes = sum(each.nbytes for each in self._parts)

    def __call__(self, x: Tensor, after: Affine = NOTHING) -> Tensor:
        inside, outside = _divide(after, self.outputs, _is_light(self.nbytes, x))
        scale = None if inside.scale is None else inside.scale.transpose(0, 1)
        rows = [channels_last(x)] if self.grain == 1 else winograd.transform_rows(x, self.spans[0])
        y = _through(self._convolve, rows, self._parts, Affine(scale, inside.shift), self.spans[0])
        return outside(y, out=y)

    def taking(self, scale: Tensor) -> "Filter":
        """For inputs that have yet to be scaled. Not for groups or Winograd's method."""
        (w,) = self._parts
        return Filter(w * scale, self.strides, self.dilations, 1, False)

    def _convolve(self, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        if self.groups == 1 and max(self.dilations) == 1 and products.pays(x, w):
            return products.convolve(x, w, bias, self.strides)
        return F.conv2d(x, w, bias, self.strides, 0, self.dilations, self.groups)


class TransposedFilter:
    """Takes `steps + reach - 1` padded rows, and gives `steps * strides[0]` rows.

    Row `p` of each step is a correlation of `reach` input rows with every `strides[0]`-th tap
    from `p` on. With Winograd's method, each such phase is computed on its own.
    """

    def __init__(self, w: Tensor, strides: Pair, groups: int, by_winograd: bool) -> None:
        by_winograd = by_winograd and winograd.suits_filter(w)
        directly = functools.partial(TransposedFilter, w, strides, groups, False)
        self.directly: Callable[[], TransposedFilter] | None = directly if by_winograd else None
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

    def __call__(self, x: Tensor, after: Affine, crop: int, spare: int) -> Tensor:
        """`crop` and `spare` are for the columns, as torch's `padding` and `output_padding`."""
        (step, across), reach = self.strides, self.reach
        strides, crops, spares = (1, across), (0, crop), (0, spare)
        if self.grain == 1:
            strides, crops = (step, across), (step * (reach - 1), crop)
            spares = (step * reach - self.spans[0], spare)

        def convolve(x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
            if self.groups == 1 and products.pays(x, w):
                return products.convolve_transposed(x, w, bias, strides, crops, spares)
            return F.conv_transpose2d(x, w, bias, strides, crops, spares, self.groups)

        is_light = self.groups == 1 and _is_light(self.nbytes, x)
        inside, outside = _divide(after, self.outputs, is_light)
        if self.grain == 1:
            y = _through(convolve, [channels_last(x)], self._phases[0], inside, reach)
            return outside(y, out=y)
        mixed, lines = winograd.transform_rows(x, reach), []
        for parts in self._phases:
            rows = mixed if len(parts) > 1 else [channels_last(x[:, :, reach - 1 :])]
            lines.append(_through(convolve, rows, parts, inside, reach).permute(0, 2, 3, 1))
        y = torch.stack(lines, 2).flatten(1, 2).permute(0, 3, 1, 2)
        return outside(y, out=y)


def _is_light(nbytes: int, x: Tensor) -> bool:
    """Whether scaling the weights costs much less than scaling the image."""
    return 4 * nbytes <= x.nbytes


def _divide(after: Affine, outputs: int, can_scale: bool) -> tuple[Affine, Affine]:
    """What goes into the weights and the bias, and what is left to do to the result."""
    is_shared = after.fits((1, outputs, 1, 1))
    if is_shared and (can_scale or after.scale is None):
        return after.map(lambda part: part.expand(1, outputs, 1, 1)), NOTHING
    return NOTHING, after


def _through(
    convolve: Callable[[Tensor, Tensor, Tensor | None], Tensor],
    images: list[Tensor],
    parts: list[Tensor],
    inside: Affine,
    taps: int,
) -> Tensor:
    """One image and one filter, or the several of Winograd's method."""
    bias = None if inside.shift is None else inside.shift.flatten().contiguous()
    weights = parts if inside.scale is None else [w * inside.scale for w in parts]
    if len(parts) == 1:
        return convolve(images[0], weights[0], bias)
    pairs = enumerate(zip(images, weights, strict=True))
    results = [convolve(x, w, bias if i == winograd.UNIT_POINT else None) for i, (x, w) in pairs]
    return winograd.restore_rows(results, taps)
