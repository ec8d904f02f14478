"""Settling a mapping by running the module, filled that way, beside the original."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torchtfutil.checkpoints.torch_layers import Destination
from torchtfutil.network.module_body import module_variables
from torchtfutil.porting.candidates import Candidates, Choice, Picks
from torchtfutil.porting.departures import Search
from torchtfutil.porting.pairings import Pairing
from torchtfutil.porting.recordings import Step, ancestors
from torchtfutil.porting.twin_runs import TwinRuns


class _Effort(NamedTuple):
    choices: int  # to try for one variable, and variables to try at one departure
    runs: int  # with twins swapped


_QUICK, _THOROUGH = _Effort(2, 8), _Effort(8, 200)


@dataclass
class Trial:
    picks: Picks
    pairing: Pairing
    #: The step at which each variable first meets the inputs, in order.
    steps: dict[Destination, Step]

    @property
    def agreeing(self) -> Picks:
        sound = self.pairing.sound
        return {x: choice for x, choice in self.picks.items() if self.steps.get(x) in sound}

    @property
    def merit(self) -> tuple[int, ...]:
        return self.pairing.matches, len(self.agreeing), len(self.pairing.sound)


class Trials:
    """`fill` puts picks into the module. `stored_names` leads from the original's variables to
    the stored ones.
    """

    def __init__(
        self,
        runs: TwinRuns,
        candidates: Candidates,
        fill: Callable[[Picks], None],
        stored_names: Mapping[str, str],
    ) -> None:
        self._runs, self._candidates, self._fill = runs, candidates, fill
        self._stored_names, self._count = stored_names, 0
        self._uses: dict[str, Step] = {}  # the original's first step with each stored variable
        for step in runs.reference.run.steps:
            for name in filter(None, map(stored_names.get, step.variables)):
                self._uses.setdefault(name, step)
        candidates.running = {name: place for place, name in enumerate(self._uses)}
        names = {id(x): name for name, x in module_variables(runs.module).items()}
        self._owners: dict[str, list[Destination]] = {}
        for variable in candidates.order:
            for tensor in variable.tensors.values():
                self._owners.setdefault(names[id(tensor)], []).append(variable)

    def best(self) -> Trial:
        """Mends the mapping at each departure. If none helps, the port itself may be at fault."""
        order = self._trial({}).steps
        self._candidates.order = [*order, *(x for x in self._candidates.order if x not in order)]
        trial = self._trial({})
        while trial.pairing.departed:
            better = self._corrected(trial, _QUICK) or self._with_twins_swapped(trial, _QUICK)
            better = better or self._mended(trial) or self._corrected(trial, _THOROUGH)
            if not (better := better or self._with_twins_swapped(trial, _THOROUGH)):
                break
            trial = better
        return trial

    def _mended(self, trial: Trial) -> Trial | None:
        self._fill(trial.picks)
        return self._trial(trial.picks) if Search(self._runs, trial.pairing).mend() else None

    def _trial(self, pins: Picks) -> Trial:
        self._count += 1
        self._fill(picks := self._candidates.guess(pins))
        pairing, steps = self._runs.pairing(), dict[Destination, Step]()
        for step in pairing.run.steps:
            own = [variable for name in step.variables for variable in self._owners.get(name, ())]
            for variable in sorted(own, key=lambda each: -len(each.shapes[0])):  # kernels first
                steps.setdefault(variable, step)
        return Trial(picks, pairing, steps)

    def _corrected(self, trial: Trial, effort: _Effort) -> Trial | None:
        others = map(self._trial, self._corrections(trial, effort.choices))
        return next((each for each in others if each.merit > trial.merit), None)

    def _with_twins_swapped(self, trial: Trial, effort: _Effort) -> Trial | None:
        """Among three twins, or twins after twins, no single swap may be better."""
        waiting, seen = [(trial.merit, each) for each in self._swaps(trial)], [trial.picks]
        last = self._count + effort.runs
        while waiting and self._count < last:
            waiting.sort(key=lambda pair: pair[0], reverse=True)
            other = self._trial(waiting.pop(0)[1])
            while self._count < last and (better := self._corrected(other, effort)):
                other = better
            if other.merit > trial.merit:
                return other
            if other.picks not in seen:
                waiting += [(other.merit, each) for each in self._swaps(other)]
                seen.append(other.picks)
        return None

    def _corrections(self, trial: Trial, most: int) -> Iterator[Picks]:
        """At the first departure, the variables that the original uses next."""
        pairing, pins = trial.pairing, trial.agreeing
        if not pairing.departed:
            return
        agreed = [pairing.partners[x] for x in pairing.sources(pairing.departed[0])]
        ahead = (name for step in self._runs.reference.after(agreed) for name in step.variables)
        places = {
            name: i for i, name in enumerate(dict.fromkeys(map(self._stored_names.get, ahead)))
        }
        taken = {choice.name for choice in pins.values()}
        for variable in [x for x in trial.steps if x not in pins][: most + 1]:
            left = [c for c in self._candidates.choices[variable] if c.name not in taken]
            left = [c for c in left if c.name in places and c != trial.picks.get(variable)]
            for choice in sorted(left, key=lambda c: places[c.name])[:most]:
                yield pins | {variable: choice}

    def _swaps(self, trial: Trial) -> Iterator[Picks]:
        """A layer agrees with its twin's weights too, and the mistake shows only later."""
        before, pins = ancestors(trial.pairing.departed[:1]), trial.agreeing
        twins = [(x, c) for x in pins if trial.steps[x] in before for c in self._twins(x, pins[x])]
        for variable, choice in reversed(twins):
            holders = (x for x, own in pins.items() if x is variable or own.name == choice.name)
            start = min(trial.steps[x].number for x in holders)
            earlier = {x: c for x, c in pins.items() if trial.steps[x].number < start}
            yield earlier | {variable: choice}

    def _twins(self, variable: Destination, picked: Choice) -> list[Choice]:
        """The other choices that the original applies to the same tensor, as in two heads."""
        step = self._uses.get(picked.name)
        return [
            choice
            for choice in self._candidates.choices[variable]
            if step and (other := self._uses.get(choice.name, step)) is not step
            if self._sources[other] == self._sources[step]
        ]

    @functools.cached_property
    def _sources(self) -> dict[Step, frozenset[Step]]:
        """For each step of the original, the nearest inputs and steps with variables before it."""
        table: dict[Step, frozenset[Step]] = {}
        for step in self._runs.reference.run.steps:
            own = ({x} if x.variables or not x.parents else table[x] for x in step.parents)
            table[step] = frozenset().union(*own)
        return table

    def proven(self, trial: Trial, are_outputs_in_order: bool) -> Picks:
        """The agreeing picks, less twins that nothing later tells apart, and all after those."""
        pairing, agreeing, reference = trial.pairing, trial.agreeing, self._runs.reference
        # With a gain for a remedy, any single number agrees.
        changed = {key for key, _ in self._runs.changes}
        for variable, picked in list(agreeing.items()):
            if math.prod(picked.shape) == 1 and trial.steps[variable].key in changed:
                del agreeing[variable]
        if pairing.matches and are_outputs_in_order:
            return agreeing
        unsure = set[Step]()
        for variable, picked in agreeing.items():
            for twin in self._twins(variable, picked):
                a, b = (set(reference.after([self._uses[x.name]])) for x in (picked, twin))
                if (a & b).isdisjoint(pairing.partners.values()):
                    unsure.add(trial.steps[variable])
        for step in pairing.run.steps:
            unsure.update([step] if unsure.intersection(step.parents) else [])
        return {x: choice for x, choice in agreeing.items() if trial.steps[x] not in unsure}
