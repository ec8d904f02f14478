"""The summaries of an optimizer's steps, and its warnings when they keep being skipped."""

import torch

from torchtfutil.base.errors import warn
from torchtfutil.state.summaries import autosummary

_SKIPS_BEFORE_WARNING = 100  # without loss scaling; with it, we warn when the scale collapses
_ADVICE = "Its gradients are not finite: look for NaNs in the loss and the weights."


class StepReports:
    def __init__(self, name: str) -> None:
        self._name, self._id = name, name.replace("/", ".")
        self.skips_in_a_row = 0

    def add_details(self, further_rates: list[float], norm: torch.Tensor | None) -> None:
        """The rates of the groups after the first, and the norm that clipping found."""
        for index, rate in enumerate(further_rates, 1):
            autosummary(f"{self._id}/learning_rate_{index}", rate)
        if norm is not None:
            autosummary(f"{self._id}/gradient_norm", norm)

    def add(self, rate: float, stepped: bool | None, scales: tuple[float, float] | None) -> None:
        """`stepped` is `None` if the gradients were only accumulated.

        `scales` are the log2 of the loss scale that the step used, and of the next one.
        """
        autosummary(f"{self._id}/learning_rate", rate)
        if scales is not None:
            autosummary(f"{self._id}/loss_scaling_log2", scales[0])
        if stepped is None:
            return
        autosummary(f"{self._id}/overflow_frequency", float(not stepped))
        self.skips_in_a_row = 0 if stepped else self.skips_in_a_row + 1
        if scales is None and self.skips_in_a_row == _SKIPS_BEFORE_WARNING:
            warn(f"{self._name} has skipped {self.skips_in_a_row} steps in a row. {_ADVICE}")
        if scales is not None and scales[1] < 0 <= scales[0]:
            warn(f"The loss scale of {self._name} has collapsed below 1. {_ADVICE}")
