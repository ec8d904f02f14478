"""From a graph file to the nodes and the values that its outputs need."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from tensorboard.compat.proto.attr_value_pb2 import AttrValue

from torchtfutil.base.errors import Error
from torchtfutil.compat.formats.checkpoints.reader import CheckpointReader
from torchtfutil.compat.formats.checkpoints.reader_choice import open_reader
from torchtfutil.compat.graphs import (
    endpoint_checks,
    function_calls,
    graph_variables,
    list_ops,
    loop_frames,
    node_counts,
    node_tensors,
    nodes,
)
from torchtfutil.compat.graphs.endpoints import Endpoints
from torchtfutil.compat.graphs.extract import Extract
from torchtfutil.compat.graphs.forward_pass import WEIGHTED
from torchtfutil.compat.graphs.free_sizes import Freeing
from torchtfutil.compat.graphs.graph_file import GraphFile
from torchtfutil.compat.graphs.nodes import Graph, Node, Ref, shape_attr, type_attr
from torchtfutil.compat.graphs.op_support import is_supported
from torchtfutil.compat.graphs.shape_survey import saved_shape
from torchtfutil.compat.ir import shapes, supervisor

Names = str | Sequence[str] | None
Inputs = Names | Mapping[str, Sequence[int | None] | None]

_LARGEST_INITIAL_VALUE = 4096  # bytes of constants; a larger one is a second set of weights


class Pruning:
    """Makes `extract`, and reads the `values` of its variables."""

    def __init__(self, file: GraphFile, inputs: Inputs, outputs: Names, checkpoint: Any) -> None:
        self.file, self.title, self.checkpoint = file, str(file.path), checkpoint
        if any(each.op.startswith(nodes.OWN_OP) for each in file.meta.graph_def.node):
            raise Error(
                f"{self.title} was written by a program that ran on torchtfutil, so it holds torch "
                "kernels in place of TensorFlow's ops. Open it in such a program, with "
                "tf.train.import_meta_graph or tf.import_graph_def."
            )
        input_names, output_names = _listed(inputs, "inputs"), _listed(outputs, "outputs")
        node_counts.require_room(file.meta, input_names, output_names, self.title)
        self.graph = graph = function_calls.inlined(file.meta.graph_def)
        loop_frames.stop_gradients(graph, file.meta.collection_def)
        list_ops.mark_hidden_writes(graph)
        self.places = graph_variables.restored_from(file, graph)
        self.ends = ends = Endpoints(file, graph, drop_messages(graph), self._unsaved)
        named = [ends.named(name, "outputs") for name in output_names]
        if outputs is not None and not named:
            raise Error("outputs is empty. Name at least one tensor, or leave it out.")
        named = named or ends.outputs()
        given = [ends.named(name, "inputs") for name in input_names]
        fetches = [ref for _, ref in named]
        endpoint_checks.require_open(ends, [ref for _, ref in given], fetches)
        feeds = ends.inputs(fetches) if inputs is None else dict(given)
        if len(set(feeds.values())) < len(given):
            raise Error(f"inputs names a tensor twice: {list(inputs or ())}.")

        chosen = list(inputs.values()) if isinstance(inputs, Mapping) else [None] * len(feeds)
        cuts = {
            ref: self._placeholder(ref, s) for ref, s in zip(feeds.values(), chosen, strict=True)
        }
        endpoint_checks.require_runnable(ends, list(feeds.values()), fetches)
        saved = {
            ref: saved_shape(graph, ref, file.producer, len(shape))
            for ref, shape in zip(feeds.values(), chosen, strict=True)
            if shape is not None
        }
        self._cut(cuts, fetches)
        self.extract = Extract(
            Graph(),
            file.producer,
            {label: Ref(cuts[ref].name) for label, ref in feeds.items()},
            [(label, Ref(cuts[ref].name) if ref in cuts else ref) for label, ref in named],
        )
        ends_of_network = [*self.extract.inputs.values(), *(r for _, r in self.extract.outputs)]
        self.needed = {n.name: n for n in graph.ordered(ref.node for ref in ends_of_network)}
        self._keep_updates()
        self._keep_initial_values()
        self.values = self._read_values()  # last, or the limit on memory would count them
        self.extract.graph.update({name: n for name, n in graph.items() if name in self.needed})
        if saved:
            results = [ref for _, ref in self.extract.outputs]
            Freeing(self.extract.graph, results, {cuts[ref].name: s for ref, s in saved.items()})

    def _placeholder(self, ref: Ref, chosen: Any) -> Node:
        code, label = node_tensors.type_of(self.graph, ref), f"{ref.node}:{ref.output}"
        if ref.output and self.graph[ref.node].op.startswith("Placeholder"):
            raise Error(f"{self.title} has no tensor {label}: a placeholder has one output.")
        if not node_tensors.has_plain_type(self.graph, ref):
            kind = node_tensors.type_name(code)
            raise Error(
                f"The input {label} of {self.title} has the type {kind}, and a network takes "
                f"numbers or strings. Name a later tensor in inputs.{self.ends.candidates()}"
            )
        shape = node_tensors.shape_of(self.graph, ref, self.file.producer)
        try:
            if chosen is not None:
                shape = shapes.as_shape([None if size == -1 else size for size in chosen])
        except (TypeError, ValueError) as error:
            raise Error(
                f"The shape of {label} must be a list of sizes, with None for a free one; got "
                f"{chosen!r:.80}."
            ) from error
        attrs = {"dtype": type_attr(code or 0), "shape": shape_attr(shape)}
        return Node(ref.node, "Placeholder", attrs=attrs)

    def _cut(self, cuts: dict[Ref, Node], outputs: list[Ref]) -> None:
        """Puts each placeholder in its node's place, or beside it if other outputs are used."""
        graph = self.graph
        used = {ref for node in graph.values() for ref in node.inputs}.union(cuts, outputs)
        has_others = {ref.node for ref in used if ref.output}
        for node in list(graph.values()):
            if node.op in ("Placeholder", "PlaceholderV2"):  # with the shape that old graphs mean
                shape = node_tensors.shape_of(graph, Ref(node.name), self.file.producer)
                node.op, node.attrs["shape"] = "Placeholder", shape_attr(shape)
        for ref, node in cuts.items():
            if ref.node in has_others:
                node.name = graph.free_name(f"{ref.node}/input_{ref.output}")
            graph.add(node)
        moved, replaced = {ref: Ref(n.name) for ref, n in cuts.items()}, {r.node for r in cuts}
        shared: dict[tuple[Any, Any], Ref] = {}
        for node in graph.values():
            if node.op in nodes.VARIABLES and (name := node.attr("shared_name")):
                key = str(node.attr("container", "")), str(name)
                moved[Ref(node.name)] = shared.setdefault(key, Ref(node.name))
        for node in graph.values():
            node.inputs = [moved.get(ref, ref) for ref in node.inputs]
            node.controls = [name for name in node.controls if name not in replaced]

    def _open_checkpoint(self) -> CheckpointReader:
        named = self.checkpoint
        return self.file.open_checkpoint() if named is None else open_reader(named)

    def _unsaved(self) -> set[str]:
        """The variables that the checkpoint lacks. A checkpoint that is unfit is reported later."""
        variables = [node for node in self.graph.values() if node.op in nodes.VARIABLES]
        if variables:
            with suppress(Error), self._open_checkpoint() as reader:
                place_of = partial(graph_variables.place_in, reader, places=self.places)
                if len(names := {n.name for n in variables if not place_of(n)}) < len(variables):
                    return names
        return set()

    def _read_values(self) -> dict[str, np.ndarray]:
        variables = [node for node in self.needed.values() if node.op in nodes.VARIABLES]
        self.files_read = [self.title]
        if variables:
            reader = self._open_checkpoint()
            self.files_read.append(reader.path)
            with reader:
                values = graph_variables.read_variables(variables, self.places, reader, self.title)
                trained = graph_variables.trainables(self.file, self.graph, self.places, reader)
        else:
            part = Graph(self.needed.values())
            frozen = graph_variables.frozen_weights(part)
            values = {name: node_tensors.constant_value(part[name]) for name in frozen}
            trained = {name for name, is_trained in frozen.items() if is_trained}
        for name, value in values.items():
            node = self.needed[name]
            node.op = "VarHandleOp" if node.op == "VarHandleOp" else "VariableV2"
            node.attrs = {"dtype": node.attrs["dtype"], "shape": shape_attr(value.shape)}
            node.attrs["shared_name"], node.inputs = AttrValue(s=name.encode()), []
        is_float = {n for n in values if self.needed[n].attr("dtype") in nodes.FLOATS}
        self.extract.trainables = [n for n in self.graph if n in is_float and n in trained]
        return values

    def _addition(self, name: str) -> list[Node]:
        """The further nodes that this one needs. The search stops at layers and foreign nodes."""

        def needs(node: Node) -> list[str]:
            is_end = node.name in self.needed or _is_layer(node)
            return [] if is_end else _needs_unless_foreign(node)

        return [node for node in self.graph.ordered([name], needs) if node.name not in self.needed]

    def _keep_updates(self) -> None:
        """Keeps the updates of the kept layers, but not of other passes through their weights."""
        graph = self.graph
        # Keras keeps its updates in no collection.
        listed = graph_variables.collected(self.file, "update_ops") or [
            name
            for name, node in graph.items()
            if node.op in nodes.ASSIGNMENTS and "AssignMovingAvg" in name
        ]
        trained = {
            n for n, _ in graph_variables.collected_variables(self.file, "trainable_variables")
        }
        statistics = self.needed.keys() - trained
        state = self.places.keys() - trained  # such as the step count of a debiased average
        inside = loop_frames.find_loops(graph).around if listed else {}
        for name in (each for each in listed if each not in inside):  # TensorFlow cannot run those
            added = self._addition(name) if name in graph else []
            is_apart = any(n.name not in state and (_is_foreign(n) or _is_layer(n)) for n in added)
            if not is_apart and graph.assigned(added) & statistics:
                self.extract.updates.append(name)
                self.needed.update({node.name: node for node in added})

    def _keep_initial_values(self) -> None:
        for name, initializer in graph_variables.collected_variables(self.file, "variables"):
            node = self.graph.get(initializer)
            is_kept = name in self.needed and self.needed[name].op in nodes.VARIABLES
            if not is_kept or node is None or len(node.inputs) != 2:
                continue
            added = list(self.graph.ordered([node.inputs[1].node], _needs_unless_foreign))
            size = sum(n.attrs["value"].ByteSize() for n in added if "value" in n.attrs)
            if size <= _LARGEST_INITIAL_VALUE and not any(map(_is_foreign, added)):
                self.extract.initial_values[name] = node.inputs[1]
                self.needed.update({each.name: each for each in added})


