"""The shapes that a graph's nodes have at one size of its inputs, found by tracing it."""

from collections import ChainMap
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torchtfutil.base import modes
from torchtfutil.base.errors import Error
from torchtfutil.compat.graphs import array_ops, node_tensors, nodes
from torchtfutil.compat.graphs.conditions import find_conditions
from torchtfutil.compat.graphs.extract import is_training_flag
from torchtfutil.compat.graphs.frames import Frame
from torchtfutil.compat.graphs.graph_function import slot_of
from torchtfutil.compat.graphs.loop_frames import find_loops
from torchtfutil.compat.graphs.nodes import Graph, Node, Ref
from torchtfutil.compat.ir.blocks import GraphStore
from torchtfutil.compat.ir.shapes import Shape
from torchtfutil.compat.trace import Tensor, convert, tracer


class Sighting(NamedTuple):
    inputs: list[Tensor]
    results: list[Tensor]
    #: The top level, or the branch or loop, that the node is in.
    place: object


@dataclass
class _Survey(Frame):
    seen: dict[str, Sighting] = field(default_factory=dict)

    def _convert(self, node: Node, inputs: list[Tensor]) -> list[Tensor]:
        # A training flag is left open, so that both of its branches are seen.
        if node.op in (*nodes.VARIABLES, "Placeholder") or is_training_flag(self.graph, node):
            trace, slot = tracer.current(), slot_of(node)
            shape = () if is_training_flag(self.graph, node) else slot.shape
            with trace.outermost():
                results = [trace.input(node.name, shape, slot.dtype)]
        elif node.op in nodes.ASSIGNMENTS:
            results = inputs[:1]
        else:
            results = super()._convert(node, inputs)
        self.seen[node.name] = Sighting(inputs, results, self.values.maps[0])
        return results


def survey(whole: Graph, ends: Iterable[Ref], shapes: Mapping[str, Shape]) -> dict[str, Sighting]:
    """The nodes that `ends` need, up to the first that fails. `shapes` are for placeholders."""
    ends, seen = list(ends), dict[str, Sighting]()
    graph = Graph(whole.ordered(ref.node for ref in ends))
    for name in shapes.keys() & graph.keys():
        attrs = {**graph[name].attrs, "shape": nodes.shape_attr(shapes[name])}
        graph[name] = replace(graph[name], attrs=attrs)

    def constant(node: Node) -> Tensor:
        return convert(node_tensors.constant_value(node))

    with (
        suppress(Error),
        tracer.tracing(tracer.Trace(GraphStore("graph"))),
        modes.holding(array_ops.on_guess, lambda: None),
    ):
        loops = find_loops(graph)
        _Survey(graph, find_conditions(loops), loops, constant, ChainMap(), seen=seen).results(ends)
    return seen


def saved_shape(graph: Graph, ref: Ref, producer: int) -> Shape:
    """The shape that the file records for a tensor, or else the one that it works out to."""
    if (recorded := node_tensors.shape_of(graph, ref, producer)) is not None:
        return recorded
    names = [name for name, node in graph.items() if node.op == "Placeholder"]
    seen = survey(graph, [ref], {n: node_tensors.shape_of(graph, Ref(n), producer) for n in names})
    results = seen[ref.node].results[ref.output :] if ref.node in seen else []
    return results[0].static_shape if results else None
