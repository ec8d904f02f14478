"""Where the values of a graph's variables are, and which of them are trained."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from tensorboard.compat.proto.variable_pb2 import VariableDef

from torchtfutil.base.arrays import fits
from torchtfutil.base.errors import Error, counted, listing
from torchtfutil.compat.formats.checkpoints import tensor_names
from torchtfutil.compat.formats.checkpoints.reader import CheckpointReader
from torchtfutil.compat.graphs import node_tensors, nodes
from torchtfutil.compat.graphs.forward_pass import WEIGHTED
from torchtfutil.compat.graphs.graph_file import GraphFile
from torchtfutil.compat.graphs.nodes import Damaged, Graph, Node, Ref

#: A checkpoint's key, and for a partitioned variable TensorFlow's text for its slice.
Place = tuple[str, str]

_STATISTICS = re.compile(
    r"(?i)moving|running|renorm_|(^|/)(pop_)?(mean|var|variance)(/ema)?$|(^|/)u$"
)
_READ = re.compile(r"(^|/)(read|ReadVariableOp|embedding_lookup)(_\d+)*$")


def restored_from(file: GraphFile, graph: Graph) -> dict[str, Place]:
    """What the graph's own Saver would read for each variable, which may not be its name."""
    restore = Ref.parse(file.meta.saver_def.restore_op_name).node
    found: dict[str, Place] = {}
    texts: dict[Ref, list[str]] = {}
    for node in graph.ordered([restore] if restore in graph else graph):
        if node.op not in ("Assign", "AssignVariableOp") or len(node.inputs) != 2:
            continue
        variable, value = map(graph.source, node.inputs)
        reader = graph[value.node]
        if reader.op in ("Restore", "RestoreSlice", "RestoreV2"):
            for ref in reader.inputs[1:3]:
                texts[ref] = texts.get(ref) or node_tensors.constant_texts(graph, ref)
            own = slice(value.output, value.output + 1)
            listed = [texts[ref][own] or [""] for ref in reader.inputs[1:3]]
            key, part, *_ = (each[0] for each in [*listed, [""], [""]])
            found.setdefault(variable.node, (key, part))
    return found


def place_in(reader: CheckpointReader, node: Node, places: dict[str, Place]) -> Place | None:
    own = [(name, "") for name in (node.name, node.attr("shared_name")) if name]
    known = [places[node.name]] if node.name in places else []
    return next((each for each in known + own if each[0] in reader), None)


def read_variables(
    variables: list[Node], places: dict[str, Place], reader: CheckpointReader, title: str
) -> dict[str, np.ndarray]:
    keys = {node.name: place_in(reader, node, places) for node in variables}
    if missing := [name for name, place in keys.items() if place is None]:
        raise Error(
            f"{title} needs {counted(len(missing), 'variable')} that {reader.path} lacks: "
            f"{listing(missing)}. Check that the checkpoint belongs to this graph, or choose "
            "outputs that need only what was saved."
        )
    values = {}
    for node in variables:
        key, part = keys[node.name] or ("", "")
        value = reader[key][_window(part, node.name)]
        shape = nodes.shape_from(node.attr("shape")) or None  # old graphs: empty is unknown
        dtype = node_tensors.type_name(node.attr("dtype"))
        if dtype == "string":
            raise Error(
                f"The variable {node.name} of {title} holds strings, and a network's variables "
                "hold numbers. Add it to inputs, and pass its value."
            )
        if (shape and not fits(shape, value.shape)) or value.dtype.name != dtype:
            raise Error(
                f"The variable {node.name} of {title} is {dtype} {list(shape or ())}, but "
                f"{reader.path} has {value.dtype.name} {list(value.shape)}. Check that the "
                "checkpoint belongs to this graph."
            )
        values[node.name] = value
    return values


def _window(part: str, name: str) -> Any:
    """`10 4 0,5:-` is rows 0 to 5 of a 10 by 4 tensor."""
    if not part:
        return ...
    extents = part.rpartition(" ")[2]
    if not re.fullmatch(r"(-|\d{1,18},\d{1,18})(:(-|\d{1,18},\d{1,18}))*", extents, re.ASCII):
        raise Damaged(f"{name} is restored from the slice {part!r:.60}")
    spans = [
        None if each == "-" else list(map(int, each.split(","))) for each in extents.split(":")
    ]
    return tuple(slice(None) if span is None else slice(span[0], sum(span)) for span in spans)


