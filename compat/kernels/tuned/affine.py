"""A factor and a summand for each channel, which a convolution can apply on its way."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchtfutil.compat.kernels.tuned.magnitudes import is_moderate, peak

#: How much larger than the last summand another may grow, when both are merged into one.
MAX_CANCELLATION = 256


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

    def then(self, other: "Affine") -> "Affine":
        scale = other.scale if self.scale is None else Affine(other.scale)(self.scale)
        return Affine(scale, other.shift if self.shift is None else other(self.shift))


NOTHING = Affine()


def merge(steps: Sequence[tuple[Tensor | None, Tensor | None]]) -> list[Affine]:
    """As few maps as do what these factors and summands do in turn.

    A convolution may take over the first or the last of them.
    """
    maps = [Affine(*each) for each in steps]
    if not all(is_moderate(part) for each in maps for part in each if part is not None):
        return [NOTHING, *maps, NOTHING]
    runs = maps[:1]  # factors, and then summands
    for each in maps[1:]:
        if each.scale is None or runs[-1].shift is None:
            runs[-1] = runs[-1].then(each)
        else:
            runs.append(each)
    merged = runs[:1]
    for each in runs[1:]:
        # Where x is m, (x - m) s is 0, but x s - m s is noise. Only a large summand hides that.
        carried = peak(scale_and_shift(merged[-1].shift, each.scale, None))  # type: ignore[arg-type]
        if carried <= MAX_CANCELLATION * (0 if each.shift is None else peak(each.shift)):
            merged[-1] = merged[-1].then(each)
        else:
            merged.append(each)
    return merged
