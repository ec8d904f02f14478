"""The gradients of one step: their sums over calls, and then their average over ranks."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from torchtfutil.base import process_group
from torchtfutil.base.checksums import checksum, checksums
from torchtfutil.base.errors import Error, counted, warn
from torchtfutil.base.torch_internals import Foreach
from torchtfutil.training import gradient_lists
from torchtfutil.training.grad_stand_ins import StandIns
from torchtfutil.training.gradient_lists import Tensors
from torchtfutil.training.loss_scale import LossScale, Number, overflow_in
from torchtfutil.training.queued_steps import Overflow
from torchtfutil.training.replicas import Replicas
from torchtfutil.training.slots import Slots

ByVariable = dict[torch.Tensor, torch.Tensor]


class StepGradients:
    """With `skips_unused`, a variable that no loss depends on gets no gradient, and else zeros."""

    def __init__(self, title: str, slots: Slots, scale: LossScale, skips_unused: bool) -> None:
        self.owner: nn.Module | None = None
        self.replicas: Replicas | None = None
        self.trained: Tensors = []  # in the latest step
        self._title, self._slots, self._scale = title, slots, scale
        self._skips_unused = skips_unused
        self._stand_ins = StandIns()
        self._sums: ByVariable = {}
        self._sums_scale: Number = 1.0
        self._count = 0
        self._unused: set[torch.Tensor] = set()
        self._averages: ByVariable | None = None  # they stay after the step, to be looked at
        self._is_read = False  # whether the user has had the averages of a step that is still due
        self._overflow: Overflow | None = None  # known only with a loss scale

    def make_room(self) -> None:
        """Before a backward pass."""
        if self._is_read:
            raise Error(
                f"The gradients of {self._title} were averaged when they were read, through .grad "
                "or averaged_gradients(), so no more can be added. Read or clip them after the "
                "step's last register_gradients. To drop them, call its zero_grad()."
            )
        if not self._count:
            # The last step's memory is freed only now, so that this backward pass reuses it.
            self._sums, self._unused, self._averages = {}, set(), None
        self._follow_scale()

    def add(self, variables: Tensors, found: Sequence[torch.Tensor | None]) -> None:
        sums, masters = self._sums, map(self._slots.master, variables)
        dense = [gradient_lists.dense(*pair) for pair in zip(found, masters, strict=True)]
        new = dict(zip(variables, gradient_lists.unshared(dense), strict=True))
        if self._skips_unused:
            missing = {x for x, each in zip(variables, found, strict=True) if each is None}
            self._unused = {x for x in self._unused if x in missing or x not in new}
            self._unused |= {x for x in missing if x not in sums}
        if sums and (known := [each for each in variables if each in sums]):
            Foreach.add_([sums[each] for each in known], [new[each] for each in known])
        self._sums = new | sums
        self._count += 1
        self._warn_of(self._stand_ins.withdraw())
        hidden = self._unused if process_group.get_world_size() == 1 else ()  # others may use them
        self._stand_ins.show((each for each in self._sums if each not in hidden), self.read)

    def discard(self) -> None:
        self._stand_ins.withdraw()
        self._count, self._is_read = 0, False

    def require_some(self) -> None:
        if not self._count and not (self.trained and process_group.get_world_size() > 1):
            raise Error(
                f"{self._title} has no gradients. Call register_gradients before each step."
            )
        process_group.require_group()

    def read(self) -> ByVariable:
        """The live averages of the step that is due, or else of the last one."""
        if self._averages is None:
            self.require_some()
            self._average(None)
            self._is_read = True
        return self._averages or {}

    def take(self, settings: Callable[[], dict[str, Any]]) -> tuple[ByVariable, Overflow]:
        """The averages for a step, and whether one is not finite. Ranks must share `settings`."""
        try:
            replaced = {each: each.grad for each in self._stand_ins.withdraw()}
            if self._is_read:
                self._take_changes(replaced)
            else:
                self._average(settings)
            if self.replicas is not None and self.replicas.was_read:
                self._confirm(settings())
            if not self._is_read:
                self._warn_of(list(replaced))
            averages = self._averages or {}
            if averages and (self._overflow is None or self._is_read):
                return averages, overflow_in(list(averages.values()), self._overflow)
            return averages, False if self._overflow is None else self._overflow
        finally:
            self.discard()

    def _warn_of(self, replaced: Tensors) -> None:
        if replaced:
            warn(
                f"The .grad of {counted(len(replaced), 'variable')} was set or cleared, but "
                f"{self._title} steps along the gradients that it was given. To change those, "
                "write into .grad in place; to drop them, call its zero_grad()."
            )

    def _follow_scale(self) -> None:
        """Rescale the registered gradients if the loss scale was set or loaded since."""
        earlier, self._sums_scale = self._sums_scale, self._scale.factor()
        if self._count and earlier is not self._sums_scale:
            ratio: Any = self._sums_scale / earlier
            if torch.is_tensor(ratio) or ratio != 1:
                Foreach.mul_(list(self._sums.values()), ratio)

    def _average(self, settings: Callable[[], dict[str, Any]] | None) -> None:
        """`settings` is `None` ahead of the step, when they may still change."""
        sums = []
        if self._count:
            by_id = dict(zip(map(id, self._sums), self._sums.values(), strict=True))
            self.trained = [each for each in self._slots.variables if id(each) in by_id]
            sums = [by_id[id(each)] for each in self.trained]
        if process_group.get_world_size() > 1:
            sums = self._over_ranks(sums, settings and settings())
        else:
            self._follow_scale()
            if self._count > 1:
                Foreach.div_(sums, self._count)
        self._overflow = self._scale.unscale_gradients(sums)
        self._sums, self._averages = {}, dict(zip(self.trained, sums, strict=True))
        for each in self._unused:
            self._averages.pop(each, None)

    def _over_ranks(self, sums: Tensors, settings: dict[str, Any] | None) -> Tensors:
        if self.replicas is None:
            device = self.trained[0].device
            self.replicas = Replicas(self._title, self._slots, self._scale, self.owner, device)
        counts = self.replicas.align(self.trained, settings, self._count, bool(self._unused))
        self._follow_scale()
        if not counts[process_group.get_rank()]:
            sums = [torch.zeros_like(self._slots.master(each)) for each in self.trained]
        self._unused = self.replicas.unused_everywhere(self.trained, self._unused, counts)
        return self.replicas.average(self.trained, sums, counts)

    def _take_changes(self, replaced: dict[torch.Tensor, torch.Tensor | None]) -> None:
        """Once the user has read the gradients, what they assign to `.grad` counts, as in torch."""
        chosen = {x: replaced.get(x, each) for x, each in (self._averages or {}).items()}
        self._averages = {}
        for variable, gradient in chosen.items():
            if gradient is not None or not self._skips_unused:
                plain = None if gradient is None else gradient.detach()
                self._averages[variable] = gradient_lists.dense(plain, self._slots.master(variable))
        for variable in replaced:
            variable.grad = None

    def _confirm(self, settings: dict[str, Any]) -> None:
        """Some rank has run the user's code since the average, so the ranks compare again."""
        assert self.replicas is not None and self._averages is not None
        self.replicas.align(self.trained, settings, self._count, False)
        device, gradients = self.trained[0].device, list(self._averages.values())
        own = checksum(repr(checksums(gradients, device).tolist() if gradients else ()))
        rows = process_group.gather_numbers([own], device)
        if any(row != [own] for row in rows):
            raise Error(
                f"The ranks have changed the averaged gradients of {self._title} in different "
                "ways, so the replicas would drift apart. Clip or change them alike on every rank."
            )
