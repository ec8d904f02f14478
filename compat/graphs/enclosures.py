"""Which tensors suit as a network's inputs and outputs: none in a loop or a branch, no array."""

import re

from torchtfutil.compat.graphs import conditions, node_tensors, nodes
from torchtfutil.compat.graphs.nodes import ENTERS, EXITS, MERGES, SWITCHES, Graph, Ref

#: Such a tensor is never suggested. A user can name it, and then gets its value in that branch.
IN_A_BRANCH = "is inside a branch of a condition"
_ON_ARRAYS = re.compile(r"TensorArray|(Empty)?TensorList")
_GIVING_TENSORS = re.compile(r"Read|Gather|Concat|Size|Length|GetItem|Stack")
_HANDING_ON = ("Identity", "StopGradient", *SWITCHES, *MERGES, *ENTERS, *EXITS)


class Enclosures:
    """Unlike `find_loops` and `find_conditions`, it takes a graph with parts that cannot run."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._depths: dict[str, int] = {}  # how many loops are around a node
        self._guards: dict[str, conditions.Guards] = {}
        # A tool may have left a Switch without its Merge. What follows that is in no branch.
        self._merged: set[Ref] = set()
        self._arrays: set[str] = set()
        if not any(node.op in SWITCHES or _ON_ARRAYS.match(node.op) for node in graph.values()):
            return
        for node in graph.ordered(graph, graph.forward_needs):
            around = (self._depths.get(name, 0) for name in graph.forward_needs(node))
            change = (node.op in ENTERS) - (node.op in EXITS)
            self._depths[node.name] = max(around, default=0) + change
            sides = conditions.note_guards(graph, node, self._guards)
            if node.op == "Merge" and len(sides) == 2:
                self._merged.update(predicate for predicate, _ in conditions.opposed(*sides))
            if node.op in _HANDING_ON and node.inputs and self._is_array(node.inputs[0]):
                self._arrays.add(node.name)

    def obstacle(self, ref: Ref) -> str:
        """Why it has no one value for a call, to follow its name. Empty if it has."""
        if self.graph[ref.node].op == "Placeholder":
            return ""
        if self._depths.get(ref.node, 0) > 0:
            return "is inside a loop, where it has a value at each turn"
        if self._is_array(ref):
            return "is a tensor array"
        guards = conditions.guards_of(self.graph, ref, self._guards)
        return IN_A_BRANCH * any(predicate in self._merged for predicate, _ in guards)

    def can_fetch(self, ref: Ref) -> bool:
        has_value = ref.output >= 0 and self.graph[ref.node].op not in nodes.WITHOUT_RESULTS
        return has_value and not self.obstacle(ref)

    def can_feed(self, ref: Ref) -> bool:
        return self.can_fetch(ref) and node_tensors.has_plain_type(self.graph, ref)

    def _is_array(self, ref: Ref) -> bool:
        op = self.graph[ref.node].op
        if _ON_ARRAYS.match(op):
            return not (_GIVING_TENSORS.search(op) or (op == "TensorListPopBack" and ref.output))
        return ref.node in self._arrays or node_tensors.type_of(self.graph, ref) == nodes.VARIANT
