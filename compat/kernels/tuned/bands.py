"""Large images as streams of bands of rows, which stay in the CPU's cache from layer to layer.

A layer that is given `Bands` computes nothing yet: it returns `Bands` of its own. `whole`, or a
reduction, then pulls the rows through all the layers. No row is computed twice.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torchtfutil.compat.ir.kernel import kernel
from torchtfutil.compat.kernels import math_kernels
from torchtfutil.compat.kernels.tuned import enlargement, pointwise
from torchtfutil.compat.kernels.tuned.affine import Affine, scale_and_shift

BAND_BYTES = 8 * 2**20
MAX_BAND_ROWS = 128  # or a thin image would make its wide sources run far ahead
_MAX_DEPTH = 100  # pulling a band nests three Python calls for each layer


class _Link:
    """A band lives for as long as a reader has not passed it, or another may still be opened."""

    band: Tensor
    next: "_Link | None" = None


class Bands:
    """An `[N, C, H, W]` image that `source` yields in order, each band within one sample."""

    def __init__(self, shape: Sequence[int], source: Iterator[Tensor], depth: int) -> None:
        self.shape, self.depth = torch.Size(shape), depth
        self._source, self._first = source, _Link()

    def open(self, is_last: bool = False) -> "Reader":
        reader = Reader(self._source, self._first)
        if is_last:
            del self._first
        return reader


class Reader:
    def __init__(self, source: Iterator[Tensor], link: _Link) -> None:
        self._source, self._link, self._row = source, link, 0

    def take(self, limit: int) -> Tensor:
        """The next rows, as far as they lie in one band."""
        link, start = self._link, self._row
        if link.next is None:
            link.band, link.next = next(self._source), _Link()
        if start + limit < link.band.shape[2]:
            self._row += limit
        else:
            self._link, self._row = link.next, 0
        return link.band[:, :, start : start + limit]

    def parts(self, count: int) -> Iterator[Tensor]:
        while count > 0:
            part = self.take(count)
            count -= part.shape[2]
            yield part

    def exactly(self, count: int) -> Tensor:
        parts = list(self.parts(count))
        return parts[0] if len(parts) == 1 else torch.cat(parts, 2)


Image = Tensor | Bands


def reader_of(x: Image) -> Reader:
    return x.open() if isinstance(x, Bands) else Reader(iter(x.split(1)), _Link())


def stream(shape: Sequence[int], source: Iterator[Tensor], *inputs: Any) -> Image:
    _keep_freed_bands()
    depth = 1 + max((each.depth for each in inputs if isinstance(each, Bands)), default=0)
    bands = Bands(shape, source, depth)
    return bands if depth < _MAX_DEPTH else whole(bands)


@functools.cache
def _keep_freed_bands() -> None:
    """glibc keeps freed blocks for reuse up to the largest size it has seen freed, to 32 MiB.

    Otherwise each band comes fresh from the system, and its page faults cost more than a layer.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")


def empty(shape: Sequence[int]) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device="cpu", memory_format=torch.channels_last)


def whole(x: Image, is_last: bool = True) -> Tensor:
    if not isinstance(x, Bands):
        return x
    result, reader = empty(x.shape), x.open(is_last)
    for sample in result.split(1):
        row = 0
        for part in reader.parts(x.shape[2]):
            sample[:, :, row : row + part.shape[2]] = part
            row += part.shape[2]
    return result


def mapped(function: Callable[..., Tensor], operands: Sequence[Any], shape: Sequence[int]) -> Image:
    """For a function that takes each row on its own. Operands may broadcast."""
    batch, _, height, _ = shape

    def is_aligned(x: Any) -> bool:
        return isinstance(x, Bands) and x.shape[::2] == (batch, height)

    operands = [each if is_aligned(each) else whole(each, is_last=False) for each in operands]
    lead = next((i for i, each in enumerate(operands) if is_aligned(each)), None)
    if lead is None:
        return function(*operands)
    sources = [each.open() if is_aligned(each) else each for each in operands]
    return stream(shape, _map_bands(function, sources, lead, batch, height), *operands)


def _map_bands(
    function: Callable[..., Tensor], sources: list[Any], lead: int, batch: int, height: int
) -> Iterator[Tensor]:
    def next_band(sample: int, rows: list[int]) -> Tensor:
        first = sources[lead].take(height)
        window = slice(rows[0], rows[0] + first.shape[2])
        rows[0] = window.stop
        parts = [first if i == lead else _part(x, sample, window) for i, x in enumerate(sources)]
        return function(*parts)

    for sample in range(batch):
        done = [0]
        while done[0] < height:
            yield next_band(sample, done)  # a local would keep the band alive while suspended


