"""Finding the values that a network takes for black and white, by trying it on a test card.

No file records them. The card has every level, so the answer holds for dark and light pictures.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

Range = tuple[float, float]
SIGNED, UNIT, BYTES, HALVES = (-1.0, 1.0), (0.0, 1.0), (0.0, 255.0), (-0.5, 0.5)
COMMON = (UNIT, SIGNED, BYTES)
_BOUNDS: dict[str | None, Range] = {"Tanh": SIGNED, "Sigmoid": UNIT}

# In levels, of which white is 255.
_SAME = 1  # the mean difference between two pictures that look alike
_CLOSE = 20  # the mean difference from the card of an output that restores it
_FLAT = 2  # the standard deviation of an output that shows nothing
_MARGIN = 16  # how far an output may overshoot black or white

_FOLLOWS = 0.9  # the correlation with the card above which an output clearly shows it
_STRAYS = 0.7  # the correlation below which an output no longer shows it

_BAND = 2**18  # the values that are worked on at once, so that no picture is copied to float64


class Sample(NamedTuple):
    """Enough of a picture to judge it by."""

    values: np.ndarray
    size: tuple[int, ...]  # of the whole

    @classmethod
    def of(cls, picture: np.ndarray) -> "Sample":
        return cls(picture[_steps(picture.shape)].copy(), picture.shape[:2])


@dataclass
class RangeTrial:
    """A hypothesis that the network takes one range and makes another, and how well it fits."""

    taken: Range
    made: Range
    levels: np.ndarray  # of the output
    error: float  # its mean difference from the card
    likeness: float  # the size of its correlation with the card

    def agrees_with(self, other: "RangeTrial") -> bool:
        is_alike = self.levels.shape == other.levels.shape
        return is_alike and np.abs(self.levels - other.levels).mean() <= _SAME


def choices(last_op: str | None) -> list[Range]:
    """The ranges to try, the likeliest first: -1 to 1 for a pickle or a graph that ends in Tanh,
    and 0 to 1 for other graphs.
    """
    guess = SIGNED if last_op in (None, "Tanh") else UNIT
    rare = [] if last_op in _BOUNDS else [HALVES]
    return list(dict.fromkeys([guess, *COMMON, *rare]))


def reachable(span: Range, last_op: str | None, dtype: np.dtype) -> Range:
    """`span`; or the output's own range, if its type or last op cannot reach all of `span`."""
    if dtype in (np.uint8, np.bool_):
        return BYTES if dtype == np.uint8 else UNIT
    low, high = _BOUNDS.get(last_op, span)
    return span if low <= span[0] and span[1] <= high else (low, high)


def _levels(values: np.ndarray, span: Range) -> np.ndarray:
    return (values.astype(np.float64) - span[0]) * (255 / (span[1] - span[0]))


def as_pixels(picture: np.ndarray, span: Range) -> np.ndarray:
    pixels = np.empty(picture.shape, np.uint8)
    for rows in _bands(picture.shape):
        pixels[rows] = np.floor(_levels(picture[rows], span) + 0.5).clip(0, 255)
    return pixels


def outside(picture: np.ndarray, span: Range, margin: float) -> float:
    """The share that lies more than `margin` levels beyond black or white."""
    bands = (_levels(picture[rows], span) for rows in _bands(picture.shape))
    return (
        sum(np.count_nonzero(abs(each - 127.5) > 127.5 + margin) for each in bands) / picture.size
    )


