"""`compile`: from a part of a traced graph to something that runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torchtfutil.compat.ir.blocks import Block, Context
from torchtfutil.compat.runtime import plans
from torchtfutil.compat.trace.tensor import Tensor
from torchtfutil.compat.trace.tracer import Trace


@dataclass(frozen=True)
class Executable:
    """Takes a value for each feed, and gives a tuple with one for each fetch."""

    #: The pruned copy. Calling it directly runs each operation as it was traced.
    block: Block

    def __call__(self, context: Context, *values: Any) -> tuple[Any, ...]:
        """The passes run at the first call of each kind, and their result is kept."""
        return plans.run(self.block, context, *values)


def compile(
    trace: Trace, fetches: Sequence[Tensor], feeds: Sequence[Tensor] = (), prune: bool = True
) -> Executable:
    """What TensorFlow would run for these fetches and feeds. The graph can go on growing.

    A computed tensor can be fed too, and what only it needs is then left out.
    """
    fed = [trace.block.local(x.node) for x in feeds if x.node is not None]
    if len(set(fed)) < len(feeds):
        raise ValueError("a feed must be an input or a computed tensor, and be given once")
    results = [trace.node_of(y) for y in fetches]
    calls = (node for node in trace.block.graph.nodes if node.op == "call_function")
    return Executable(trace.block.extract(results, fed, () if prune else calls))
