"""Slots from a checkpoint, kept until the optimizer knows its variables and takes a step."""

from typing import Any

import torch

from torchtfutil.errors import Error, counted, warn
from torchtfutil.training.gradients import Tensors

Slots = dict[str, torch.Tensor]


class CarriedSlots:
    def __init__(
        self,
        optimizer: str,
        slots: list[tuple[torch.Tensor, Slots]],
        shared: dict[str, float],
        earlier: "CarriedSlots | None",
    ) -> None:
        self._optimizer, self._shared = optimizer, shared
        self._slots: dict[int, tuple[torch.Tensor, Slots]] = dict(earlier._slots if earlier else {})
        for variable, values in slots:
            self._slots[id(variable)] = variable, {k: v.contiguous() for k, v in values.items()}

    def require_some(self, variables: Tensors) -> None:
        if not any(id(each) in self._slots for each in variables):
            raise Error(
                f"The checkpoint's slots belong to other variables than {self._optimizer} trains. "
                "Restore the network that it trains, or call reset_optimizer_state()."
            )

    def warn_of_missing(self, variables: Tensors) -> None:
        if count := sum(id(each) not in self._slots for each in variables):
            warn(
                f"The checkpoint had no slots for {counted(count, 'variable')} of "
                f"{self._optimizer}. Those start from zero."
            )

    def state(self, variables: Tensors) -> dict[str, Any]:
        """As in `Optimizer.state_dict`. Without `variables`, for all that have slots."""
        variables = variables or [variable for variable, _ in self._slots.values()]
        _, example = next(iter(self._slots.values()))
        slots: dict[int, dict[str, Any]] = {
            index: dict(self._slots[id(each)][1])
            if id(each) in self._slots
            else {name: torch.zeros_like(each) for name in example}
            for index, each in enumerate(variables)
        }
        slots[0] |= self._shared
        return {"shapes": [list(each.shape) for each in variables], "slots": slots}