def _part(x: Any, sample: int, rows: slice) -> Any:
    if isinstance(x, Reader):
        return x.exactly(rows.stop - rows.start)
    if isinstance(x, Tensor) and x.ndim == 4 and len(x) > 1:
        x = x[sample : sample + 1]
    return x[..., rows, :] if isinstance(x, Tensor) and x.ndim > 1 and x.shape[-2] > 1 else x


def apply(function: Callable[..., Tensor], spare: int | None, *operands: Any) -> Image:
    """`pointwise.overwriting`, for operands that may be bands."""
    if not any(isinstance(each, Bands) for each in operands):
        return pointwise.overwriting(function, spare, *operands)
    shape = pointwise.broadcast([each.shape for each in operands if isinstance(each, Image)])
    if spare is not None and operands[spare].shape != shape:
        spare = None  # it may be as large as one band, and is needed for the next
    return mapped(functools.partial(pointwise.overwriting, function, spare), operands, shape)


@kernel(pixelwise=True)
def transform(x: Image, maps: Sequence[Affine], is_spare: bool = False) -> Image:
    for scale, shift in maps:
        if scale is not None or shift is not None:
            x, is_spare = apply(scale_and_shift, 0 if is_spare else None, x, scale, shift), True
    return x


def concatenate(parts: Sequence[Image]) -> Image:
    """Along the channels."""
    if len({(x.shape[0], *x.shape[2:]) for x in parts}) > 1:
        raise ValueError(f"cannot join the channels of {[list(x.shape) for x in parts]}")
    batch, _, height, width = parts[0].shape
    shape = (batch, sum(x.shape[1] for x in parts), height, width)

    def join(*bands: Tensor) -> Tensor:
        return torch.cat([x.permute(0, 2, 3, 1) for x in bands], 3).permute(0, 3, 1, 2)

    return mapped(join, parts, shape)


def enlarge(x: Image, factors: Sequence[int]) -> Image:
    if not isinstance(x, Bands):
        return enlargement.enlarge(x, factors)
    batch, channels, height, width = x.shape
    reader, shape = x.open(), (batch, channels, height * factors[0], width * factors[1])
    parts = (part for _ in range(batch) for part in reader.parts(height))
    return stream(shape, (enlargement.enlarge(part, factors) for part in parts), x)


def mean_of_planes(x: Image, squared: bool) -> Tensor:
    """Over height and width. The bands are kept for the layers that go on to use the mean."""
    if not isinstance(x, Bands):
        return math_kernels.mean(x.square() if squared else x, (2, 3), True)
    (batch, channels, height, width), reader = x.shape, x.open()

    def total(band: Tensor) -> Tensor:
        lines = band[0].permute(1, 2, 0).flatten(1)  # long runs in memory, which torch sums fast
        return (lines * lines if squared else lines).sum(0).view(width, channels).sum(0)

    sums = [torch.stack(list(map(total, reader.parts(height)))).sum(0) for _ in range(batch)]
    return (torch.stack(sums) / (height * width)).reshape(batch, channels, 1, 1)


@kernel(measures=True)
def moments_of_planes(x: Image) -> tuple[Tensor, Tensor]:
    """The mean and the variance over height and width, from those of each band's columns."""
    if 0 in x.shape:
        return (mean_of_planes(whole(x, is_last=False), squared=False),) * 2
    (batch, channels, height, width), reader = x.shape, reader_of(x)
    results = []
    for _ in range(batch):
        parts = [part[0].permute(1, 2, 0).flatten(1) for part in reader.parts(height)]
        columns = [torch.batch_norm_update_stats(part, None, None, 0.0) for part in parts]
        means, variances = (torch.stack(each).view(-1, width, channels) for each in zip(*columns))  # noqa: B905
        counts = means.new_tensor([len(part) for part in parts])
        mean = counts @ means.mean(1) / height  # dividing last keeps a flat plane's mean exact
        spreads = (variances + (means - mean).square()).mean(1)
        results.append(torch.stack([mean, counts @ spreads / height]))
    mean, variance = torch.stack(results, 1)[..., None, None]
    return mean, variance
