"""The functions that a dataset applies to its elements. Each is traced once, as a branch is."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from torchtfutil.compat.ir.blocks import Block, Context, Reads, nodes_within
from torchtfutil.compat.ir.kernel import Effect, kernel_of
from torchtfutil.compat.ops import random_draws
from torchtfutil.compat.ops.branches import trace_blocks
from torchtfutil.compat.scripts.data.elements import CPU, STRUCTURE, Element, flat, owned
from torchtfutil.compat.scripts.data.stages import Mark
from torchtfutil.compat.scripts.graph.session_state import SessionState
from torchtfutil.compat.scripts.graph.unknown_ranks import call_for_shapes
from torchtfutil.compat.trace import Tensor, tracer


@dataclass(frozen=True)
class TracedFunction:
    """`captured` are the nodes outside it that it uses, which are computed at initialization."""

    block: Block
    captured: list[fx.Node]
    results: Any

    @classmethod
    def of(
        cls, function: Callable[..., Any], specs: Any, tensors: Callable[[Any], Any]
    ) -> "TracedFunction":
        """`tensors` checks what the function returns, and makes a structure of tensors of it."""
        trace, results, inner = tracer.current(), [], []

        def traced() -> list[Any]:
            inner.append(trace.block.graph)
            given = STRUCTURE.map(lambda x: trace.input("args", x.sizes, x.dtype), specs)
            results.append(tensors(function(*given) if type(given) is tuple else function(given)))
            return flat(results[0])

        (block,), captured, _ = trace_blocks([traced])
        # As in TensorFlow, the function's summaries and losses stay out of the graph's collections.
        for items in trace.ledger.collections.values():
            items[:] = [x for x in items if not _is_in(inner[0], x)]
        return cls(block, captured, results[0])

    @property
    def marks(self) -> Mark:
        nodes = (node for _, node in nodes_within(self.block.graph))
        draws = (
            kernel_of(x).effect is Effect.RANDOM or x.meta.get("op") == "PyFunc" for x in nodes
        )
        return Mark.RANDOM if any(draws) else Mark.NONE


def _is_in(graph: fx.Graph, item: Any) -> bool:
    return isinstance(item, Tensor) and item.node is not None and item.node.graph is graph


def has_seeded_draws(nodes: Iterable[fx.Node]) -> bool:
    """Two ops with one seed stay in step only if one thread runs them.

    An op that is traced only when it runs may be such an op.
    """
    return any(node.target in (random_draws.generator, call_for_shapes) for node in nodes)


class BoundFunction:
    """A block in one session. It runs as it was traced, since the passes cost more than it does."""

    def __init__(self, block: Block, state: SessionState, captured: Sequence[Any] = ()) -> None:
        nodes = [node for _, node in nodes_within(block.graph)]
        records = list(map(kernel_of, nodes))
        self.is_seeded = has_seeded_draws(nodes)
        self._copies = any(each.uses_variables for each in records)
        # Variables and the results of Python's calls are on the session's device.
        is_tied = self._copies or any(x.effect is Effect.STATE for x in records)
        device = state.device if is_tied else CPU
        self._block = block
        self._context = Context(state, device, reads=Reads(are_steady=False, are_detached=True))
        self._captured = [_moved(each, device) for each in captured]

    def __call__(self, element: Element) -> Element:
        device = self._context.device
        if device == CPU and not self._copies:
            return self._block(self._context, *element, *self._captured)
        results = self._block(self._context, *(x.to(device) for x in element), *self._captured)
        return tuple(_moved(each, CPU) for each in results)


def _moved(value: Any, device: torch.device) -> Any:
    """A copy of a tensor. Sizes, strings and datasets never change."""
    return owned([value])[0].to(device) if isinstance(value, torch.Tensor) else value
