"""Recovering the loops of a graph from its Enter, Merge, NextIteration and Exit nodes."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from google.protobuf.message import DecodeError

from torchtfutil.base.errors import Error
from torchtfutil.compat.formats import wire
from torchtfutil.compat.graphs.nodes import ENTERS, EXITS, Damaged, Graph, Node, Ref

_DEEPEST = 32


def require_depth(depth: int) -> None:
    """Loops and conditions are traced by recursion."""
    if depth > _DEEPEST:
        raise Error(
            f"The graph's conditions and loops are nested more than {_DEEPEST} deep, which is not "
            "supported. Each pair of a tf.case counts as one. Choose inputs after them, or outputs "
            "before them."
        )


@dataclass(eq=False)
class Loop:
    name: str
    parent: "Loop | None"
    #: For each Merge, its value at the first turn and at the next.
    merges: dict[str, tuple[Ref, Ref]] = field(default_factory=dict)
    conditions: list[str] = field(default_factory=list)
    exits: list[str] = field(default_factory=list)
    #: The nodes that run before the loop, in order: its Enters, and all else from outside.
    operands: dict[str, None] = field(default_factory=dict)

    def outwards(self) -> Iterator["Loop"]:
        """Itself, and the loops around it."""
        loop: Loop | None = self
        while loop is not None:
            yield loop
            loop = loop.parent


@dataclass
class Loops:
    graph: Graph
    #: By node, the innermost loop in which its results have a value at each turn.
    around: dict[str, Loop] = field(default_factory=dict)
    #: By Exit, the loop that it leaves.
    ended: dict[str, Loop] = field(default_factory=dict)

    def ordered(self) -> Iterator[Node]:
        """All nodes, each after its needs at the first turn, and an Exit after its whole loop."""

        def needs(node: Node) -> list[str]:
            if (loop := self.ended.get(node.name)) is None:
                return self.graph.forward_needs(node)
            if node.name != loop.exits[0]:
                return [loop.exits[0], *node.needs]
            return [*node.needs, *(following.node for _, following in loop.merges.values())]

        return self.graph.ordered(self.graph, needs)


def find_loops(graph: Graph) -> Loops:
    found, frames = Loops(graph), dict[tuple[Loop | None, str], Loop]()
    if not any(node.op in (*ENTERS, *EXITS) for node in graph.values()):
        return found
    for node in graph.ordered(graph, graph.forward_needs):
        homes = {name: found.around.get(name) for name in graph.forward_needs(node)}
        loop = _innermost(node, homes)
        if node.op in ENTERS:
            name = str(node.attr("frame_name"))
            loop = frames.setdefault((loop, name), Loop(name, loop))
            loop.operands[node.name] = None
            require_depth(len(list(loop.outwards())))
        elif node.op in (*EXITS, "LoopCond") or graph.turns_of(node):
            if loop is None:
                raise Damaged(f"{node.name} ({node.op}) is in no loop")
            if turns := graph.turns_of(node):
                loop.merges[node.name] = turns
            elif node.op == "LoopCond":
                loop.conditions.append(node.name)
            else:
                loop.exits.append(node.name)
                found.ended[node.name], loop = loop, loop.parent
        if loop is not None:
            found.around[node.name] = loop
    return found


def _innermost(node: Node, loops: dict[str, Loop | None]) -> Loop | None:
    """The loop of a node with inputs from these. Tools that strip a graph drop Enter nodes."""
    chain = max((list(loop.outwards()) for loop in loops.values() if loop), key=len, default=[])
    for name, home in loops.items():
        if home is not None and home not in chain:
            raise Damaged(f"{node.name} has inputs from two loops")
        for loop in chain[: chain.index(home) if home else None]:
            loop.operands[name] = None
    return chain[0] if chain else None


@functools.cache
def _contexts() -> dict[str, Any]:
    """The fields that matter of TensorFlow's control_flow.proto."""
    layout = {
        "while_context": ["bool back_prop 3", "repeated string exits 8", "repeated Inner inner 12"],
        "cond_context": ["repeated Inner inner 6"],
        "Inner": ["cond_context cond 1", "while_context loop 2"],
    }
    return wire.message_classes("torchtfutil.control_flow", layout)


def stop_gradients(graph: Graph, collections: Any) -> None:
    """Behind the loops with `back_prop=False`, which TensorFlow 1 notes only in collections."""
    try:
        pending = [
            _contexts()[key].FromString(data)
            for key in ("while_context", "cond_context")
            for data in (collections[key].bytes_list.value if key in collections else ())
        ]
    except DecodeError as error:
        raise Damaged("its list of loops cannot be parsed") from error
    while pending:
        context = pending.pop()
        pending += (x.loop if x.HasField("loop") else x.cond for x in context.inner)
        for name in () if getattr(context, "back_prop", True) else context.exits:
            if (node := graph.get(Ref.parse(name).node)) and node.op in EXITS:
                end = graph.add(replace(node, name=graph.free_name(node.name)))
                node.op, node.inputs, node.controls = "StopGradient", [end], []