def _is_foreign(node: Node) -> bool:
    """Whether it needs a value from outside, or cannot be traced."""
    is_outside = node.op in nodes.VARIABLES or node.op.startswith("Placeholder")
    return is_outside or not is_supported(node.op)


def _needs_unless_foreign(node: Node) -> list[str]:
    supervisor.spend(supervisor.STEPS)
    return [] if _is_foreign(node) else node.needs


def _is_layer(node: Node) -> bool:
    return bool(WEIGHTED.search(node.op)) or node.op.startswith("FusedBatchNorm")


def drop_messages(graph: Graph) -> set[str]:
    """Removes all printing, which a stranger's graph may not do. Returns the printed nodes."""
    printed: set[str] = set()
    for node in graph.values():
        if node.op in ("Assert", "Print"):  # keep the control inputs of the message that is dropped
            node.controls += [name for ref in node.inputs[1:] for name in graph[ref.node].controls]
            printed.update(ref.node for ref in node.inputs[1:])
        if node.op == "Assert":
            types = AttrValue(list={"type": [nodes.BOOL]})
            node.inputs, node.attrs = [node.input(0)] * 2, {"T": types}
        elif node.op == "Print":
            node.op, node.inputs = "Identity", [node.input(0)]
            node.attrs = {k: v for k, v in node.attrs.items() if k in ("T", "_output_shapes")}
        elif node.op == "PrintV2":
            node.op, node.inputs, node.attrs = "NoOp", [], {}
    return printed


def _listed(names: Any, what: str) -> list[Any]:
    if not isinstance(names, str | list | tuple | Mapping | None):
        raise Error(f"{what} must be a list of tensors' names, not a {type(names).__name__}.")
    return [names] if isinstance(names, str) else list(names or ())
