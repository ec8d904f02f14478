"""A step of dnnlib's `Optimizer` when it runs: from the towers' gradients to their new weights."""

from dataclasses import dataclass, field
from typing import Any

import torch

from torchtfutil.base.known_values import known, upload_known
from torchtfutil.base.torch_internals import Foreach
from torchtfutil.compat.scripts.graph.session_state import SessionState
from torchtfutil.compat.scripts.train.rank_averages import averaged
from torchtfutil.compat.scripts.train.rule_updates import RuleUpdate
from torchtfutil.compat.trace import Variable
from torchtfutil.training.gradient_lists import Tensors
from torchtfutil.training.loss_scale import HIGHEST, LOWEST, are_finite
from torchtfutil.training.step_reports import StepReports


@dataclass
class _Progress:
    """What a session has accumulated since the last step."""

    sums: Tensors = field(default_factory=list)
    count: int = 0


@dataclass(frozen=True, eq=False)
class TowerUpdate:
    """Without `updates`, the graph itself applies the gradients that a call returns."""

    reports: StepReports
    #: For each tower, its variables, and how many gradients were registered for each.
    counts: list[dict[Variable, int]]
    updates: list[RuleUpdate]
    scales: list[Variable]  # the log2 of each tower's loss scale, if the loss is scaled

    @property
    def writes(self) -> list[Variable]:
        """The trained variables are always among them, so that the ranks keep those equal."""
        trained = (x for each in self.counts for x in each)
        return [*self.scales, *trained, *(x for each in self.updates for x in each.writes)]

    def __call__(
        self, state: SessionState, grads: Any, multiplier: Any, shifts: Any, settings: Any
    ) -> tuple[torch.Tensor, ...]:
        """Whether to step, and if the graph does that, the gradients.

        `grads` has a list for each variable of each tower. `settings` begin with the learning
        rate, and are those of every tower's rule. `shifts` are the rise and fall of the loss scale.
        """
        progress, wanted = state.resource(self, _Progress), float(known(multiplier))
        used = state.numbers_in(self.scales) or [0.0] * len(grads)
        # The sums are never changed in place, because they may be the caller's gradients.
        sums = progress.sums
        for own, counts, log2 in zip(grads, self.counts, used, strict=True):
            share = 2.0**-log2 / wanted / len(grads)
            part = _means(state, own, counts, share)
            sums = [*Foreach.add(sums, part)] if sums else part
        progress.count += 1
        stepped, numbers = None, [float(known(settings[0]))]
        if progress.count < wanted:
            progress.sums = sums if progress.sums else [each.clone() for each in sums]
        else:
            progress.sums, progress.count = [], 0
            sums, numbers = averaged(sums, settings)
            stepped = are_finite(sums)
            for update in self.updates if stepped else ():
                update.step(state, sums, [None] * len(sums), numbers)
            for scale, log2 in zip(self.scales, used, strict=False):
                shift = float(known(shifts[0])) if stepped else -float(known(shifts[1]))
                state.set_number(scale, min(max(log2 + shift, LOWEST), HIGHEST))
        scales = (used[-1], state.numbers_in(self.scales)[-1]) if self.scales else None
        self.reports.add(numbers[0], stepped, scales)
        is_due = upload_known(torch.tensor(bool(stepped)), state.device)
        return is_due, *(() if self.updates else sums)


def _means(state: SessionState, grads: Any, counts: dict[Variable, int], share: float) -> Tensors:
    """`share` times the mean of each variable's gradients. One that does not exist is zero."""
    totals, kind = [], (state.device, torch.float32)
    for own, variable in zip(grads, counts, strict=True):
        parts = [x.to(*kind) for x in own]
        first, *others = parts or [torch.zeros_like(state.value_of(variable)).to(*kind)]
        totals.append(sum(others, first))
    factors = [share / each for each in counts.values()]
    return totals if set(factors) == {1} else [*Foreach.mul(totals, factors)]
