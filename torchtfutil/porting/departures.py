"""Finding the cause of a departure, by running the port again with each remedy."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import torch

from torchtfutil.base.errors import listing
from torchtfutil.network.module_body import module_variables
from torchtfutil.porting import remedies
from torchtfutil.porting.pairings import Pairing, differences, paired_outputs
from torchtfutil.porting.recordings import Change, Recording, Step, ancestors
from torchtfutil.porting.remedies import Kind, Remedy, Scene
from torchtfutil.porting.sketches import Sketch
from torchtfutil.porting.twin_runs import TwinRuns

_MOST_CHANGES = 200
_MOST_COMBINED = 10  # remedies that are tried together with a second one
_REACH = 40  # how many calls before and after a departure may hold its cause
_CALLS_IN_A_NORM = 8
_SLIGHT = 0.05  # the largest difference that is put down to an epsilon, where later tensors agree
_MOVES = {"permute", "movedim", "transpose", "contiguous", "clone"}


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
            yield self._without_remedy()

    def mend(self) -> list[Departure]:
        """The faults at the first departure, if remedies move it on."""
        if len(self._runs.changes) >= _MOST_CHANGES:
            return []
        if fix := next(chain(self._slight_faults(), self._idle_norms()), None):
            first, fixes = fix.step, [fix]
        elif self.pairing.departed and (fixes := next(self._working_fixes(), [])):
            first = self.pairing.departed[0]
        else:
            return []
        found = [self._departure(first, each) for each in fixes]
        self._runs.changes += [(step.key, remedy.change) for step, remedy in fixes]
        self.pairing = self._runs.pairing()
        return found

    def _slight_faults(self) -> Iterator[_Fix]:
        """A wrong epsilon can fade from later tensors, so that its step counts as sound."""
        pairing, reference = self.pairing, self._reference
        unpaired = [
            x for x in pairing.run.steps if x in pairing.sound and x not in pairing.partners
        ]
        for index, step in enumerate(unpaired):
            span = range(step.number, step.number + _CALLS_IN_A_NORM)
            near = [x for x in unpaired[index : index + _CALLS_IN_A_NORM] if x.number in span]
            similar = (reference.equal_to(x.sketch, _SLIGHT) for x in near)
            if not (other := next(filter(None, similar), None)):
                continue
            scene = self._scene([*other.parents, other, *reference.run.steps], [])
            paired = {x.key for x in pairing.partners if x.number in span}
            for fix in (_Fix(step, remedy) for remedy in remedies.constants(step, scene)):
                changed = Pairing(self._run([fix], span), reference)
                if paired < {x.key for x in changed.partners if x.number in span}:
                    yield fix

    def _idle_norms(self) -> Iterator[_Fix]:
        """An untrained norm with a tiny epsilon changes nothing, so it has its input's partner."""
        if not self.pairing.departed:
            return
        partners, agreed, following = self.pairing.partners, self.pairing.agreed, self._following()
        scene = self._scene(following, [])
        for step in self.pairing.run.steps:
            if "norm" not in step.call.name or partners.get(step) not in agreed:
                continue
            if partners[step] is partners.get(step.parents[0]):
                for remedy in remedies.constants(step, scene):
                    if self._reference.equal_to(scene.result(step, remedy.change)) in following:
                        yield _Fix(step, remedy)

    def _working_fixes(self) -> Iterator[list[_Fix]]:
        """One fix with which the first departure goes away, or failing that two."""
        first, following, tried = self.pairing.departed[0], self._following(), []
        scene = self._scene(following, [])
        for step, kinds in self._suspects():
            for options in self._options(step, kinds, scene):
                yield from self._best([[each] for each in options])
                if step.number <= first.number:
                    tried += options
        # Many numbers are tried for a constant, so it is not combined with anything.
        likely = [x for x in tried if x.remedy.cause not in ("epsilon", "slope")]
        likely.sort(key=lambda x: x.remedy.cause != "flatten order")
        for one in likely[:_MOST_COMBINED]:
            for options in self._options(first, remedies.SECOND, self._scene(following, [one])):
                if (one.step, one.remedy.cause) != (first, options[0].remedy.cause):
                    yield from self._best([[one, each] for each in options])

    def _suspects(self) -> Iterator[tuple[Step, Iterable[Kind]]]:
        """The call at fault may be later, or earlier, than the first that departs."""
        pairing, first = self.pairing, self.pairing.departed[0]
        last_paired = pairing.last_paired(first)
        yield from ((x, remedies.HIDDEN) for x in last_paired)
        yield from ((pairing.origin(x), remedies.AFTERWARDS) for x in last_paired)
        yield from ((x, remedies.ALL) for x in pairing.departed if x.number < first.number + _REACH)
        earlier = sorted(ancestors(first.parents) - {*last_paired}, key=lambda x: -x.number)
        for step in earlier[:_REACH]:
            yield step, remedies.HIDDEN if step in pairing.partners else remedies.ALL

    def _options(self, step: Step, kinds: Iterable[Kind], scene: Scene) -> Iterator[list[_Fix]]:
        """The remedies of each kind. An input or an output is no call to change."""
        if step.is_input or step in self.pairing.run.outputs:
            return
        for kind in kinds:
            if options := [_Fix(step, remedy) for remedy in kind(step, scene)]:
                yield options

    def _best(self, options: list[list[_Fix]]) -> Iterator[list[_Fix]]:
        """Of those that end the first departure, the one that agrees for longest."""
        first, working = self.pairing.departed[0], []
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

        return Scene(self._reference, self.pairing.partners, following, result)

    def _run(self, fixes: list[_Fix], span: range) -> Recording:
        changes = [*self._runs.changes, *((step.key, remedy.change) for step, remedy in fixes)]
        return self._runs.run_port(changes=changes, span=span)

    def _following(self) -> list[Step]:
        return self._reference.after(self.pairing.agreed)

    def _departure(self, first: Step, fix: _Fix) -> Departure:
        """A call between two layers belongs to neither, so the layer where it shows is named."""
        (step, remedy), layers = fix, self.pairing.run.layers
        name, advice = step.name, remedy.advice
        if not any(layer == step.name for layer, _ in layers):
            later = (k for k, x in layers if x.number >= first.number and step in ancestors([x]))
            name = next(later, step.name)
            call = f"in a call of {step.call.name}" + (f" in {step.name}" if step.name else "")
            advice = f"The fault is {'' if name == step.name else 'before it, '}{call}. {advice}"
        elif first.name not in (name, "") and first.number > step.number:
            advice = f"{advice} It first shows in {first.name}."
        return Departure(name, step.line, remedy.cause, advice)

    # The causes that no change to one call can mend

    def _without_remedy(self) -> Departure:
        pairing, first = self.pairing, self.pairing.departed[0]
        following = self._following()[:_REACH]
        if found := self._output_order() or self._draws(following) or self._weights(following):
            return found
        if not (agreed := dict.fromkeys(x.name for x in self.pairing.agreed)):
            advice = "The original has nothing that it is computed from. Compare their inputs."
            return Departure(first.name, first.line, None, advice)
        ahead = dict.fromkeys(x.name for x in following if x.name and x.call.name not in _MOVES)
        goes_on = f"goes on with {listing(ahead, 6)}" if ahead else "ends there"
        advice = f"The two agree up to {listing(agreed)}, and the original {goes_on}."
        if any(x.ours is first and x.difference == math.inf for x in pairing.outputs):
            advice = f"Its result has the shape {list(first.shape)}. {advice}"
        return Departure(first.name, first.line, None, advice)

    def _output_order(self) -> Departure | None:
        first, reference = self.pairing.departed[0], self._reference
        pairs = paired_outputs(self.pairing.run, reference.run, is_ordered=False)
        if not (pairs and all(map(reference.accepts, pairs))):
            return None
        names = dict(zip(reference.run.outputs, self._runs.original.output_names, strict=False))
        advice = (
            f"The port returns {[names[x.theirs] for x in pairs]}, in that order. If it is meant "
            "to, pass those as a graph's outputs=. If not, two heads have each other's weights."
        )
        return Departure(first.name, first.line, "output order", advice)

    def _draws(self, following: list[Step]) -> Departure | None:
        """A step draws random numbers if another seed changes it."""
        departed = self.pairing.departed
        for step, gap in differences(self.pairing.run, self._runs.run_port(seed=1)):
            if gap and step in departed[:3]:
                advice = "The port draws random numbers here. Switch that off in eval()."
                return Departure(step.name, step.line, "random numbers", advice)
        weighted = [i for i, step in enumerate(following) if step.variables and len(step.shape) > 1]
        nearest = following[: weighted[3]] if len(weighted) > 3 else following  # about two layers
        for step, gap in differences(self._reference.run, self._runs.run_original(seed=1)):
            if gap and step in nearest:
                advice = (
                    f"The original draws random numbers for {step.name}. Switch that off with one "
                    "of its keywords or inputs, such as randomize_noise=False or a keep rate of 1."
                )
                return Departure(departed[0].name, departed[0].line, "random numbers", advice)
        return None

    def _weights(self, following: list[Step]) -> Departure | None:
        """Whether the port's next variables hold other values than the original uses next."""
        step = next((x for x in self.pairing.departed[:_REACH] if x.variables), None)
        if step is None or step.call.name in ("lstm", "gru", "lstm_cell"):  # stored in other parts
            return None
        ours, theirs = module_variables(self._runs.module), self._runs.original.vars
        expected = dict.fromkeys(name for each in following for name in each.variables)
        for name in step.variables:
            fitting = [k for k in expected if theirs[k].numel() == ours[name].numel()]
            if fitting and not any(_is_multiple(ours[name], theirs[k]) for k in fitting):
                own = [ours[each] for each in step.variables]
                lacking = (k for k in fitting if not any(_is_multiple(x, theirs[k]) for x in own))
                held = next((k for k, v in theirs.items() if _is_multiple(ours[name], v)), None)
                advice = (
                    f"{name} holds {held or 'values that the original does not have'}, where the "
                    f"original uses {next(lacking, fitting[0])}. Fill the module with restore and "
                    "propose_mapping."
                )
                return Departure(step.name, step.line, "weights", advice)
        return None


def _is_multiple(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether they have the same values in any order, but for a gain."""
    if a.numel() != b.numel():
        return False
    x, y = (each.detach().flatten().float().cpu().sort().values for each in (a, b))
    is_alike = torch.allclose(x * y.abs().max(), y * x.abs().max(), 1e-4, 0)
    return is_alike and bool(x.any() == y.any())
