"""Which tensors of a port's run equal tensors of the original's, and where that ends."""

import math
from collections import defaultdict
from collections.abc import Container, Iterator

from torchtfutil.porting.recordings import Recording, Step, ancestors
from torchtfutil.porting.sketches import Sketch

_LEAST_LIMIT, _GREATEST_LIMIT = 1e-5, 1e-3
_ROOM_FOR_ROUNDING = 8  # times the difference that was measured once
_PARTS = {"getitem", "narrow", "select", "split", "chunk", "unbind"}


class Reference:
    """The original's run. `shaken` is the same run with other rounding, which shows how far each
    tensor may differ for that reason alone. A `tolerance` replaces those limits.
    """

    def __init__(self, run: Recording, shaken: Recording, tolerance: float | None) -> None:
        self.run = run
        self.limits = dict.fromkeys([*run.steps, *run.outputs], tolerance or _LEAST_LIMIT)
        for step, difference in () if tolerance else differences(run, shaken):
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
        for step, other in self.as_large_as(sketch) if sketch else ():
            assert sketch is not None
            limit = max(self.limits[step], least_limit)
            is_near = abs(sketch.level - other.level) <= limit * other.peak
            if is_near and sketch.difference(other) <= limit:
                return step
        return None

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
    """Two right formulas can have other intermediate values. So a step has departed only if
    neither it nor anything that is computed from it equals a tensor of the original.
    """

    def __init__(self, run: Recording, reference: Reference) -> None:
        self.run = run
        self.partners = {s: other for s in run.steps if (other := reference.equal_to(s.sketch))}
        #: Each output of the port that was compared, with the original's and their difference.
        self.outputs = _paired_outputs(run, reference.run)
        self.partners |= {a: b for a, b, gap in self.outputs if gap <= reference.limits[b]}
        self.sound = _sound([*run.steps, *run.outputs], self.partners)
        ends = [ours for ours, _, _ in self.outputs]
        self.matches = bool(ends) and self.sound.issuperset(ends)
        needed = set() if self.matches else ancestors(ends or run.steps) - self.sound
        self.departed = [s for s in (*run.steps, *ends) if s in needed and s.sketch and s.parents]
        self.departed += [each for each in ends if each in needed and not each.parents]

    @property
    def progress(self) -> float:
        """The number of the first call that departs."""
        return self.departed[0].number if self.departed else math.inf

    def first_form(self, step: Step) -> Step:
        """The step that computed a paired one's values, which later ones may only have moved."""
        partner = self.partners[step]
        while len(step.parents) == 1 and self.partners.get(before := step.parents[0]) is partner:
            if not before.parents:  # an input
                break
            step = before
        return step

    def sources(self, step: Step) -> list[Step]:
        """The last steps before this one that equal the original's."""
        found, seen, pending = [], set[Step](), list(step.parents)
        while pending:
            if (each := pending.pop(0)) not in seen:
                seen.add(each)
                if each in self.partners:
                    found.append(each)
                else:
                    pending += each.parents
        return found


def _sound(steps: list[Step], partners: Container[Step]) -> set[Step]:
    """A part of a tensor vouches for the whole only if nothing else uses it."""
    sound, users = set[Step](), defaultdict[Step, list[Step]](list)
    for step in reversed(steps):
        right = [each for each in users[step] if each in sound]
        is_whole = len(right) == len(users[step]) or any(x.call.name not in _PARTS for x in right)
        if step in partners or (right and is_whole):
            sound.add(step)
        for parent in step.parents:
            users[parent].append(step)
    return sound


def _paired_outputs(port: Recording, original: Recording) -> list[tuple[Step, Step, float]]:
    """By their order. Where that says nothing, each of the fewer goes with its nearest."""
    ours, theirs = port.outputs, original.outputs
    if len(ours) == len(theirs) and not port.has_named_outputs:
        return [(a, b, _output_difference(a, b)) for a, b in zip(ours, theirs, strict=True)]
    pairs = [(a, b, _output_difference(a, b)) for a in ours for b in theirs]
    chosen: list[tuple[Step, Step, float]] = []
    for a, b, gap in sorted(pairs, key=lambda pair: pair[2]):
        if not any(a is x or b is y for x, y, _ in chosen):
            chosen.append((a, b, gap))
    return sorted(chosen, key=lambda pair: pair[0].number)


def _output_difference(ours: Step, theirs: Step) -> float:
    """An output may have its channels elsewhere, but no other axis may move."""
    assert ours.sketch and theirs.sketch
    values, gaps = ours.sketch.values, [math.inf]
    if values.numel() == ours.sketch.count and len(ours.shape) > 2:
        values = values.reshape(ours.shape)
        moves = [(0, 0), (1, -1), (-1, 1), (-3, -1), (-1, -3)]
        arranged = [values.movedim(*move).squeeze() for move in moves]
    else:
        arranged = [values]
    gaps += [theirs.sketch.gap(x) for x in arranged if x.shape == theirs.sketch.values.shape]
    return min(gaps)
