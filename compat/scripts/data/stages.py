"""A dataset as a session holds it, and how its elements are dealt out to the ranks.

Every rank could read a whole pipeline and keep each n-th element. To spare that work, a stage hands
its share on to its inputs wherever the ranks still get equally many elements. Below the stage that
deals, all ranks see the same elements in the same order, so shuffles there have a common seed.
"""

import enum
import random
import secrets
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from torchtfutil.base.process_group import get_world_size, launch_name
from torchtfutil.compat.scripts.data.buffers import Buffer, exiting
from torchtfutil.compat.scripts.data.elements import Element
from torchtfutil.compat.scripts.graph.tf_errors import CancelledError

#: An error takes the place of the element that caused it, since a pipeline goes on after one.
Item = Element | Exception
Stream = Iterator[Item]


@dataclass(frozen=True)
class Share:
    """Of each `ranks` runs of `length` elements, this rank gets the one numbered `turn`."""

    turn: int
    ranks: int
    length: int = 1
    #: The pipeline never ends, so the ranks need not get equally many elements from one pass.
    is_endless: bool = False
    #: It is zipped with another, so each element must keep its place.
    is_aligned: bool = False

    def moved_on(self, passes: int) -> "Share":
        return replace(self, turn=(self.turn + passes) % self.ranks)


class Lifetime:
    """Ends the threads of a pipeline."""

    def __init__(self) -> None:
        self._has_ended = False
        self._buffers = weakref.WeakSet[Buffer]()
        self._lock = threading.RLock()  # the garbage collector may call `end` in any thread

    def check(self) -> None:
        if self._has_ended or exiting.is_set():
            raise CancelledError.of("The iterator was initialized again, or its session closed.")

    def buffer(self, capacity: int) -> Buffer:
        with self._lock:
            self.check()
            self._buffers.add(buffer := Buffer(capacity))
        return buffer

    def end(self) -> None:
        with self._lock:
            self._has_ended = True
            for buffer in list(self._buffers):
                buffer.close()


@dataclass(frozen=True)
class Reading:
    """What a stage is told when it is opened."""

    entropy: str  # new at each initialization, and the same on all ranks
    share: Share | None = None
    passes: tuple[int, ...] = ()  # of each `repeat` and `flat_map` around the stage
    lifetime: Lifetime = field(default_factory=Lifetime)

    def in_pass(self, number: int) -> "Reading":
        return replace(self, passes=(*self.passes, number))


class Seed(NamedTuple):
    text: str
    is_fixed: bool

    def draws(self, entropy: str, passes: tuple[int, ...] = ()) -> random.Random:
        return random.Random(f"{self.text} {'' if self.is_fixed else entropy} {passes}")


def common_entropy(*place: Any) -> str:
    """New in each launch. Ranks agree on it without a message if they give the same `place`."""
    return f"{launch_name()} {place}" if get_world_size() > 1 else secrets.token_hex(8)


class Handover(enum.Enum):
    """When a stage leaves the dealing to its inputs."""

    NEVER = enum.auto()  # its results depend on which elements it sees
    ALWAYS = enum.auto()  # it gives one element for each input element, in the same place
    UNALIGNED = enum.auto()  # unless it is zipped: only the counts stay equal across ranks
    IF_COSTLY = enum.auto()  # the same, but only to spare a map: dealing here mixes better


class Mark(enum.Flag):
    """What is known of a stage, and so of all later ones."""

    NONE = 0
    COSTLY = enum.auto()  # it maps a function
    SHARED = enum.auto()  # it shuffles or repeats, as training does
    WHOLE = enum.auto()  # the program has asked for no shares, or has made its own
    ENDLESS = enum.auto()
    RANDOM = enum.auto()  # its elements may differ between the ranks
    UNEVEN = enum.auto()  # so may their number


@dataclass(frozen=True)
class Stage:
    """`function(reading, *args)` gives its elements. The stages among `args` are its inputs."""

    function: Callable[..., Stream]
    args: tuple[Any, ...]
    handover: Handover = Handover.NEVER
    own_marks: Mark = Mark.NONE

    @cached_property
    def marks(self) -> Mark:
        marks = self.own_marks
        for each in self.args:
            marks |= each.marks if isinstance(each, Stage) else Mark.NONE
        is_uneven = Mark.RANDOM in marks and self.handover is Handover.NEVER
        return marks | Mark.UNEVEN if is_uneven else marks

    def open(self, reading: Reading) -> Stream:
        share = reading.share
        if share is None or self._hands_over(share):
            return self.function(reading, *self.args)
        return dealt(self.function(replace(reading, share=None), *self.args), share)

    def _hands_over(self, share: Share) -> bool:
        if self.handover in (Handover.NEVER, Handover.ALWAYS):
            return self.handover is Handover.ALWAYS
        is_worthwhile = self.handover is Handover.UNALIGNED or Mark.COSTLY in self.marks
        return is_worthwhile and not share.is_aligned

    def is_shared(self, is_read_for_training: bool) -> bool:
        """One pass in order is an evaluation, which every rank must see whole, unless it trains."""
        return Mark.WHOLE not in self.marks and (is_read_for_training or Mark.SHARED in self.marks)


def dealt(items: Stream, share: Share) -> Stream:
    """An element is given out only once every rank is sure to get one, so that all end together."""
    index, own = 0, None
    for item in items:
        if isinstance(item, Exception):  # every rank must hear of it
            yield item
            continue
        if index // share.length % share.ranks == share.turn:
            own = item
        index += 1
        if own is not None and (share.is_endless or index % share.ranks == 0):
            yield own
            own = None
