"""An optimizer's variables, with their slots and the float32 copies of narrower ones."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from torchtfutil.base.claims import claim
from torchtfutil.base.errors import Error, counted, listing, warn
from torchtfutil.state.variables import caught_up
from torchtfutil.training.gradient_lists import Tensors, lent_gradients

_Maker = Callable[[list[Tensors]], torch.optim.Optimizer]  # takes each group's masters


class _Entry(NamedTuple):
    """What a saved state has for one variable."""

    shape: list[int]
    slots: dict[str, Any]
    master: torch.Tensor | None


class Slots:
    """The torch optimizer is made at a step, and made anew when more variables are trained."""

    def __init__(self, title: str) -> None:
        #: Every variable that was ever given, frozen or not, with its name if it has one.
        self.variables: dict[torch.Tensor, str | None] = {}
        #: Whether slots were loaded or forgotten since the ranks last compared them.
        self.were_replaced = False
        self._title = title
        self._masters: dict[torch.Tensor, torch.Tensor] = {}
        self._optimizer: torch.optim.Optimizer | None = None
        self._groups: list[Tensors] = []  # the variables, as the torch optimizer has them grouped
        self._settings: list[dict[str, Any]] = []  # what its groups were last told
        self._waiting: dict[torch.Tensor, dict[str, Any]] = {}  # for the next torch optimizer
        # A checkpoint's values for all variables, such as Adam's powers. `None` after a step.
        self._carried: dict[str, float] | None = None
        self._early_state: Mapping[str, Any] | None = None  # loaded before any variable was given
        self._unclaimed: dict[str, _Entry] = {}  # loaded for variables that may yet be given

    def accept(self, given: dict[torch.Tensor, str | None]) -> None:
        """Variables may join at any time, and may be left out while they are frozen."""
        if any(each.requires_grad and each not in given for each in self.variables):
            raise Error(
                f"{self._title} was first given other variables. An Optimizer goes on training "
                "those, unless they are frozen: make another for these. For several GPUs, start a "
                "process each with torchrun."
            )
        if all(each in self.variables for each in given):
            return
        if any(not each.is_leaf or (each.is_complex() and each.requires_grad) for each in given):
            raise Error(f"{self._title} trains real leaf tensors, not complex or computed ones.")
        # In the order given, which is the one that a resumed program will have from its start.
        variables = given | {k: v for k, v in self.variables.items() if k not in given}
        if self._carried is not None:
            self._require_some(self._waiting, variables)
        if self._early_state is not None:
            self._fill(self._early_state, variables)
        self.variables, self._early_state = variables, None
        self._take_unclaimed()

    def master(self, variable: torch.Tensor) -> torch.Tensor:
        """What the torch optimizer updates: the variable, or a float32 copy of a narrower one."""
        if (found := self._masters.get(variable)) is None:
            self._drop_optimizer()
            found = variable if variable.itemsize >= 4 else variable.detach().float()
            self._masters[variable] = found
        return found

    @torch.no_grad()
    def step(
        self,
        gradients: dict[torch.Tensor, torch.Tensor],
        groups: list[Tensors],
        settings: list[dict[str, Any]],
        make: _Maker,
        **options: Any,
    ) -> None:
        trained = list(gradients)
        masters = list(map(self.master, trained))
        if [list(map(id, x)) for x in groups] != [list(map(id, x)) for x in self._groups]:
            self._drop_optimizer()
            self._groups = list(map(list, groups))
        if self._optimizer is None:
            self._optimizer = self._filled_optimizer(trained, make)
            self._settings = [self._optimizer.defaults | {"lr": None}] * len(groups)
        self._set(self._optimizer, settings)
        narrow = [pair for pair in zip(trained, masters, strict=True) if pair[0] is not pair[1]]
        idle = []
        if len(trained) < len(self._masters):
            idle = [master for each, master in self._masters.items() if each not in gradients]
        # The torch optimizer passes over variables without a gradient.
        lent = [*gradients.values(), *[None] * len(idle)]
        with claim(writes=trained), lent_gradients(masters + idle, lent):
            for variable, master in narrow:
                master.copy_(caught_up(master, variable))
            self._optimizer.step(**options)
            torch.autograd.graph.increment_version(masters)  # a fused step does not do this
            for variable, master in narrow:
                variable.copy_(master)
        torch.clear_autocast_cache()  # or an autocast block around the loop would keep old weights

    def advance_powers(self, betas: dict[torch.Tensor, tuple[float, float]]) -> None:
        """For a queued step of Adam that turns out to have been taken. The keys are masters."""
        for variable, slots in self.by_variable().items():
            if factors := betas.get(self._masters.get(variable, variable)):
                slots["beta1_power"] *= factors[0]
                slots["beta2_power"] *= factors[1]

    def _set(self, optimizer: torch.optim.Optimizer, settings: list[dict[str, Any]]) -> None:
        """Only what has changed: some classes keep counters in their groups, or split them."""
        changes = [
            {key: value for key, value in new.items() if key not in old or value is not old[key]}
            for new, old in zip(settings, self._settings, strict=True)
        ]
        for group, changed in zip(optimizer.param_groups, itertools.cycle(changes)):
            group.update(changed)
        self._settings = settings

    def forget(self) -> None:
        self._optimizer = self._early_state = None
        self._waiting, self._unclaimed = {}, {}
        self._carried, self.were_replaced = None, True

    def carry(self, slots: dict[torch.Tensor, dict[str, Any]], shared: dict[str, float]) -> None:
        """Take a checkpoint's slots, and keep those that were restored since the last step."""
        slots = ({} if self._carried is None else self._waiting) | {
            k: v | shared for k, v in slots.items()
        }
        if self.variables:
            self._require_some(slots, self.variables)
        self.forget()
        self._waiting, self._carried = slots, shared

    def state(self) -> dict[str, Any]:
        """As docs/format.md describes it. The tensors are the live ones."""
        if self._early_state is not None:
            return {key: self._early_state[key] for key in ("names", "shapes", "slots", "masters")}
        slots, variables = self.by_variable(), self.variables or dict.fromkeys(self._waiting)
        copies = {k: v for k, v in self._masters.items() if k is not v}
        entries = [_Entry(list(v.shape), slots.get(v, {}), copies.get(v)) for v in variables]
        entries += self._unclaimed.values()
        return {
            "names": _if_distinct([*variables.values(), *self._unclaimed]),
            "shapes": [each.shape for each in entries],
            "slots": {i: each.slots for i, each in enumerate(entries) if each.slots},
            "masters": {i: x.master for i, x in enumerate(entries) if x.master is not None},
        }

    def load(self, state: Mapping[str, Any]) -> None:
        """Takes over the tensors of `state`."""
        if self.variables:
            self._fill(state, self.variables)
            self._take_unclaimed()
        else:
            self.forget()
            self._early_state = state

    def _fill(self, state: Mapping[str, Any], variables: dict[torch.Tensor, str | None]) -> None:
        entries = [
            _Entry(list(shape), state["slots"].get(index, {}), state["masters"].get(index))
            for index, shape in enumerate(state["shapes"])
        ]
        places = _places(self._title, state["names"], len(entries), variables)
        fits = len(places) == len(entries) and all(
            isinstance(place, str) or list(place.shape) == entry.shape
            for place, entry in zip(places, entries, strict=True)
        )
        if not fits:
            raise Error(
                f"The state for {self._title} belongs to other variables: it has shapes "
                f"{listing(map(str, state['shapes']))}, not "
                f"{listing(str(list(each.shape)) for each in variables)}."
            )
        self.forget()
        for variable, master in self._masters.items():
            if master is not variable:
                master.copy_(variable.detach())
        for place, entry in zip(places, entries, strict=True):
            if isinstance(place, str):
                self._unclaimed[place] = entry
            else:
                self._take(place, entry)

    def _take_unclaimed(self) -> None:
        for variable, name in self.variables.items():
            if name in self._unclaimed and self._unclaimed[name].shape == list(variable.shape):
                self._take(variable, self._unclaimed.pop(name))

    def _take(self, variable: torch.Tensor, entry: _Entry) -> None:
        if entry.slots:
            self._drop_optimizer()
            self._waiting[variable] = entry.slots
        if entry.master is not None and self.master(variable) is not variable:
            self.master(variable).copy_(entry.master)

    def by_variable(self) -> dict[torch.Tensor, dict[str, Any]]:
        if self._optimizer is None:
            shared = self._carried or {}
            return {
                x: dict(shared) for x in self.variables if shared and x.requires_grad
            } | self._waiting
        state = self._optimizer.state
        return self._waiting | {k: state[v] for k, v in self._masters.items() if v in state}

    def _drop_optimizer(self) -> None:
        if self._optimizer is not None:
            self._waiting, self._optimizer = self.by_variable(), None

    def _filled_optimizer(self, trained: Tensors, make: _Maker) -> torch.optim.Optimizer:
        count = sum(each not in self._waiting for each in trained)
        if count and self._carried is not None:
            warn(
                f"The checkpoint had no slots for {counted(count, 'variable')} of {self._title}. "
                "Those start from zero."
            )
        groups = [[x for x in group if x in self._masters] for group in self._groups]
        optimizer = make([list(map(self.master, group)) for group in groups])
        waiting, held = self.by_variable(), dict.fromkeys(itertools.chain(*groups))
        slots = {i: waiting[v] for i, v in enumerate(held) if v in waiting}
        if slots:
            fresh = optimizer.state_dict()
            optimizer.load_state_dict({**fresh, "state": fresh["state"] | slots})
        self._waiting = {k: v for k, v in self._waiting.items() if k not in held}
        self._carried = None
        return optimizer

    def _require_some(self, slots: Mapping[Any, Any], variables: Mapping[Any, Any]) -> None:
        if not any(each in slots for each in variables):
            raise Error(
                f"The checkpoint's slots belong to other variables than {self._title} trains. "
                "Restore the network that it trains, or call reset_optimizer_state()."
            )


def _places(
    title: str, names: list[str] | None, count: int, variables: dict[torch.Tensor, str | None]
) -> list[Any]:
    """For each of a state's entries: its variable, or its name if there is none of that name."""
    if not count:
        return []
    if names and _if_distinct(list(variables.values())):
        named = {name: variable for variable, name in variables.items()}
        if named.keys() >= set(names) or named.keys() <= set(names):
            return [named.get(name, name) for name in names]
        if not named.keys().isdisjoint(names):  # we cannot tell renamed layers from other ones
            raise Error(
                f"The state for {title} belongs to other variables: it has "
                f"{listing(x for x in names if x not in named)} and lacks "
                f"{listing(str(x) for x in named if x not in names)}. Pass the frozen layers too, "
                "or a list to have the order decide."
            )
    # Without names in common, the order decides. Version 1 left frozen variables out.
    return [each for each in variables if each.requires_grad or count == len(variables)]


def _if_distinct(names: list[Any]) -> list[str] | None:
    return None if None in names or len(set(names)) < len(names) else names
