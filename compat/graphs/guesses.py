"""What a trace must assume about a graph, since only a run can tell: sizes, and some ranks.

A rank depends on the data for a decoded image, which has 4 axes if it is a GIF, for a `Squeeze`
without axes, and for a shape of unknown length. A run checks each assumed rank, and if it
finds another, the call is traced again with that.
"""

from contextvars import ContextVar
from dataclasses import dataclass, field

import torch

from torchtfutil.compat.ir.kernel import kernel
from torchtfutil.compat.trace import Tensor, emit_like, tracer

#: The ranks to try for the template, in order.
LIKELY_RANKS = (3, 4, 2, 1, 5, 0)


@dataclass
class Guesses:
    """Those of one graph. Its traces note here which kinds they have needed."""

    rank: int = LIKELY_RANKS[0]
    #: By node, the ranks that the running call has found.
    found: dict[str, int] = field(default_factory=dict)
    has_ranks: bool = False
    #: Whether a trace for free sizes has had to guess, so that each call needs its own.
    has_sizes: bool = False


#: A program leaves this unset, since its ops can wait for a run.
current: ContextVar[Guesses | None] = ContextVar("guesses", default=None)


class OtherRank(ValueError):
    def __init__(self, node: str, rank: int, assumed: int, note: str = "") -> None:
        super().__init__(f"the data has {rank} axes, where the graph takes {assumed}{note}")
        self.node, self.rank = node, rank


def note_sizes() -> None:
    if guesses := current.get():
        guesses.has_sizes = True


def found_rank() -> int | None:
    """What a run has found for the node that is being traced."""
    return (current.get() or Guesses()).found.get(tracer.current().name_scope)


def assumed_rank() -> int | None:
    """For the node that is being traced. None in a program."""
    if (guesses := current.get()) is None:
        return None
    guesses.has_ranks = True
    return guesses.rank if (rank := found_rank()) is None else rank


def with_rank(x: Tensor, shape: tuple[int | None, ...]) -> Tensor:
    """`x` with this shape, whose rank a run checks."""
    return emit_like(
        "Identity", _of_assumed_rank, x, len(shape), tracer.current().name_scope, shape=shape
    )


def with_length(sizes: Tensor, rank: int) -> Tensor:
    """A vector of sizes, whose length a run checks."""
    return emit_like(
        "Identity", _of_assumed_length, sizes, rank, tracer.current().name_scope, shape=(rank,)
    )


@kernel()
def _of_assumed_rank(x: torch.Tensor, rank: int, node: str) -> torch.Tensor:
    if x.ndim != rank:
        raise OtherRank(node, x.ndim, rank, " (of decoded images, only a GIF has 4)")
    return x


@kernel()
def _of_assumed_length(sizes: torch.Tensor, rank: int, node: str) -> torch.Tensor:
    if len(sizes) != rank:
        raise OtherRank(node, len(sizes), rank)
    return sizes
