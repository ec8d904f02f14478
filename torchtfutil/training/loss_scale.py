"""Dynamic loss scaling on NVIDIA's log2 schedule, and the test for non-finite gradients."""

from collections.abc import Callable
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

    def step_if_finite(self, params: list[torch.Tensor], step: Callable[[], Any]) -> bool:
        """Unscale the gradients in `params`, and call `step` unless one is not finite."""
        if self.factor() == 1:  # nothing to unscale, and a disabled GradScaler lets NaNs through
            if is_finite := _has_finite_gradients(params):
                step()
            return is_finite
        scaler = self._current(params[0].device)
        gate: Any = _Gate(params, step, may_overflow=self.factor() < 1)
        try:
            scaler.step(gate)
        finally:
            scaler.update(self._applied)
        return gate.has_stepped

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

    def __init__(self, params: list[Any], step: Callable[[], Any], may_overflow: bool) -> None:
        self.param_groups = [{"params": params}]
        self.has_stepped = False
        self._params, self._step, self._may_overflow = params, step, may_overflow

    def step(self) -> None:
        # GradScaler tests before it unscales, and undoing a scale below 1 may overflow.
        if not self._may_overflow or _has_finite_gradients(self._params):
            self._step()
            self.has_stepped = True


def _has_finite_gradients(params: list[Any]) -> bool:
    return are_finite([each.grad for each in params])


def are_finite(gradients: list[torch.Tensor]) -> bool:
    totals = Foreach.norm(gradients) if gradients[0].is_cuda else [g.sum() for g in gradients]
    # Finite totals prove it quickly. Otherwise look at each element: a total may have overflowed.
    return bool(torch.stack(totals).isfinite().all()) or all(g.isfinite().all() for g in gradients)


def at_least_float32(value: torch.Tensor) -> torch.Tensor:
    return value if value.dtype in (torch.float32, torch.float64) else value.float()
