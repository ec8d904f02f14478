"""Convolutions with prepared filters. A large image is taken and given band by band."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from torchtfutil.compat.fast import bands
from torchtfutil.compat.fast.bands import Bands, Image, Reader
from torchtfutil.compat.fast.filters import Filter, TransposedFilter
from torchtfutil.compat.trace import kernels
from torchtfutil.compat.trace.kernels import Padding


@dataclass
class _Sweep:
    """A filter's way down an image, in steps. Rows outside the input are zeros."""

    function: Callable[[Tensor], Tensor]  # from the rows that some steps see, to those they give
    filter: Filter | TransposedFilter
    shape: Sequence[int]  # of the result
    top: int  # the first input row that step 0 sees
    span: int  # input rows that a step sees
    advance: int = 1  # input rows from one step to the next
    growth: int = 1  # rows that a step gives
    skip: int = 0  # rows that are given ahead of the result's first
    margins: Sequence[int] = (0, 0)  # columns of zeros

    def __call__(self, x: Image) -> Image:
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
            source = self._bands(bands.reader_of(x), x.shape, steps, count)
            return bands.stream(self.shape, source, x)
        groups = [self._at_once(each, steps) for each in x.split(fitting // steps)]
        return groups[0] if len(groups) == 1 else torch.cat(groups)

    def _whole_grains(self, steps: int) -> int:
        return -(-steps // self.filter.grain) * self.filter.grain

    def _seen(self, first: int, count: int) -> range:
        start = self.top + first * self.advance
        return range(start, start + (self._whole_grains(count) - 1) * self.advance + self.span)

    def _given(self, window: Tensor, first: int) -> Tensor:
        row = first * self.growth - self.skip
        return self.function(window)[:, :, max(-row, 0) : self.shape[2] - row]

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

    def _at_once(self, x: Tensor, steps: int) -> Tensor:
        seen = self._seen(0, steps)
        if seen == range(x.shape[2]) and not any(self.margins):
            return self._given(x, 0)
        window, inside = self._window(x.shape, seen)
        inside.copy_(x[:, :, max(seen.start, 0) : max(seen.stop, 0)])
        return self._given(window, 0)

    def _bands(
        self, reader: Reader, shape: Sequence[int], steps: int, count: int
    ) -> Iterator[Tensor]:
        for _ in range(shape[0]):
            rows = _Rows(reader, shape[2], max(self.span - self.advance, 0))
            for first in range(0, steps, count):
                seen = self._seen(first, min(count, steps - first))
                yield self._given(rows.fill(*self._window((1, *shape[1:]), seen), seen), first)
            rows.pass_over(shape[2])


class _Rows:
    """Hands out one sample's rows for windows that move down and overlap."""

    def __init__(self, reader: Reader, height: int, overlap: int) -> None:
        self.reader, self.height, self.overlap = reader, height, overlap
        self.position, self.tail = 0, torch.empty(0)

    def pass_over(self, row: int) -> None:
        for part in self.reader.parts(min(row, self.height) - self.position):
            self.position += part.shape[2]

    def fill(self, window: Tensor, inside: Tensor, seen: range) -> Tensor:
        start, count = max(seen.start, 0), inside.shape[2]
        self.pass_over(start)
        filled = min(max(self.position - start, 0), count)
        if filled:
            inside[:, :, :filled] = self.tail[:, :, -filled:]
        for part in self.reader.parts(count - filled):
            inside[:, :, filled : filled + part.shape[2]] = part
            filled, self.position = filled + part.shape[2], self.position + part.shape[2]
        self.tail = inside[:, :, max(count - self.overlap, 0) :].clone()
        return window


def _check_channels(x: Image, f: Filter | TransposedFilter) -> None:
    if len(x.shape) != 4 or x.shape[1] != f.inputs:
        raise ValueError(f"a filter for {f.inputs} channels cannot take {list(x.shape)}")


def convolve(x: Image, f: Filter, padding: Padding) -> Image:
    _check_channels(x, f)
    widths = kernels.padding_widths(padding, x.shape[2:], f.spans, f.strides)
    sizes = kernels.window_counts(x.shape[2:], widths, f.spans, f.strides)
    if min(sizes) < 1:
        raise ValueError(f"a window of {f.spans} does not fit an image of {list(x.shape[2:])}")
    shape = (x.shape[0], f.outputs, *sizes)
    if isinstance(x, Bands) and max(*f.spans, *f.strides) == 1 and not any(map(any, widths)):
        return bands.mapped(f, [x], shape)
    sweep = _Sweep(f, f, shape, -widths[0][0], f.spans[0], f.strides[0], margins=widths[1])
    return sweep(x)


def convolve_transposed(
    x: Image, f: TransposedFilter, shape: Sequence[int], padding: Padding
) -> Image:
    _check_channels(x, f)
    widths = kernels.padding_widths(padding, shape[2:], f.spans, f.strides)
    implied = kernels.window_counts(shape[2:], widths, f.spans, f.strides)
    if (shape[0], shape[1], *implied) != (x.shape[0], f.outputs, *x.shape[2:]):
        raise ValueError(f"output_shape {list(shape)} does not fit the input {list(x.shape)}")
    left = widths[1][0]
    right = (x.shape[3] - 1) * f.strides[1] + f.spans[1] - left - shape[3]
    crop = min(left, max(right, 0))

    def function(window: Tensor) -> Tensor:
        return f(window, crop, max(-right, 0))[..., left - crop : left - crop + shape[3]]

    first, skip = divmod(widths[0][0], f.strides[0])
    top = first - f.reach + 1
    return _Sweep(function, f, shape, top, f.reach, growth=f.strides[0], skip=skip)(x)
