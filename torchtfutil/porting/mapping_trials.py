"""Settling a mapping by running the module, filled that way, beside the original.

*Twins* are stored variables that the original applies to the same tensor, as two heads or the
projections of an attention layer. A layer agrees with its twin's weights too, so that mistake
shows only where their results meet, if they ever do.
"""

import functools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torchtfutil.base.errors import listing
from torchtfutil.checkpoints.torch_layers import Destination
from torchtfutil.network.module_body import module_variables
from torchtfutil.porting.candidates import Candidates, Choice, Picks
from torchtfutil.porting.departures import Search
from torchtfutil.porting.feeds import Feed
from torchtfutil.porting.pairings import Pairing
from torchtfutil.porting.recordings import Step, ancestors
from torchtfutil.porting.twin_runs import TwinRuns

_FEW_CHOICES, _MANY_CHOICES = 2, 8  # to try for one variable, and variables to try at a departure
_FEW_RUNS, _MANY_RUNS = 16, 200  # with twins swapped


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


class Outcome(NamedTuple):
    """The module `matches` on these `feeds`, perhaps with remedies for faults of its own."""

    matches: bool
    feeds: list[Feed]
    proven: Picks
    notes: list[str]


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
        self._stored_names, self._run_count = stored_names, 0
        self._uses: dict[str, Step] = {}  # the original's first step with each stored variable
        for step in runs.reference.run.steps:
            for name in filter(None, map(stored_names.get, step.variables)):
                self._uses.setdefault(name, step)
        candidates.running = {name: place for place, name in enumerate(self._uses)}
        names = {id(x): name for name, x in module_variables(runs.module).items()}
        self._owners: dict[str, list[Destination]] = {}  # by the name of a tensor that they fill
        for variable in candidates.order:
            for tensor in variable.tensors.values():
                self._owners.setdefault(names[id(tensor)], []).append(variable)

    def outcome(self) -> Outcome:
        used = self._trial({}).steps
        self._candidates.order = [*used, *(x for x in self._candidates.order if x not in used)]
        trial = self._trial({})
        while trial.pairing.departed and (better := self._improved(trial)):
            trial = better
        proven = self._proven(trial)
        count = f"Running both confirms {len(proven)} of {len(trial.picks)} variables."
        return Outcome(trial.pairing.matches, self._runs.feeds, proven, [count, *self._why(trial)])

    def _why(self, trial: Trial) -> Iterator[str]:
        """What kept the two from agreeing, if anything did."""
        runs, agreeing = self._runs, trial.agreeing
        is_complete = bool(agreeing) and len(agreeing) == len(trial.picks.keys() & trial.steps)
        failure = runs.reference.run.failure or trial.pairing.run.failure
        if (feed := runs.feeds[0]).is_swapped:
            yield f"The module takes {listing(feed.names)}, in that order."
        if failure and not is_complete:
            side = "original" if runs.reference.run.failure else "module"
            advice = " Pass real inputs after the source." if runs.is_made_up else ""
            yield f"The {side} fails: {str(failure).splitlines()[0]}{advice}"
        elif not is_complete:
            yield "The module departs before the rest: compare_port says where."
        elif runs.changes and not runs.reference.run.failure:
            yield "The module has faults of its own: compare_port names them."

    def _trial(self, pins: Picks) -> Trial:
        """Runs the module with these picks, and with guesses for the other variables."""
        self._run_count += 1
        self._fill(picks := self._candidates.guess(pins))
        pairing, steps = self._runs.pairing(), dict[Destination, Step]()
        for step in pairing.run.steps:
            own = [variable for name in step.variables for variable in self._owners.get(name, ())]
            for variable in sorted(own, key=lambda each: -len(each.shapes[0])):  # kernels first
                steps.setdefault(variable, step)
        return Trial(picks, pairing, steps)

    def _improved(self, trial: Trial) -> Trial | None:
        """The cheap ways come first. The fault may be the mapping's, or the port's own."""
        return (
            self._corrected(trial, _FEW_CHOICES)
            or self._with_twins_swapped(trial, _FEW_RUNS)
            or self._with_remedy(trial)
            or self._corrected(trial, _MANY_CHOICES)
            or self._with_twins_swapped(trial, _MANY_RUNS)
        )

    def _with_remedy(self, trial: Trial) -> Trial | None:
        self._fill(trial.picks)
        return self._trial(trial.picks) if Search(self._runs, trial.pairing).mend() else None

    def _corrected(self, trial: Trial, most: int) -> Trial | None:
        others = map(self._trial, self._corrections(trial, most))
        return next((each for each in others if each.merit > trial.merit), None)

    def _corrections(self, trial: Trial, most: int) -> Iterator[Picks]:
        """At the first departure, the variables that the original uses next."""
        pairing, pins = trial.pairing, trial.agreeing
        if not pairing.departed:
            return
        following = self._runs.reference.after(pairing.agreed)
        ahead = (name for step in following for name in step.variables)
        stored = dict.fromkeys(map(self._stored_names.get, ahead))
        taken = {choice.name for choice in pins.values()}
        places = {name: place for place, name in enumerate(stored) if name not in taken}
        for variable in [x for x in trial.steps if x not in pins][: most + 1]:
            choices = self._candidates.choices[variable]
            left = [x for x in choices if x.name in places and x != trial.picks.get(variable)]
            for choice in sorted(left, key=lambda x: places[x.name])[:most]:
                yield pins | {variable: choice}

    def _with_twins_swapped(self, trial: Trial, most_runs: int) -> Trial | None:
        """Among three twins, or twins after twins, no single swap may be better. So the search
        goes on from the best that it has seen.
        """
        waiting, seen = [(trial.merit, each) for each in self._swaps(trial)], [trial.picks]
        last = self._run_count + most_runs
        while waiting and self._run_count < last:
            waiting.sort(key=lambda pair: pair[0], reverse=True)
            if (picks := self._candidates.guess(waiting.pop(0)[1])) in seen:
                continue
            seen.append(picks)
            other = self._trial(picks)
            while other.merit <= trial.merit and self._run_count < last:
                # If it has lost ground, the layers after the twins were guessed wrongly.
                most = _MANY_CHOICES if len(other.agreeing) < len(trial.agreeing) else _FEW_CHOICES
                if not (better := self._corrected(other, most)):
                    break
                other = better
            if other.merit > trial.merit:
                return other
            waiting += [(other.merit, each) for each in self._swaps(other)]
        return None

    def _swaps(self, trial: Trial) -> Iterator[Picks]:
        """Each gives a variable before the departure its twin, and keeps only earlier picks."""
        before, pins = ancestors(trial.pairing.departed[:1]), trial.agreeing
        holders = {choice.name: variable for variable, choice in pins.items()}
        for variable in reversed([x for x in pins if trial.steps[x] in before]):
            for twin in self._twins(variable, pins[variable]):
                holder = holders.get(twin.name, variable)
                start = min(trial.steps[variable].number, trial.steps[holder].number)
                earlier = {x: c for x, c in pins.items() if trial.steps[x].number < start}
                is_exchange = pins[variable] in self._candidates.choices[holder]
                yield earlier | ({holder: pins[variable]} if is_exchange else {}) | {variable: twin}

    def _twins(self, variable: Destination, picked: Choice) -> list[Choice]:
        if (step := self._uses.get(picked.name)) is None:
            return []
        uses = {x: self._uses.get(x.name, step) for x in self._candidates.choices[variable]}
        fed_by = self._fed_by
        return [x for x, use in uses.items() if use is not step and fed_by[use] == fed_by[step]]

    @functools.cached_property
    def _fed_by(self) -> dict[Step, set[Hashable]]:
        """For each step of the original, the nearest inputs and steps with variables before it.

        Inputs of one shape count as one, since the module may take them in another order.
        """
        table: dict[Step, set[Hashable]] = {}
        for step in self._runs.reference.run.steps:
            table[step] = set()
            for x in step.parents:
                table[step] |= {x.shape} if x.is_input else {x} if x.variables else table[x]
        return table

    def _proven(self, trial: Trial) -> Picks:
        """The agreeing picks, less twins that nothing later tells apart, and all after those."""
        pairing, reference = trial.pairing, self._runs.reference
        changed = {key for key, _ in self._runs.changes}
        agreeing = {  # with a gain for a remedy, any single number agrees
            variable: picked
            for variable, picked in trial.agreeing.items()
            if math.prod(picked.shape) > 1 or trial.steps[variable].key not in changed
        }
        is_whole = len(pairing.run.outputs) == len(reference.run.outputs)
        if pairing.matches and reference.is_ordered and is_whole and not pairing.run.output_keys:
            return agreeing
        unsure, paired = set[Step](), set(pairing.partners.values())
        for variable, picked in agreeing.items():
            for twin in self._twins(variable, picked):
                a, b = (set(reference.after([self._uses[x.name]])) for x in (picked, twin))
                if not a & b & paired:
                    unsure.add(trial.steps[variable])
        for step in pairing.run.steps:
            if unsure.intersection(step.parents):
                unsure.add(step)
        return {x: choice for x, choice in agreeing.items() if trial.steps[x] not in unsure}
