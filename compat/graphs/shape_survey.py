"""The shapes that a graph's nodes have at one size of its inputs, found by tracing it."""

import itertools
from collections import ChainMap
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torchtfutil.base.errors import Error
from torchtfutil.compat.graphs import node_tensors, nodes
from torchtfutil.compat.graphs.conditions import find_conditions
from torchtfutil.compat.graphs.extract import is_training_flag
from torchtfutil.compat.graphs.frames import Frame
from torchtfutil.compat.graphs.graph_function import slot_of
from torchtfutil.compat.graphs.loop_frames import find_loops
from torchtfutil.compat.graphs.nodes import Graph, Node, Ref
from torchtfutil.compat.ir.blocks import GraphStore
from torchtfutil.compat.ir.shapes import Shape
from torchtfutil.compat.trace import Tensor, convert, tracer

_MOST_GUESSES = 16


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


def survey(whole: Graph, ends: Sequence[Ref], shapes: Mapping[str, Shape]) -> dict[str, Sighting]:
    """The nodes that `ends` need, up to the first that fails. `shapes` are for placeholders.

    One that has no shape at all is tried as a scalar and as a batch of pictures.
    """
    graph = Graph(whole.ordered(ref.node for ref in ends))
    fed = [node for node in graph.values() if node.op == "Placeholder"]
    given = {n.name: shapes.get(n.name, nodes.shape_from(n.attr("shape"))) for n in fed}
    vague, best = [name for name, shape in given.items() if shape is None], dict[str, Sighting]()
    guesses = itertools.product([(), (None,) * 4], repeat=len(vague))
    for guess in itertools.islice(guesses, _MOST_GUESSES):
        given.update(zip(vague, guess, strict=True))
        for node in fed:
            attrs = {**node.attrs, "shape": nodes.shape_attr(given[node.name])}
            graph.add(replace(node, attrs=attrs))
        seen: dict[str, Sighting] = {}
        with suppress(Error), tracer.tracing(tracer.Trace(GraphStore("graph"))):
            loops = find_loops(graph)
            frame = _Survey(graph, find_conditions(loops), loops, _constant, ChainMap(), seen=seen)
            frame.results(ends)
            return seen
        best = max(best, seen, key=len)
    return best


def _constant(node: Node) -> Tensor:
    return convert(node_tensors.constant_value(node))


def saved_shape(graph: Graph, ref: Ref, producer: int, rank: int) -> Shape:
    """The shape of this rank that the file records for a tensor, or that it works out to."""
    shape = node_tensors.shape_of(graph, ref, producer)
    if graph[ref.node].op.startswith("Placeholder"):  # without one, it was made for any
        return shape if shape is not None and len(shape) == rank else (None,) * rank
    if shape is None:
        names = [name for name, node in graph.items() if node.op == "Placeholder"]
        given = {name: node_tensors.shape_of(graph, Ref(name), producer) for name in names}
        found = survey(graph, [ref], given).get(ref.node)
        shape = next((y.static_shape for y in found.results[ref.output :]), None) if found else None
    return shape if shape is not None and len(shape) == rank else None
