"""One step of an update rule over a session's variables and their slots."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torchtfutil.base.easydict import EasyDict
from torchtfutil.base.known_values import known
from torchtfutil.compat.scripts.graph.session_state import SessionState
from torchtfutil.compat.scripts.train.rank_averages import averaged, has_replicas
from torchtfutil.compat.trace import Variable
from torchtfutil.training.gradient_lists import Tensors
from torchtfutil.training.update_rules import Lists, UpdateRule

#: For each gradient, the rows that it is for. `None` means all.
Rows = Sequence[torch.Tensor | None]


@dataclass(frozen=True)
class RuleUpdate:
    rule: type[UpdateRule]
    variables: list[Variable]
    slots: dict[str, list[Variable]]
    #: By a setting's name, the variable that holds its power for the next step.
    powers: dict[str, Variable]
    #: Numbers and tensors, the learning rate first. A step is given their values in this order.
    settings: dict[str, Any]
    #: False if these are only some of a step's variables, so that the powers must stay.
    is_whole_step: bool

    @property
    def writes(self) -> list[Variable]:
        slots = (each for slot in self.slots.values() for each in slot)
        return [*self.variables, *slots, *(self.powers.values() if self.is_whole_step else ())]

    @property
    def reads(self) -> list[Variable]:
        """The variables that it reads but does not write."""
        return [] if self.is_whole_step else [*self.powers.values()]

    def step(self, state: SessionState, grads: Tensors, rows: Rows, numbers: list[float]) -> None:
        """The gradients are only read. No row may be named twice."""
        settings = EasyDict(zip(self.settings, numbers, strict=True))
        powers = dict(zip(self.powers, state.numbers_in([*self.powers.values()]), strict=True))
        lists = [[*map(state.value_of, each)] for each in (self.variables, *self.slots.values())]
        rows = [at if at is None else at.to(x.device) for at, x in zip(rows, lists[0], strict=True)]
        parts = [
            [x if at is None else x[at] for x, at in zip(each, rows, strict=True)] for each in lists
        ]
        params, slots = parts[0], Lists(zip(self.slots, parts[1:], strict=True))
        slots |= {f"{name}_power": [x] * len(params) for name, x in powers.items()}
        grads = [g.to(x) for g, x in zip(grads, params, strict=True)]
        if odd := [i for i, x in enumerate(params) if x.shape != grads[i].shape]:
            shape = list(grads[odd[0]].shape)
            raise ValueError(f"the gradient for {self.variables[odd[0]]!r} has shape {shape}")
        self.rule.update(params, grads, numbers[0], settings, slots)
        # A fused kernel does not say that it has written, and the host may have copied a slot.
        torch.autograd.graph.increment_version([x for each in lists[1:] for x in each])
        for index, at in enumerate(rows):
            for whole, part in zip(lists, parts, strict=True) if at is not None else ():
                whole[index][at] = part[index]
        for name, power in powers.items() if self.is_whole_step else ():
            state.set_number(self.powers[name], power * settings[name])


def merged(
    variables: Sequence[Variable], grads: Tensors, rows: Rows, settings: Any, over_ranks: bool
) -> tuple[Tensors, Rows, list[float]]:
    """The gradients with each row once, as the mean `over_ranks`, and the settings as numbers."""
    grads, rows = list(grads), list(rows)
    sparse = {i: at.to(grads[i].device).long() for i, at in enumerate(rows) if at is not None}
    for index, at in sparse.items():
        if not at.is_cpu:  # on a GPU, an id out of range has read zeros, and updates no row
            (kept,) = ((at >= 0) & (at < (variables[index].dims[0] or 0))).nonzero(as_tuple=True)
            grads[index], sparse[index] = grads[index][kept], at[kept]
    if not (over_ranks and has_replicas()):
        for index, at in sparse.items():
            distinct, places = at.unique(return_inverse=True)
            grads[index], rows[index] = _summed(grads[index], places, len(distinct)), distinct
        return grads, rows, [float(known(each)) for each in settings]
    # Each rank has other rows, so whole tables travel, with a count of each row's uses.
    counts = []
    for index, at in sparse.items():
        length = variables[index].dims[0] or 0
        grads[index] = _summed(grads[index], at, length)
        counts.append(_summed(grads[index].new_ones(len(at)), at, length))
    means, numbers = averaged([*grads, *counts], settings)
    for index, count in zip(sparse, means[len(grads) :], strict=True):
        rows[index] = used = count.nonzero()[:, 0]
        means[index] = means[index][used]
    return means[: len(grads)], rows, numbers


def _summed(values: torch.Tensor, places: torch.Tensor, length: int) -> torch.Tensor:
    return values.new_zeros(length, *values.shape[1:]).index_add_(0, places, values)
