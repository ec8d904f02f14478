"""The part of a graph that a network needs, and its stored form. See docs/format.md."""

import re
from dataclasses import dataclass, field
from typing import Any

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.meta_graph_pb2 import MetaGraphDef

from torchtfutil.compat.graphs import node_counts, node_tensors, nodes
from torchtfutil.compat.graphs.nodes import Damaged, Graph, Node, Ref

_FLAG_NAME = re.compile(r"(?i)(?<![a-z])(is_?)?(train(ing)?|(learning_)?phase)(?![a-z])")
_OPPOSITE = re.compile(
    r"(?i)test|infer|eval|valid|predict|freeze|frozen|(?<![a-z])no[tn]?(?![a-z])"
)


@dataclass
class Extract:
    """A pruned graph: calls are inlined, inputs are Placeholders, variables have full shapes."""

    graph: Graph
    producer: int
    inputs: dict[str, Ref]  # by the names that the network shows
    outputs: list[tuple[str, Ref]]
    trainables: list[str] = field(default_factory=list)
    #: The nodes that move a batch norm's averages.
    updates: list[str] = field(default_factory=list)
    initial_values: dict[str, Ref] = field(default_factory=dict)

    @property
    def variables(self) -> list[Node]:
        return [node for node in self.graph.values() if node.op in nodes.VARIABLES]

    def to_bytes(self) -> bytes:
        return self.as_message().SerializeToString(deterministic=True)

    def as_message(self) -> Any:
        meta = MetaGraphDef()
        meta.graph_def.versions.producer = self.producer
        for node in self.graph.values():
            node.write(meta.graph_def)
        lists = {
            "inputs": [each for pair in self.inputs.items() for each in pair],
            "outputs": [each for pair in self.outputs for each in pair],
            "initial_values": [each for pair in self.initial_values.items() for each in pair],
            "trainables": self.trainables,
            "updates": self.updates,
        }
        for key, values in lists.items():
            meta.collection_def[key].node_list.value.extend(map(str, values))  # type: ignore[call-overload]
        return meta

    @classmethod
    def from_bytes(cls, data: bytes) -> "Extract":
        try:
            meta = MetaGraphDef.FromString(data)
        except DecodeError as error:
            raise Damaged("it cannot be parsed") from error
        node_counts.require_count(count := len(meta.graph_def.node), count, "The graph")

        def listed(key: str) -> list[str]:
            return list(meta.collection_def[key].node_list.value)

        def pairs(key: str) -> list[tuple[str, Ref]]:
            return list(zip(listed(key)[::2], map(Ref.parse, listed(key)[1::2]), strict=False))

        graph, producer = Graph(map(Node.of, meta.graph_def.node)), meta.graph_def.versions.producer
        inputs, outputs = dict(pairs("inputs")), pairs("outputs")
        if not outputs or any(graph[ref.node].op != "Placeholder" for ref in inputs.values()):
            raise Damaged("its inputs or outputs are wrong")
        trainables, updates = listed("trainables"), listed("updates")
        starts = dict(pairs("initial_values"))
        return cls(graph, producer, inputs, outputs, trainables, updates, starts)


def is_training_flag(graph: Graph, node: Node) -> bool:
    """A boolean scalar with a name such as `is_training`, `phase` or `keras_learning_phase`."""
    is_boolean = node_tensors.type_of(graph, Ref(node.name)) == nodes.BOOL
    is_scalar = not nodes.shape_from(node.attr("shape"))
    name = node.name.rpartition("/")[2]
    is_named = bool(_FLAG_NAME.search(name)) and not _OPPOSITE.search(name)  # as in test_phase
    return node.op.startswith("Placeholder") and is_boolean and is_scalar and is_named
