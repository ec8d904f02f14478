"""A factor and a summand for each channel, which a convolution can apply on its way."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


def scale_and_shift(
    x: Tensor, scale: Tensor | None, shift: Tensor | None, out: Tensor | None = None
) -> Tensor:
    if scale is not None and shift is not None:
        return torch.addcmul(shift, x, scale, out=out)
    if scale is not None:
        return torch.mul(x, scale, out=out)
    if shift is not None:
        return torch.add(x, shift, out=out)
    return x if out is None or out is x else out.copy_(x)


class Affine(NamedTuple):
    """Each part is `[N or 1, C or 1, 1, 1]`."""

    scale: Tensor | None = None
    shift: Tensor | None = None

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        return scale_and_shift(x, *self, out=out)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Affine":
        return Affine(*(None if part is None else function(part) for part in self))

    def fits(self, shape: Sequence[int]) -> bool:
        """Whether it leaves this shape as it is. Broadcasting may enlarge a batch of one."""
        sizes = (pair for x in self if x is not None for pair in zip(x.shape, shape, strict=True))
        return all(size in (1, wanted) for size, wanted in sizes)

    def for_samples(self, start: int, count: int) -> "Affine":
        return self.map(lambda part: part if len(part) == 1 else part[start : start + count])


NOTHING = Affine()
