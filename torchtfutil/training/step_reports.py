"""The summaries of an optimizer's steps, and its warnings when they keep being skipped."""

from collections.abc import Sequence

import torch

from torchtfutil.base.errors import listing, warn
from torchtfutil.state.summaries import autosummary
from torchtfutil.training.queued_steps import Overflow

_SKIPS_BEFORE_WARNING = 100  # without loss scaling; with it, we warn when the scale collapses
_ADVICE = "Its gradients are not finite: look for NaNs in the loss and the weights."


class StepReports:
    def __init__(self, name: str) -> None:
        self._name, self._id = name, name.replace("/", ".")
        self.skips_in_a_row = 0

    def add(self, rate: float, stepped: bool | None, scales: tuple[float, float] | None) -> None:
        """Both `summarize` and `note`. `stepped` is `None` if the gradients were only summed."""
        self.summarize([rate], None if stepped is None else not stepped, scales and scales[0])
        if stepped is not None:
            self.note(stepped, scales)

    def summarize(
        self,
        rates: Sequence[float],
        overflow: Overflow | None,
        log2: float | torch.Tensor | None,
        norm: torch.Tensor | None = None,
    ) -> None:
        """Each group's rate, the log2 of the loss scale, and the norm that clipping found."""
        autosummary(f"{self._id}/learning_rate", rates[0])
        if log2 is not None:
            autosummary(f"{self._id}/loss_scaling_log2", log2)
        if overflow is not None:
            autosummary(f"{self._id}/overflow_frequency", overflow)
        for index, rate in enumerate(rates[1:], 1):
            autosummary(f"{self._id}/learning_rate_{index}", rate)
        if norm is not None:
            autosummary(f"{self._id}/gradient_norm", norm, condition=overflow == 0)

    def note(self, stepped: bool, scales: tuple[float, float] | None) -> None:
        """`scales` are the log2 of the loss scale that the step used, and of the next one."""
        self.skips_in_a_row = 0 if stepped else self.skips_in_a_row + 1
        if scales is None and self.skips_in_a_row == _SKIPS_BEFORE_WARNING:
            warn(f"{self._name} has skipped {self.skips_in_a_row} steps in a row. {_ADVICE}")
        if scales is not None and scales[1] < 0 <= scales[0]:
            warn(f"The loss scale of {self._name} has collapsed below 1. {_ADVICE}")

    def note_nan(self, names: Sequence[str], flags: Sequence[torch.Tensor]) -> None:
        """`flags` tell which of these variables held NaN after a skipped step."""
        if found := [name for name, flag in zip(names, flags, strict=True) if flag]:
            warn(
                f"{self._name} skipped a step, but its forward pass has left NaN in "
                f"{listing(found)}. Reset those, or go back to a snapshot."
            )