def _bands(shape: tuple[int, ...]) -> Iterator[slice]:
    step = max(_BAND // math.prod(shape[1:]), 1)
    return (slice(start, start + step) for start in range(0, shape[0], step))


def _steps(size: tuple[int, ...]) -> tuple[slice, ...]:
    """An odd step meets every phase of a checkerboard."""
    return tuple(slice(None, None, length // 256 | 1) for length in size[:2])


def card(height: int, width: int, channels: int) -> np.ndarray:
    """Levels in soft, tinted waves, which look the same at any size."""
    pixels = np.full([height, width, channels], 255, np.uint8)
    y, x, tints = _centres(height), _centres(width), [-0.3, 0, 0.3] if channels > 2 else [0]
    for rows in _bands(pixels.shape):
        pixels[rows, :, : len(tints)] = _waves(y[rows], x, tints)
    return pixels


def _centres(count: int) -> np.ndarray:
    return (np.arange(count) + 0.5) / count


def _waves(y: np.ndarray, x: np.ndarray, tints: Sequence[float] = (0,)) -> np.ndarray:
    waves = np.sin(7 * x[None, :, None] + tints) + np.cos(5 * y[:, None, None] + 2 * x[:, None])
    return (127.5 + 75 * waves).clip(0, 255).round()


def find(
    outputs: Mapping[Range, Sample],
    size: tuple[int, ...],
    stated: Range | None,
    last_op: str | None,
) -> tuple[Range, Range] | None:
    """The ranges of the input and the output, or None if they stay in doubt.

    `outputs` are the pictures that the network makes from a card of this `size` in each range, the
    guess first. `stated` is the output's range, if the user gave it.
    """
    trials = [t for span, y in outputs.items() for t in _trials(y, size, span, stated, last_op)]
    if any(each.likeness >= _FOLLOWS for each in trials):
        # The network can show the card, so a trial that loses it has a wrong range.
        trials = [each for each in trials if each.likeness >= _STRAYS]
    if len(outputs) > 1 and all(each.values.dtype == np.uint8 for each in outputs.values()):
        return _for_bytes(trials)
    trials = _plausible(trials, is_input_known=len(outputs) == 1)
    if not trials:
        return None
    first, closest = trials[0], min(trials, key=lambda each: each.error)
    all_agree = all(map(first.agrees_with, trials))
    if first.taken == next(iter(outputs)):
        is_best = first.agrees_with(closest) and first.likeness >= _STRAYS
        return (first.taken, first.made) if all_agree or is_best else None
    # Another range than the guess needs more evidence, because one that is too wide looks right:
    # any output fits in it, and a network that adds a little to its input seems to restore it.
    is_idle = first.taken == first.made == BYTES and first.error <= _CLOSE
    dark, light = np.percentile(first.levels, [10, 90])
    is_clear = all_agree and not is_idle and first.taken != HALVES and dark < 96 and light > 128
    return (first.taken, first.made) if is_clear else None


def _for_bytes(trials: list[RangeTrial]) -> tuple[Range, Range] | None:
    """An output of bytes, as an encoder takes it, favours no range for the input.

    So one must restore the card far better than the others, or they must all give the same.
    """
    if (best := min(trials, key=lambda each: each.error, default=None)) is None:
        return None
    rivals = [each.error for each in trials if not best.agrees_with(each)]
    restores = best.error <= _CLOSE and all(error > 2 * best.error for error in rivals)
    return (best.taken, best.made) if restores or not rivals else None


def _plausible(trials: list[RangeTrial], is_input_known: bool) -> list[RangeTrial]:
    """The trials that the card does not rule out. Those that take and make one range come first."""
    follows = any(each.likeness >= _FOLLOWS for each in trials)
    ordinary = [each for each in trials if each.taken == each.made != HALVES]
    if not ordinary:
        return [each for each in trials if each.error <= _CLOSE or is_input_known]
    if not follows and all(each.made == UNIT for each in ordinary):
        return trials  # it may be a mask, whose range says nothing of the input's
    # Most networks give the range that they take. Another reading must be much closer to the card.
    bar = min(each.error for each in ordinary) / 2
    return ordinary + [each for each in trials if each.error < bar and each.likeness >= _FOLLOWS]


def _trials(
    output: Sample, size: tuple[int, ...], taken: Range, stated: Range | None, op: str | None
) -> Iterator[RangeTrial]:
    """A trial for each range in which the output is a picture: neither clipped nor blank."""
    spans = [reachable(span, op, output.values.dtype) for span in (taken, *COMMON)]
    colours, cards = output.values[:, :, :3], list(_cards_like(output.size, size))
    for made in [stated] if stated else dict.fromkeys(spans):
        if not np.isfinite(colours).all() or outside(colours, made, _MARGIN) > 0.05:
            continue
        levels = _levels(colours, made).clip(0, 255)
        if levels.std((0, 1)).max() >= _FLAT:
            error, likeness = min(_compare(levels.mean(2), each) for each in cards)
            yield RangeTrial(taken, made, levels, error, likeness)


def _cards_like(shape: tuple[int, ...], size: tuple[int, ...]) -> Iterator[np.ndarray]:
    """Samples of the card as a network may give it back: scaled, or with its borders cut off."""
    down, across = _steps(shape)
    yield _waves(_centres(shape[0])[down], _centres(shape[1])[across])[:, :, 0]
    top, left = (size[0] - shape[0]) // 2, (size[1] - shape[1]) // 2
    if top > 0 and left > 0:
        y, x = _centres(size[0])[top : top + shape[0]], _centres(size[1])[left : left + shape[1]]
        yield _waves(y[down], x[across])[:, :, 0]


def _compare(grey: np.ndarray, expected: np.ndarray) -> tuple[float, float]:
    covariance = np.mean((grey - grey.mean()) * expected)
    return np.abs(grey - expected).mean(), abs(covariance) / max(grey.std() * expected.std(), 1)