def trainables(
    file: GraphFile, graph: Graph, places: dict[str, Place], reader: CheckpointReader
) -> set[str]:
    """The names of the trained variables.

    The graph's objects or collections list them; without those, they are what an optimizer updates,
    or else all but the statistics of norms.
    """
    if objects := file.meta.object_graph_def.nodes:
        # The checkpoint lists the SavedModel's objects in the same order, which links the two.
        pairs = zip(objects, tensor_names.stored_objects(reader), strict=False)
        variables = [(each.variable, keys) for each, keys in pairs if each.HasField("variable")]
        flags = {key: variable.trainable for variable, keys in variables for key in keys}
        named = {each.variable.name for each in objects if each.variable.trainable}
        return {n for n in graph if flags.get(places.get(n, ("", ""))[0], n in named)}
    if {"variables", "trainable_variables"} & set(file.meta.collection_def):
        return {name for name, _ in collected_variables(file, "trainable_variables")}
    applied = {n.inputs[0].node for n in graph.values() if "Apply" in n.op and n.inputs}
    return applied or {name for name in graph if not _STATISTICS.search(name)}


def collected(file: GraphFile, key: str) -> list[str]:
    """The nodes of a collection."""
    listed = file.meta.collection_def.get(key)
    return [] if listed is None else [Ref.parse(each).node for each in listed.node_list.value]


def collected_variables(file: GraphFile, key: str) -> Iterator[tuple[str, str]]:
    """Each variable of a collection, with the node that initialises it."""
    yield from ((name, f"{name}/Assign") for name in collected(file, key))
    listed = file.meta.collection_def.get(key)
    for data in () if listed is None else listed.bytes_list.value:
        try:
            each = VariableDef.FromString(data)
        except DecodeError as error:
            raise Damaged(f"its collection {key} cannot be parsed") from error
        yield Ref.parse(each.variable_name).node, Ref.parse(each.initializer_name).node


def frozen_weights(graph: Graph) -> dict[str, bool]:
    """The constants that were variables, and whether each looks trainable.

    Freezing leaves a variable's `read` node behind, and its assignments. If the `read` nodes are
    gone too, the weights are the constants that layers take as kernels, biases or statistics.
    """
    assigned = graph.assigned(graph.values())
    read, used, statistics = set(), set(), assigned | _unfused_statistics(graph)
    for node in graph.values():
        sources = [graph.origin(ref).node for ref in node.inputs]
        if node.op in ("Identity", "ReadVariableOp", "GatherV2") and _READ.search(node.name):
            read.update(sources[:1])
        elif WEIGHTED.search(node.op) or node.op in ("BiasAdd", "FusedBiasAct"):
            used.update(sources[1:])
        elif node.op.startswith("FusedBatchNorm"):
            used.update(sources[1:])
            statistics.update(sources[3:])
        elif node.op == "BatchNormWithGlobalNormalization":
            used.update(sources[1:])
            statistics.update(sources[1:3])
        elif node.op in ("Add", "AddV2") and any(WEIGHTED.search(graph[n].op) for n in sources):
            used.update(name for name in sources if _rank(graph[name]))
    floats = [
        name
        for name, node in graph.items()
        if node.op == "Const" and node.attr("dtype") in nodes.FLOATS
        if 0 not in (nodes.shape_from(node_tensors.constant_message(node).tensor_shape) or ())
    ]
    chosen = read if (read & used).intersection(floats) else read | used
    chosen |= assigned
    return {n: n not in statistics and not _STATISTICS.search(n) for n in floats if n in chosen}


def _unfused_statistics(graph: Graph) -> set[str]:
    """The means and variances in `offset - mean * rsqrt(variance + epsilon) * scale`.

    After freezing in TensorFlow 2, their names no longer show what they are.
    """

    def operands(node: Node, *ops: str) -> list[Node]:
        through = ("Identity", "Reshape", "Cast", *nodes.SWITCHES, *nodes.ENTERS)
        return [graph[graph.source(ref, through).node] for ref in node.inputs if node.op in ops]

    def is_factor(node: Node) -> bool:
        return any(each.op == "Rsqrt" for each in [node, *operands(node, "Mul")])

    found = []
    for node in graph.values():
        found += [x for each in operands(node, "Rsqrt") for x in operands(each, "Add", "AddV2")]
        if any(map(is_factor, factors := operands(node, "Mul"))):
            found += [x for each in factors for x in operands(each, "Neg")]
        for subtracted in operands(node, "Sub")[1:]:
            if any(map(is_factor, factors := operands(subtracted, "Mul"))):
                found += factors
    return {node.name for node in found}


def _rank(node: Node) -> int:
    return len(node_tensors.constant_message(node).tensor_shape.dim) if node.op == "Const" else 0
