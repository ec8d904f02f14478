"""The graph that a trace records. It only grows: whatever runs is a pruned copy."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from torch import fx

from torchtfutil.compat.ir.blocks import Block, blocks_of, nodes_within
from torchtfutil.compat.ir.fx_nodes import needed_for, pruned_copy
from torchtfutil.compat.kernels import autograd_kernels
from torchtfutil.compat.trace.tensor import Tensor


class Tape(NamedTuple):
    """What a `tf.gradients` node needs of earlier nodes, also those of enclosing graphs."""

    watched: set[fx.Node]  # it differentiates by these, or stops at them
    between: set[fx.Node]  # the gradient flows through these


class BlockBuilder:
    """One graph. A node of an enclosing graph is captured as a further input."""

    def __init__(self, parent: "BlockBuilder | None") -> None:
        self.parent, self.graph = parent, fx.Graph()
        self.context = self.graph.placeholder("context")
        self.inputs: list[fx.Node] = []
        self.captures: dict[fx.Node, fx.Node] = {}  # from the enclosing graph's node to ours
        self.constants: dict[Tensor, fx.Node] = {}
        self.summaries: list[fx.Node] = []  # kept although no result needs them

    @property
    def outermost(self) -> "BlockBuilder":
        return self if self.parent is None else self.parent.outermost

    def placeholder(self) -> fx.Node:
        self.inputs.append(self.graph.placeholder("input"))
        return self.inputs[-1]

    def local(self, node: fx.Node) -> fx.Node:
        if node.graph is self.graph:
            return node
        if self.parent is None:
            raise ValueError("a tensor is used outside the call or the branch that made it")
        outer = self.parent.local(node)
        if outer not in self.captures:
            self.captures[outer] = self.graph.placeholder("captured")
        return self.captures[outer]

    def extract(
        self,
        fetches: Sequence[fx.Node | None],
        feeds: Sequence[fx.Node] = (),
        targets: Iterable[fx.Node] = (),
    ) -> Block:
        """A function from `feeds` to `fetches`, which also runs `targets` and their summaries."""
        return Block(self.copy(fetches, feeds, targets)[0])

    def copy(
        self,
        fetches: Sequence[fx.Node | None],
        feeds: Sequence[fx.Node] = (),
        targets: Iterable[fx.Node] = (),
    ) -> tuple[fx.Graph, dict[fx.Node, fx.Node]]:
        """The graph of `extract`, and the copy of each node in it."""
        given = {self.context, *feeds}
        needed = given | needed_for([*filter(None, fetches), *targets], given)
        for summary in self.summaries:
            further = needed_for(summary.all_input_nodes, needed)
            if all(map(_may_run_unasked, further)):
                needed |= {summary, *further}
        graph, copies = pruned_copy(fetches, feeds, needed)
        inner = (each for _, each in nodes_within(graph))
        _apply([each.meta["tape"] for each in inner if "tape" in each.meta], copies)
        return graph, copies

    def as_inner_block(
        self, results: Sequence[fx.Node | None], captured: Iterable[fx.Node]
    ) -> Block:
        """It takes its own inputs, and then these outer nodes, whether or not it uses them."""
        return self.extract(results, [*self.inputs, *map(self.local, captured)])


def _may_run_unasked(node: fx.Node) -> bool:
    return not (node.op == "placeholder" or node.meta.get("stateful") or any(blocks_of(node)))


def _apply(tapes: list[Tape], copies: dict[fx.Node, fx.Node]) -> None:
    """Marks what the copy's gradients are taken by. A copy without them pays nothing."""
    for original, node in copies.items() if tapes else ():
        if any(original in tape.watched for tape in tapes):
            interpose(autograd_kernels.watch, node)


def interpose(function: Callable[..., Any], node: fx.Node) -> None:
    """In a copy, makes all that used `node` use `function` of it."""
    graph = node.graph
    with graph.inserting_after(max(node, *graph.find_nodes(op="placeholder"))):
        call = graph.call_function(function)
    call.meta = {"path": "", **node.meta, "op": "Identity", "observable": False, "stateful": True}
    node.replace_all_uses_with(call)
    call.args = (node,)
