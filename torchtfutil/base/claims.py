"""Turns for threads that share variables or modules: many may read one, or one may write it."""

import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from torchtfutil.base.errors import Error
from torchtfutil.base.torch_internals import hidden_from_dynamo


@dataclass(eq=False)
class _Claim:
    thread: int
    reads: set[int]  # the ids of objects
    writes: set[int]
    is_granted: bool = False

    def clashes_with(self, other: "_Claim") -> bool:
        return self.thread != other.thread and bool(
            self.writes & other.writes or self.writes & other.reads or self.reads & other.writes
        )


class _Queue:
    """Claims are granted in order, so a stream of readers cannot keep a writer out."""

    def __init__(self) -> None:
        self.claims: list[_Claim] = []
        self.changed = threading.Condition()

    def ahead_of(self, claim: _Claim) -> list[_Claim]:
        # A thread that holds a claim goes first, because the others may be waiting for that one.
        is_nested = any(x.is_granted and x.thread == claim.thread for x in self.claims)
        earlier = [] if is_nested else self.claims[: self.claims.index(claim)]
        return [x for x in self.claims if (x.is_granted or x in earlier) and x.clashes_with(claim)]

    def waits_for_itself(self, claim: _Claim) -> bool:
        waiting = {x.thread: x for x in self.claims if not x.is_granted}
        pending = self.ahead_of(claim)
        while pending:
            if (other := waiting.pop(pending.pop().thread, None)) is claim:
                return True
            pending += self.ahead_of(other) if other else []
        return False


_queue = _Queue()


@contextmanager
def claim(reads: Iterable[object] = (), writes: Iterable[object] = ()) -> Iterator[None]:
    """Wait for a turn at all these objects at once, and keep it for the block. Blocks may nest."""
    queue, own = _queue, _new_claim(reads, writes)
    try:
        with queue.changed:
            queue.claims.append(own)
            while len(queue.claims) > 1 and queue.ahead_of(own):
                if queue.waits_for_itself(own):
                    raise Error(
                        "Two threads would wait for each other: inside a call of a network, each "
                        "needs variables that the other's call holds. Move that use out of the "
                        "call, or give each thread a clone."
                    )
                queue.changed.wait()
            own.is_granted = True
        yield
    finally:
        with queue.changed:
            queue.claims.remove(own)
            queue.changed.notify_all()


@hidden_from_dynamo
def _new_claim(reads: Iterable[object], writes: Iterable[object]) -> _Claim:
    return _Claim(threading.get_ident(), set(map(id, reads)), set(map(id, writes)))


def _forget_other_threads() -> None:
    """A forked process has none of them, so their claims would never end."""
    global _queue
    _queue = _Queue()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)
