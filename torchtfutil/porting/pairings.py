"""Which tensors of a port's run equal tensors of the original's, and where that ends."""

import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from typing import NamedTuple

from torchtfutil.porting.recordings import Recording, Step, ancestors
from torchtfutil.porting.sketches import Sketch

_LEAST_LIMIT, _GREATEST_LIMIT = 1e-5, 1e-3
_ROOM_FOR_ROUNDING = 8  # times the difference that was measured once
_TAKING_PARTS = {"getitem", "narrow", "select", "split", "chunk", "unbind"}


class OutputPair(NamedTuple):
    ours: Step
    theirs: Step
    difference: float


class Reference:
    """The original's run, and how far each of its tensors may differ from a port's.

    `shaken` makes the same run with other rounding, which gives those limits unless a `tolerance`
    does. With `is_ordered`, a port must give outputs of one size in the same order.
    """

    def __init__(
        self,
        run: Recording,
        shaken: Callable[[], Recording],
        tolerance: float | None,
        is_ordered: bool,
    ) -> None:
        self.run, self.is_ordered = run, is_ordered
        self.limits = dict.fromkeys([*run.steps, *run.outputs], tolerance or _LEAST_LIMIT)
        if tolerance is None:
            for step, difference in differences(run, shaken()):
                limit = min(_ROOM_FOR_ROUNDING * difference, _GREATEST_LIMIT)
                self.limits[step] = max(limit, _LEAST_LIMIT)
        self._by_count = defaultdict[int, list[tuple[Step, Sketch]]](list)
        for step in run.steps:
            if step.sketch and step.sketch.is_telling:
                self._by_count[step.sketch.count].append((step, step.sketch))

    def as_large_as(self, sketch: Sketch) -> list[tuple[Step, Sketch]]:
        return self._by_count[sketch.count]

    def equal_to(self, sketch: Sketch | None, least_limit: float = 0) -> Step | None:
        """The earliest step with these values."""
        if sketch is None:
            return None
        for step, other in self.as_large_as(sketch):
            limit = max(self.limits[step], least_limit)
            may_be_equal = abs(sketch.rms - other.rms) <= limit * other.peak  # a quick first test
            if may_be_equal and sketch.difference(other) <= limit:
                return step
        return None

    def accepts(self, pair: OutputPair) -> bool:
        return pair.difference <= self.limits[pair.theirs]

    def after(self, starts: list[Step]) -> list[Step]:
        """The steps that are computed from any of these, in order."""
        reached = dict.fromkeys(starts)
        for step in self.run.steps:
            if any(each in reached for each in step.parents):
                reached[step] = None
        return [step for step in reached if step not in starts]


def differences(run: Recording, again: Recording) -> Iterator[tuple[Step, float]]:
    """How far each tensor is from itself in another run of the same network."""
    for a, b in zip([*run.steps, *run.outputs], [*again.steps, *again.outputs], strict=False):
        if a.sketch and b.sketch and a.key == b.key and a.shape == b.shape:
            yield a, a.sketch.gap(b.sketch.values)


class Pairing:
    """A port's run beside the original's.

    A step's *partner* is a step of the original with the same values. Two right formulas can have
    other intermediate values, so a step is *sound* if it, or anything computed from it, has a
    partner. It has *departed* if it is not sound, and the outputs need it.
    """

    def __init__(self, run: Recording, reference: Reference) -> None:
        self.run = run
        self.outputs = paired_outputs(run, reference.run, reference.is_ordered)
        self.partners = {x: other for x in run.steps if (other := reference.equal_to(x.sketch))}
        self.partners |= {x.ours: x.theirs for x in self.outputs if reference.accepts(x)}
        self.sound = _sound([*run.steps, *run.outputs], self.partners)
        ends = [each.ours for each in self.outputs]
        if any(map(_is_coarse, ends)):  # wrong layers could give those too, so each must show more
            fine = _sound(run.steps, {x for x in self.partners if x.variables or not _is_coarse(x)})
            if any(x.variables for x in self.sound - fine):
                self.sound = fine
        self.matches = bool(ends) and self.sound.issuperset(ends)
        wrong = set() if self.matches else ancestors(ends or run.steps) - self.sound
        computed = [x for x in run.steps if x.sketch and x.parents]
        self.departed = [x for x in (*computed, *ends) if x in wrong]

    @property
    def agreed(self) -> list[Step]:
        """The original's last steps that the port has too, before its first departure."""
        return [self.partners[x] for x in self.last_paired(self.departed[0])]

    def origin(self, step: Step) -> Step:
        """The step that computed a paired one's values, which later ones may only have moved."""
        partner = self.partners[step]
        while len(step.parents) == 1:
            before = step.parents[0]
            if before.is_input or self.partners.get(before) is not partner:
                break
            step = before
        return step

    def last_paired(self, step: Step) -> list[Step]:
        """On each way back from this step, the first that has a partner."""
        found, seen, pending = [], set[Step](), list(step.parents)
        while pending:
            if (each := pending.pop(0)) not in seen:
                seen.add(each)
                if each in self.partners:
                    found.append(each)
                else:
                    pending += each.parents
        return found


def _is_coarse(step: Step) -> bool:
    return step.sketch is None or step.sketch.is_coarse


def _sound(steps: list[Step], partners: Container[Step]) -> set[Step]:
    """A sound part of a tensor makes the whole sound only if all its other uses are."""
    sound, users = set[Step](), defaultdict[Step, list[Step]](list)
    for step in reversed(steps):
        sound_users = [each for each in users[step] if each in sound]
        has_whole_user = any(each.call.name not in _TAKING_PARTS for each in sound_users)
        if step in partners or has_whole_user or 0 < len(sound_users) == len(users[step]):
            sound.add(step)
        for parent in step.parents:
            users[parent].append(step)
    return sound


def paired_outputs(port: Recording, original: Recording, is_ordered: bool) -> list[OutputPair]:
    """Outputs of one size go by their order, if that means anything, and else by their values."""
    pairs = [OutputPair(a, b, _difference(a, b)) for a in port.outputs for b in original.outputs]
    if is_ordered and len(port.outputs) == len(original.outputs) and not port.output_keys:
        pairs.sort(key=lambda x: math.prod(x.ours.shape) != math.prod(x.theirs.shape))
    else:
        pairs.sort(key=lambda x: x.difference)
    chosen: list[OutputPair] = []
    for pair in pairs:
        if not any(pair.ours is x.ours or pair.theirs is x.theirs for x in chosen):
            chosen.append(pair)
    return sorted(chosen, key=lambda x: x.ours.number)


def _difference(ours: Step, theirs: Step) -> float:
    """An output may have its channels elsewhere, but no other axis may move."""
    assert ours.sketch and theirs.sketch
    values = ours.sketch.values
    arranged = [values]
    if values.numel() == ours.sketch.count and len(ours.shape) > 2:
        moves = (1, -1), (-1, 1), (-3, -1), (-1, -3)
        arranged += [values.reshape(ours.shape).movedim(*move).squeeze() for move in moves]
    fitting = (x for x in arranged if x.shape == theirs.sketch.values.shape)
    return min(map(theirs.sketch.gap, fitting), default=math.inf)
