"""Convolutions with prepared filters. A large image is taken and given band by band."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchtfutil.compat.ir.kernel import kernel
from torchtfutil.compat.kernels import window_kernels
from torchtfutil.compat.kernels.tuned import bands, winograd
from torchtfutil.compat.kernels.tuned.affine import NOTHING, Affine, scale_and_shift
from torchtfutil.compat.kernels.tuned.bands import Bands, Image, Reader
from torchtfutil.compat.kernels.tuned.filters import Filter, TransposedFilter
from torchtfutil.compat.kernels.window_kernels import Padding

#: What `affine.merge` gives.
Maps = Sequence[Affine]


@dataclass
class _Sweep:
    """A filter's way down an image, in steps. Rows outside the input are zeros."""

    function: Callable[..., Tensor]  # applies a filter to the rows that steps see
    filter: Filter | TransposedFilter
    shape: Sequence[int]  # of the result
    top: int  # the first input row that step 0 sees
    span: int  # input rows that a step sees
    advance: int = 1  # input rows from one step to the next
    growth: int = 1  # rows that a step gives
    skip: int = 0  # rows that are given ahead of the result's first
    margins: Sequence[int] = (0, 0)  # columns of zeros

    def __call__(self, x: Image, before: Affine, after: Affine) -> Image:
        if 0 in self.shape:
            return bands.empty(self.shape)
        steps = -(-(self.skip + self.shape[2]) // self.growth)
        read = self.advance * x.shape[1] * x.shape[3]
        step_bytes = 4 * max(read, self.growth * self.shape[1] * self.shape[3], 1)
        # Each band reads all the weights, so it should not be much smaller than they are.
        fitting = max(bands.BAND_BYTES, self.filter.nbytes) // step_bytes
        if isinstance(x, Bands) or fitting < steps:
            limit = max(1, min(fitting, bands.MAX_BAND_ROWS))
            count = self._whole_grains(-(-steps // -(-steps // limit)))
            source = self._bands(bands.reader_of(x), x.shape, steps, count, before, after)
            return bands.stream(self.shape, source, x)
        groups, size = [], fitting // steps
        for start in range(0, len(x), size):
            affines = (each.for_samples(start, size) for each in (before, after))
            groups.append(self._at_once(x[start : start + size], steps, *affines))
        return groups[0] if len(groups) == 1 else torch.cat(groups)

    def _whole_grains(self, steps: int) -> int:
        return -(-steps // self.filter.grain) * self.filter.grain

    def _seen(self, first: int, count: int) -> range:
        start = self.top + first * self.advance
        return range(start, start + (self._whole_grains(count) - 1) * self.advance + self.span)

    def _given(self, window: Tensor, inside: Tensor, first: int, after: Affine) -> Tensor:
        f, row = self.filter, first * self.growth - self.skip
        if f.directly and not winograd.suits_image(inside):
            f = f.directly()
        return self.function(f, window, after)[:, :, max(-row, 0) : self.shape[2] - row]

    def _window(self, shape: Sequence[int], seen: range) -> tuple[Tensor, Tensor]:
        """Memory for these rows with the zeros in place, and the part that lies in the image."""
        (batch, channels, height, width), (left, right) = shape, self.margins
        window = bands.empty((batch, channels, len(seen), left + width + right))
        start, stop = max(-seen.start, 0), max(height - seen.start, 0)
        for border in (
            *(window[:, :, :start], window[:, :, stop:]),
            *(window[..., :left], window[..., left + width :]),
        ):
            if border.numel():
                border.zero_()
        return window, window[:, :, start:stop, left : left + width]

    def _at_once(self, x: Tensor, steps: int, before: Affine, after: Affine) -> Tensor:
        seen = self._seen(0, steps)
        if seen == range(x.shape[2]) and not any(self.margins):
            x = before(x)
            return self._given(x, x, 0, after)
        window, inside = self._window(x.shape, seen)
        before(x[:, :, max(seen.start, 0) : max(seen.stop, 0)], out=inside)
        return self._given(window, inside, 0, after)

    def _bands(
        self, reader: Reader, shape: Sequence[int], steps: int, count: int, *affines: Affine
    ) -> Iterator[Tensor]:
        for sample in range(shape[0]):
            before, after = (each.for_samples(sample, 1) for each in affines)
            rows = _Rows(reader, shape[2], max(self.span - self.advance, 0), before)
            for first in range(0, steps, count):
                seen = self._seen(first, min(count, steps - first))
                size = (1, *shape[1:])  # the window has no name, which would keep it alive
                yield self._given(*rows.fill(*self._window(size, seen), seen), first, after)
            rows.pass_over(shape[2])


class _Rows:
    """Hands out one sample's rows for windows that move down and overlap."""

    def __init__(self, reader: Reader, height: int, overlap: int, before: Affine) -> None:
        self.reader, self.height, self.overlap, self.before = reader, height, overlap, before
        self.position, self.tail = 0, torch.empty(0)

    def pass_over(self, row: int) -> None:
        for part in self.reader.parts(min(row, self.height) - self.position):
            self.position += part.shape[2]

    def fill(self, window: Tensor, inside: Tensor, seen: range) -> tuple[Tensor, Tensor]:
        start, count = max(seen.start, 0), inside.shape[2]
        self.pass_over(start)
        filled = min(max(self.position - start, 0), count)
        if filled:
            inside[:, :, :filled] = self.tail[:, :, -filled:]
        for part in self.reader.parts(count - filled):
            self.before(part, out=inside[:, :, filled : filled + part.shape[2]])
            filled, self.position = filled + part.shape[2], self.position + part.shape[2]
        self.tail = inside[:, :, max(count - self.overlap, 0) :].clone()
        return window, inside


def _check_channels(x: Image, f: Filter | TransposedFilter) -> None:
    if len(x.shape) != 4 or x.shape[1] != f.inputs:
        raise ValueError(f"a filter for {f.inputs} channels cannot take {list(x.shape)}")


def _between(layer: Callable[..., Image], x: Image, first: Maps, last: Maps, outputs: int) -> Image:
    """Hands the layer the map on each side, if it leaves the shape alone, and applies any other."""
    *earlier, before = first or [NOTHING]
    after, *later = last or [NOTHING]
    x = bands.transform(x, earlier)
    if not before.fits(x.shape):
        x, before = bands.transform(x, [before]), NOTHING
    if not after.fits((x.shape[0], outputs, 1, 1)):
        after, later = NOTHING, [after, *later]
    return bands.transform(layer(x, before, after), later, is_spare=True)


@kernel(fresh=True)
def convolve(x: Image, f: Filter, padding: Padding, before: Maps = (), after: Maps = ()) -> Image:
    """`before` scales and shifts the input ahead of the padding, and `after` the result."""
    return _between(functools.partial(_convolve, f, padding), x, before, after, f.outputs)


@kernel(fresh=True)
def convolve_transposed(
    x: Image,
    f: TransposedFilter,
    shape: Sequence[int],
    padding: Padding,
    before: Maps = (),
    after: Maps = (),
) -> Image:
    return _between(functools.partial(_transposed, f, shape, padding), x, before, after, f.outputs)


def _mix_channels(
    f: Filter, x: Tensor, scale: Tensor | None, shift: Tensor | None, *after: Any
) -> Tensor:
    if scale is not None and shift is None and f.groups == 1:
        return f.taking(scale)(x, Affine(*after))
    return f(scale_and_shift(x, scale, shift), Affine(*after))


def _convolve(f: Filter, padding: Padding, x: Image, before: Affine, after: Affine) -> Image:
    _check_channels(x, f)
    widths = window_kernels.padding_widths(padding, x.shape[2:], f.spans, f.strides)
    sizes = window_kernels.window_counts(x.shape[2:], widths, f.spans, f.strides)
    if min(sizes) < 1:
        raise ValueError(f"a window of {f.spans} does not fit an image of {list(x.shape[2:])}")
    shape = (x.shape[0], f.outputs, *sizes)
    if isinstance(x, Bands) and max(*f.spans, *f.strides) == 1 and not any(map(any, widths)):
        return bands.mapped(functools.partial(_mix_channels, f), [x, *before, *after], shape)
    top, margins = -widths[0][0], widths[1]
    sweep = _Sweep(operator.call, f, shape, top, f.spans[0], f.strides[0], margins=margins)
    return sweep(x, before, after)


def _transposed(
    f: TransposedFilter,
    shape: Sequence[int],
    padding: Padding,
    x: Image,
    before: Affine,
    after: Affine,
) -> Image:
    _check_channels(x, f)
    widths = window_kernels.padding_widths(padding, shape[2:], f.spans, f.strides)
    implied = window_kernels.window_counts(shape[2:], widths, f.spans, f.strides)
    if (shape[0], shape[1], *implied) != (x.shape[0], f.outputs, *x.shape[2:]):
        raise ValueError(f"output_shape {list(shape)} does not fit the input {list(x.shape)}")
    left = widths[1][0]
    right = (x.shape[3] - 1) * f.strides[1] + f.spans[1] - left - shape[3]
    crop = min(left, max(right, 0))

    def function(f: TransposedFilter, window: Tensor, after: Affine) -> Tensor:
        return f(window, after, crop, max(-right, 0))[..., left - crop : left - crop + shape[3]]

    first, skip = divmod(widths[0][0], f.strides[0])
    top = first - f.reach + 1
    sweep = _Sweep(function, f, shape, top, f.reach, growth=f.strides[0], skip=skip)
    return sweep(x, before, after)


#: What the passes put in place of a plain convolution.
LAYERS = (convolve, convolve_transposed)
