"""Dynamic loss scaling on NVIDIA's log2 schedule, and the test for non-finite gradients."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable
from operator import attrgetter

import numpy as np
import torch

from torchtfutil.base.torch_internals import Foreach
from torchtfutil.base.transfers import upload
from torchtfutil.training.queued_steps import Overflow, QueuedSteps

# Beyond these, the scale or its inverse leaves float32.
LOWEST, HIGHEST = -126.0, 126.0

#: A tensor while it depends on a queued step.
Number = float | torch.Tensor


class LossScale:
    """`GradScaler` would not do: it cannot keep a scale constant, and it waits at each step."""

    def __init__(self, log2: float, queue: QueuedSteps) -> None:
        self.log2 = torch.tensor(float(log2), dtype=torch.float64, device="cpu")
        #: The value that the schedule last gave `log2`. If they differ, the user has set it.
        self.scheduled = float(log2)
        #: Whether the user holds `log2`, which must then never lag behind a step.
        self.is_lent = False
        self._queue = queue

    def settled(self) -> float:
        """`log2` after all queued steps."""
        self._queue.settle()
        return self.log2.item()

    def current(self, function: Callable[[float], float]) -> Number:
        """A function of the log2 that the next step uses."""
        step, log2 = self._queue.unsettled(), self.log2.item()
        if step is None:
            return function(log2)
        return step.choose(*(function(_clamped(log2 + each)) for each in step.shifts))

    def factor(self) -> Number:
        return self.current(_factor)

    def shift(self, amount: float) -> None:
        self.scheduled = self.log2.add_(amount).clamp_(LOWEST, HIGHEST).item()

    def scale(self, value: torch.Tensor) -> torch.Tensor:
        return at_least_float32(value) * _beside(value, self.current(_rounded_factor))

    def unscale(self, value: torch.Tensor) -> torch.Tensor:
        return at_least_float32(value) / _beside(value, self.factor())

    def unscale_gradients(self, gradients: list[torch.Tensor]) -> Overflow | None:
        """In place. It gives `None`, and tests nothing, if the scale is 1."""
        inverse = self.current(lambda log2: 1 / _rounded_factor(log2))
        if isinstance(inverse, float) and inverse == 1:
            return None
        overflow = _tested_and_multiplied(gradients, inverse)
        # Undoing a scale below 1 may overflow.
        may_grow = self.current(lambda log2: float(log2 < 0))
        return (
            overflow_in(gradients, overflow) if torch.is_tensor(may_grow) or may_grow else overflow
        )


def _clamped(log2: float) -> float:
    return min(max(log2, LOWEST), HIGHEST)


def _factor(log2: float) -> float:
    return 2.0 ** _clamped(log2)


def _rounded_factor(log2: float) -> float:
    return float(np.float32(_factor(log2)))


def _beside(value: torch.Tensor, number: Number) -> Number:
    return number.to(value.device) if isinstance(number, torch.Tensor) else number


def overflow_in(gradients: list[torch.Tensor], earlier: Overflow | None = None) -> Overflow:
    """Whether a gradient is not finite, or was at an `earlier` test. It does not wait."""
    if all(map(attrgetter("is_cpu"), gradients)) or earlier is True:
        return bool(earlier) or not are_finite(gradients)
    found = _tested_and_multiplied(gradients, 1.0)
    return _either(found, earlier) if isinstance(earlier, torch.Tensor) else found


def _tested_and_multiplied(gradients: list[torch.Tensor], factor: Number) -> Overflow:
    kinds, flags = defaultdict(list), []
    for each in gradients:
        kinds[each.device, each.dtype].append(each)
    for (device, _), alike in kinds.items():
        flags.append(flag := torch.zeros((), dtype=torch.float32, device=device))
        by = (
            factor.to(device) if isinstance(factor, torch.Tensor) else torch.full_like(flag, factor)
        )
        Foreach.test_and_multiply_(alike, flag, by)
    found = functools.reduce(_either, flags)
    return bool(found) if found.is_cpu else found


def _either(a: Overflow, b: torch.Tensor) -> torch.Tensor:
    return torch.maximum(a, upload(b, a.device)) if isinstance(a, torch.Tensor) else b.clamp(min=a)


def are_finite(gradients: list[torch.Tensor]) -> bool:
    """It only reads them, and waits for the answer."""
    totals = [g.sum() for g in gradients] if gradients[0].is_cpu else Foreach.norm(gradients)
    # A finite total proves it quickly. Otherwise look at each element: it may have overflowed.
    return math.isfinite(torch.stack(totals).sum()) or all(g.isfinite().all() for g in gradients)


def at_least_float32(value: torch.Tensor) -> torch.Tensor:
    return value if value.dtype in (torch.float32, torch.float64) else value.float()
