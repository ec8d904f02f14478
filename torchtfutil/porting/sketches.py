"""What is kept of a tensor, to recognise it with its axes in another order."""

import functools
import itertools
import math
from collections.abc import Iterator

import torch

from torchtfutil.checkpoints.axes import Shape

_MOST_VALUES = 2**15


class Sketch:
    """The values, without axes of size 1. Of a large tensor, only a grid that includes its edges.

    The grid depends on each axis's size and not on its place, so it is the same in any layout.
    """

    def __init__(self, tensor: torch.Tensor, whole: bool = False) -> None:
        values = tensor.detach().squeeze()
        self.shape, self.count = tuple(values.shape), values.numel()
        self.is_whole = whole or self.count <= _MOST_VALUES
        if not self.is_whole:
            for axis, places in enumerate(_grid(self.shape)):
                values = values.index_select(axis, torch.tensor(places, device=values.device))
        values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
        self.values = values.to("cpu", torch.float32, copy=True)
        finite = self.values.nan_to_num(0, 0, 0)
        self.peak = float(finite.abs().max()) if self.count else 0.0
        self.rms = float(finite.double().square().mean().sqrt())
        #: A constant is found in many places, so a partner for one would show nothing.
        self.is_telling = self.peak > 0 and (self.count == 1 or bool(finite.min() < finite.max()))

    @property
    def is_coarse(self) -> bool:
        """Whether it has only whole numbers, as classes and a saturated softmax do."""
        return bool(((self.values - self.values.round()).abs() <= 1e-3 * min(self.peak, 1)).all())

    def arranged_as(self, other: "Sketch") -> Iterator[torch.Tensor]:
        """The values in each order of axes that gives the other's shape, and reshaped to it."""
        if self.values.numel() != other.values.numel() or self.count != other.count:
            return
        for order in _orders(self.shape, other.shape):
            yield self.values.permute((*order, *range(len(order), self.values.ndim)))
        if self.is_whole and self.shape != other.shape:
            yield self.values.reshape(other.values.shape)

    def difference(self, other: "Sketch") -> float:
        """In the best arrangement, as a fraction of the other's largest magnitude."""
        return min((other.gap(values) for values in self.arranged_as(other)), default=math.inf)

    def gap(self, values: torch.Tensor) -> float:
        """For values in this one's arrangement. It is infinite where only one side is finite."""
        is_equal = (values == self.values) | (values.isnan() & self.values.isnan())
        gaps = (values - self.values).abs().nan_to_num(math.inf, math.inf).masked_fill(is_equal, 0)
        return float(gaps.max()) / (self.peak or 1) if self.count else 0.0


@functools.cache
def _grid(shape: Shape) -> list[list[int]]:
    """Evenly spaced places along each axis. All long axes get as many, and short ones are whole."""
    most = _MOST_VALUES
    while most > 2 and math.prod(min(most, size) for size in shape) > _MOST_VALUES:
        most -= 1
    counts = [min(size, most) for size in shape]
    return [
        [i * (size - 1) // (n - 1) for i in range(n)] for size, n in zip(shape, counts, strict=True)
    ]


@functools.cache
def _orders(shape: Shape, wanted: Shape) -> list[Shape]:
    if sorted(shape) != sorted(wanted):
        return []
    choices = [[axis for axis, size in enumerate(shape) if size == each] for each in wanted]
    orders = (order for order in itertools.product(*choices) if len(set(order)) == len(order))
    return list(itertools.islice(orders, 24))
