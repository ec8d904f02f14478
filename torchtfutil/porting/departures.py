"""Finding the cause of a departure, by running the port again with each remedy."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from torchtfutil.base.errors import listing
from torchtfutil.network.module_body import module_variables
from torchtfutil.porting import remedies
from torchtfutil.porting.pairings import Pairing, differences
from torchtfutil.porting.recordings import Change, Recording, Step, ancestors
from torchtfutil.porting.remedies import Remedy, Scene
from torchtfutil.porting.sketches import Sketch
from torchtfutil.porting.twin_runs import TwinRuns

_MOST_CHANGES, _MOST_PAIRED = 200, 10
_REACH = 40  # how many calls before and after a departure may hold its cause
_CALLS_IN_A_NORM, _NEAR = 8, 0.05


@dataclass(frozen=True)
class Departure:
    """A place where a port departs from its original.

    `layer` is the module's name in the port, and `line` is where the port's code makes the call.
    `cause` is `None` if none was found, and `remedy` then says what is known.
    """

    layer: str
    line: str
    cause: str | None
    remedy: str


class _Fix(NamedTuple):
    step: Step
    remedy: Remedy


class Search:
    """Each remedy that works is kept for the later runs, so that the next fault shows too."""

    def __init__(self, runs: TwinRuns, pairing: Pairing) -> None:
        self._runs, self._reference, self.pairing = runs, runs.reference, pairing

    def departures(self) -> Iterator[Departure]:
        while found := self.mend():
            yield from found
        if self.pairing.departed:
            yield self._unexplained()

    def mend(self) -> list[Departure]:
        """The faults at the first departure, if remedies move it on."""
        if len(self._runs.changes) >= _MOST_CHANGES:
            return []
        if fixes := next(self._faded(), None):
            first = fixes[0].step
        elif self.pairing.departed and (fixes := next(self._working(), None)):
            first = self.pairing.departed[0]
        else:
            return []
        found = [self._departure(first, *each) for each in fixes]
        self._runs.changes += [(step.key, remedy.change) for step, remedy in fixes]
        self.pairing = self._runs.pairing()
        return found

    def _faded(self) -> Iterator[list[_Fix]]:
        """A wrong epsilon can fade from later tensors, so that they vouch for it."""
        pairing, reference = self.pairing, self._reference
        lone = [x for x in pairing.run.steps if x in pairing.sound and x not in pairing.partners]
        for index, step in enumerate(lone):
            span = range(step.number, step.number + _CALLS_IN_A_NORM)
            near = (x for x in lone[index : index + _CALLS_IN_A_NORM] if x.number in span)
            if not (
                other := next(
                    filter(None, (reference.equal_to(x.sketch, _NEAR) for x in near)), None
                )
            ):
                continue
            scene = self._scene([*other.parents, other, *reference.run.steps], [])
            before = {x.key for x in pairing.partners if x.number in span}
            for remedy in remedies.constants(step, scene):
                changed = Pairing(self._run([_Fix(step, remedy)], span), reference)
                if before < {x.key for x in changed.partners if x.number in span}:
                    yield [_Fix(step, remedy)]

    def _working(self) -> Iterator[list[_Fix]]:
        """The call at fault may be later, or earlier, than the first that has no partner."""
        pairing, (first, sources, following) = self.pairing, self._place()
        earlier = sorted(ancestors(first.parents) - {*sources}, key=lambda step: -step.number)
        suspects = [(step, remedies.HIDDEN) for step in sources]
        suspects += [(pairing.first_form(step), remedies.AFTERWARDS) for step in sources]
        suspects += [
            (x, remedies.ALL) for x in pairing.departed if x.number < first.number + _REACH
        ]
        for step in earlier[:_REACH]:
            suspects.append((step, remedies.HIDDEN if step in pairing.partners else remedies.ALL))
        tried = []
        for options in self._options(suspects, following, []):
            yield from self._best([[each] for each in options], first)
            tried += [x for x in options if x.step.number <= first.number]
        # One layer can hide two faults. Many numbers are tried for a constant, so it is left out.
        likely = [x for x in tried if x.remedy.cause not in ("epsilon", "slope")]
        for one in sorted(likely, key=lambda x: x.remedy.cause != "flatten order")[:_MOST_PAIRED]:
            for options in self._options([(first, remedies.SECOND)], following, [one]):
                is_new = (one.step, one.remedy.cause) != (first, options[0].remedy.cause)
                yield from self._best([[one, each] for each in options if is_new], first)

    def _options(
        self, suspects: Iterable[tuple[Step, Any]], following: list[Step], given: list[_Fix]
    ) -> Iterator[list[_Fix]]:
        """The remedies of each kind for each step. An input or an output is no call to change."""
        scene = self._scene(following, given)
        for step, kinds in suspects:
            for kind in kinds if step.parents and step not in self.pairing.run.outputs else ():
                if options := [_Fix(step, remedy) for remedy in kind(step, scene)]:
                    yield options

    def _best(self, options: list[list[_Fix]], first: Step) -> Iterator[list[_Fix]]:
        """Of those with which `first` no longer departs, the one that agrees for longest."""
        working = []
        for fixes in options:
            span = range(min(fixes[0].step.number, first.number), first.number + _REACH)
            pairing = Pairing(self._run(fixes, span), self._reference)
            if any(each.key == first.key for each in pairing.sound):
                working.append((max(each.number for each in pairing.partners), fixes))
        if working:
            yield max(working, key=lambda pair: pair[0])[1]

    def _scene(self, following: list[Step], given: list[_Fix]) -> Scene:
        def result(step: Step, change: Change) -> Sketch | None:
            fixes = [*given, _Fix(step, Remedy("", "", change))]
            run = self._run(fixes, range(step.number, step.number + 1))
            return next((x.sketch for x in run.steps if x.key == step.key), None)

        return Scene(self._reference, following, result)

    def _run(self, fixes: list[_Fix], span: range) -> Recording:
        changes = [*self._runs.changes, *((step.key, remedy.change) for step, remedy in fixes)]
        return self._runs.run_port(changes=changes, span=span)

    def _place(self) -> tuple[Step, list[Step], list[Step]]:
        """The first step that departs, the last that agree, and the original's after those."""
        first = self.pairing.departed[0]
        sources = self.pairing.sources(first)
        return first, sources, self._reference.after([self.pairing.partners[x] for x in sources])

    def _departure(self, first: Step, step: Step, remedy: Remedy) -> Departure:
        """A call between two layers belongs to neither, so the layer where it shows is named."""
        name, advice, layers = step.name, remedy.advice, self.pairing.run.layers
        if not any(each == name for each, _ in layers):
            later = ((k, x) for k, x in layers if x.number >= first.number)
            name = next((k for k, x in later if step in ancestors([x])), name)
            within = f" in {step.name}" * bool(step.name)
            before = "before it, " * (name != step.name)
            advice = f"The fault is {before}in a call of {step.call.name}{within}. {advice}"
        elif first.name not in (name, "") and first.number > step.number:
            advice = f"{advice} It first shows in {first.name}."
        return Departure(name, step.line, remedy.cause, advice)

    def _unexplained(self) -> Departure:
        pairing, runs, (first, sources, following) = self.pairing, self._runs, self._place()
        weighted = next((x for x in pairing.departed[:_REACH] if x.variables), first)
        ours = differences(pairing.run, runs.run_port(seed=1))
        if drawn := [x for x, gap in ours if gap and x in pairing.departed[:3]]:
            advice = "The port draws random numbers here. Switch that off in eval()."
            return Departure(drawn[0].name, drawn[0].line, "random numbers", advice)
        theirs = differences(self._reference.run, runs.run_original(seed=1))
        nearest = following[:_REACH]
        if drawn := [x for x, gap in theirs if gap and x in _until_second_layer(nearest)]:
            advice = (
                f"The original draws random numbers for {drawn[0].name}. Switch that off with one "
                "of its keywords or inputs, such as randomize_noise=False or a keep rate of 1."
            )
            return Departure(first.name, first.line, "random numbers", advice)
        if advice := self._other_weights(weighted, nearest):
            return Departure(weighted.name, weighted.line, "weights", advice)
        shapes = f"Its result has the shape {list(first.shape)}. " * any(
            first is ours and gap == math.inf for ours, _, gap in pairing.outputs
        )
        agreed = listing(dict.fromkeys(pairing.partners[x].name for x in sources)) or "nothing"
        ahead = listing(dict.fromkeys(x.name for x in nearest), 6)
        goes_on = f"goes on with {ahead}" if ahead else "ends there"
        advice = f"{shapes}The two agree up to {agreed}, and the original {goes_on}."
        return Departure(first.name, first.line, None, advice)

    def _other_weights(self, step: Step, following: list[Step]) -> str:
        """A sentence, if a variable of the step holds other values than the original uses next."""
        ours, theirs = module_variables(self._runs.module), self._runs.original.vars
        expected = dict.fromkeys(name for each in following for name in each.variables)
        for name in step.variables if step.call.name not in ("lstm", "gru", "lstm_cell") else ():
            x = ours[name]
            fitting = [k for k in expected if theirs[k].numel() == x.numel()]
            if fitting and not any(_is_multiple(x, theirs[k]) for k in fitting):
                held = next((k for k, v in theirs.items() if _is_multiple(x, v)), None)
                return (
                    f"{name} holds {held or 'values that the original does not have'}, where the "
                    f"original uses {fitting[0]}. Fill the module with restore and propose_mapping."
                )
        return ""


def _until_second_layer(steps: list[Step]) -> list[Step]:
    kernels = [i for i, step in enumerate(steps) if step.variables and len(step.shape) > 1]
    return steps[: kernels[3]] if len(kernels) > 3 else steps


def _is_multiple(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether they have the same values in any order, but for a gain."""
    if a.numel() != b.numel():
        return False
    x, y = (each.detach().flatten().float().cpu().sort().values for each in (a, b))
    is_alike = torch.allclose(x * y.abs().max(), y * x.abs().max(), 1e-4, 0)
    return is_alike and bool(x.any() == y.any())
