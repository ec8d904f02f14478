"""`tf.graph_util`, which edits GraphDefs, and the messages that they are made of."""

from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
from tensorboard.compat.proto import (
    attr_value_pb2,
    graph_pb2,
    meta_graph_pb2,
    node_def_pb2,
    tensor_pb2,
    types_pb2,
)

from torchtfutil.base.errors import listing
from torchtfutil.compat.graphs import node_tensors, nodes
from torchtfutil.compat.graphs.nodes import Graph, Node, Ref
from torchtfutil.compat.ir import supervisor
from torchtfutil.compat.ops import creation
from torchtfutil.compat.ops.registry import member
from torchtfutil.compat.scripts.graph.array_values import to_array
from torchtfutil.compat.scripts.graph.program_graph import Graph as ProgramGraph
from torchtfutil.compat.scripts.program_names import offer, program
from torchtfutil.compat.trace import Tensor, tracer

graph_util = offer(
    "tensorflow.graph_util tensorflow.python.framework.graph_util "
    "tensorflow.python.framework.graph_util_impl"
)

for _package, _module, _public in (
    ("framework", graph_pb2, "GraphDef"),
    ("framework", node_def_pb2, "NodeDef"),
    ("framework", attr_value_pb2, "AttrValue NameAttrList"),
    ("framework", tensor_pb2, ""),
    ("framework", types_pb2, ""),
    ("protobuf", meta_graph_pb2, "MetaGraphDef TensorInfo"),
):
    _home = f"core.{_package}.{_module.__name__.rpartition('.')[2]}"
    for _name in _public.split():
        program(_name)(getattr(_module, _name))
    for _name in _public.split() or filter(lambda x: x.startswith(("DT_", "Tensor")), dir(_module)):
        program(f"{_home}.{_name}")(getattr(_module, _name))


for _name, _others in {
    "get_static_value": "contrib.util.constant_value python.framework.tensor_util.constant_value",
    "is_tensor": "contrib.framework.is_tensor python.framework.tensor_util.is_tensor",
}.items():
    program(*_others.split())(member(_name))


def _array(x: Tensor) -> np.ndarray:
    value: Any = tracer.static_value(x)
    return to_array(value, x.dtype)


@program("make_tensor_proto", "contrib.util.make_tensor_proto")
@program("python.framework.tensor_util.make_tensor_proto")
def make_tensor_proto(
    values: Any, dtype: Any = None, shape: Any = None, verify_shape: bool = False
) -> Any:
    with ProgramGraph().as_default():
        x = creation.constant(values, dtype, shape, verify_shape=verify_shape)
    message = tensor_pb2.TensorProto()
    node_tensors.write_tensor(message, _array(x), x.dtype.as_datatype_enum)
    return message


@program("make_ndarray", "contrib.util.make_ndarray", "python.framework.tensor_util.MakeNdarray")
def make_ndarray(tensor: Any) -> np.ndarray:
    value = attr_value_pb2.AttrValue(tensor=tensor)
    return node_tensors.constant_value(Node("tensor", "Const", attrs={"value": value}))


@graph_util
def extract_sub_graph(graph_def: Any, dest_nodes: Iterable[str]) -> Any:
    if isinstance(dest_nodes, str):
        raise TypeError("dest_nodes must be a list of names.")
    graph, ends = Graph(map(Node.of, graph_def.node)), list(dest_nodes)
    if lacking := [name for name in ends if name not in graph]:
        raise AssertionError(f"{listing(lacking)} is not in graph")
    needed = {node.name for node in graph.ordered(ends)}
    kept = [node for node in graph_def.node if node.name in needed]
    return graph_pb2.GraphDef(node=kept, library=graph_def.library, versions=graph_def.versions)


@graph_util
def convert_variables_to_constants(
    sess: Any,
    input_graph_def: Any,
    output_node_names: Iterable[str],
    variable_names_whitelist: Collection[str] | None = None,
    variable_names_blacklist: Collection[str] | None = None,
) -> Any:
    result, frozen = extract_sub_graph(input_graph_def, output_node_names), set()
    for node in result.node:
        is_chosen = variable_names_whitelist is None or node.name in variable_names_whitelist
        is_kept = node.name in (variable_names_blacklist or ())
        if node.op in nodes.VARIABLES and is_chosen and not is_kept:
            code, value = node.attr["dtype"].type, np.asarray(sess.run(f"{node.name}:0"))
            frozen.update([node.name] * (node.op == "VarHandleOp"))
            node.op = "Const"
            node.attr.clear()
            node_tensors.write_constant(node, value, code)
    for node in result.node:
        if not frozen.isdisjoint(Ref.parse(each).node for each in node.input[:1]):
            _read_constant(node)
    return result


def _read_constant(node: Any) -> None:
    """For a node that took a resource variable's handle."""
    if node.op not in ("ReadVariableOp", "ResourceGather") or Node.of(node).attr("batch_dims"):
        supervisor.unsupported(f"freezing a resource variable that a {node.op} takes")
    code, index_type = node.attr["dtype"].type, node.attr["Tindices"].type
    node.attr.clear()
    if node.op == "ReadVariableOp":
        node.op, node.attr["T"].type = "Identity", code
    else:
        node.op, node.attr["Tparams"].type, node.attr["Tindices"].type = "Gather", code, index_type


@graph_util
def remove_training_nodes(input_graph: Any, protected_nodes: Collection[str] | None = None) -> Any:
    """Takes out the Identity and CheckNumerics nodes that have no part in a control dependency."""
    graph = Graph(map(Node.of, input_graph.node))
    kept = {*(protected_nodes or ()), *(name for x in graph.values() for name in x.controls)}
    skipped = {
        name: node.input(0)
        for name, node in graph.items()
        if node.op in ("Identity", "CheckNumerics") and name not in kept and not node.controls
    }
    result = graph_pb2.GraphDef(library=input_graph.library, versions=input_graph.versions)
    for message in (each for each in input_graph.node if each.name not in skipped):
        result.node.append(message)
        for index, ref in enumerate(graph[message.name].inputs):
            for _ in skipped:  # a loop among them must not go on for ever
                if ref.node not in skipped:
                    break
                ref = skipped[ref.node]
            result.node[-1].input[index] = str(ref)
    return result
