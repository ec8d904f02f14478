"""Dynamic loss scaling on NVIDIA's log2 schedule, and the test for non-finite gradients."""

import math
from typing import Any

import torch

from torchtfutil.base.torch_internals import Foreach

# Beyond these, the scale or its inverse leaves float32.
LOWEST, HIGHEST = -126.0, 126.0


class LossScale:
    """`GradScaler` scales, unscales and tests. We set its scale: it cannot keep one constant."""

    def __init__(self, log2: float) -> None:
        self.log2 = torch.tensor(float(log2), dtype=torch.float64, device="cpu")
        #: The value that the schedule last gave `log2`. If they differ, the user has set it.
        self.scheduled = float(log2)
        self._scaler: torch.amp.GradScaler | None = None
        self._applied = 1.0

    def factor(self) -> float:
        return 2.0 ** min(max(self.log2.item(), LOWEST), HIGHEST)

    def shift(self, amount: float) -> None:
        self.scheduled = self.log2.add_(amount).clamp_(LOWEST, HIGHEST).item()

    def scale(self, value: torch.Tensor) -> torch.Tensor:
        return self._current(value.device).scale(at_least_float32(value))

    def unscale(self, value: torch.Tensor) -> torch.Tensor:
        return at_least_float32(value) / self.factor()

    def unscale_gradients(self, params: list[torch.Tensor]) -> bool:
        """Unscale the gradients in `params`. Returns whether they are finite."""
        scaler = self._current(params[0].device)
        gate: Any = _Gate(params)
        try:
            scaler.step(gate)
        finally:
            scaler.update(self._applied)
        # GradScaler tests before it unscales, and undoing a scale below 1 may overflow.
        gradients: Any = (each.grad for each in params)
        return gate.has_stepped and (self.factor() >= 1 or are_finite(list(gradients)))

    def _current(self, device: torch.device) -> torch.amp.GradScaler:
        if self._scaler is None:
            self._scaler = torch.amp.GradScaler(device.type, init_scale=self._applied)
            self._scaler.scale(torch.ones((), device=device))  # it sets itself up on first use
        if self._applied != self.factor():
            self._applied = self.factor()
            self._scaler.update(self._applied)
        return self._scaler


class _Gate:
    """Shown to `GradScaler` as the optimizer, to learn whether it let the step through."""

    def __init__(self, params: list[Any]) -> None:
        self.param_groups = [{"params": params}]
        self.has_stepped = False

    def step(self) -> None:
        self.has_stepped = True


def are_finite(gradients: list[torch.Tensor]) -> bool:
    totals = Foreach.norm(gradients) if gradients[0].is_cuda else [g.sum() for g in gradients]
    # A finite total proves it quickly. Otherwise look at each element: it may have overflowed.
    return math.isfinite(torch.stack(totals).sum()) or all(g.isfinite().all() for g in gradients)


def at_least_float32(value: torch.Tensor) -> torch.Tensor:
    return value if value.dtype in (torch.float32, torch.float64) else value.float()
