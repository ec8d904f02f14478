"""Writing a program's graph: as a GraphDef, a MetaGraphDef or a file."""

import os
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np
from google.protobuf import text_format
from tensorboard.compat.proto import (
    graph_pb2,
    meta_graph_pb2,
    node_def_pb2,
    saver_pb2,
    variable_pb2,
)

from torchtfutil.base.files import atomic_write
from torchtfutil.compat.graphs import node_tensors, nodes
from torchtfutil.compat.ir import supervisor
from torchtfutil.compat.scripts.graph.graph_encoding import FORMAT
from torchtfutil.compat.scripts.graph.program_graph import Graph, default_graph
from torchtfutil.compat.scripts.program_names import program
from torchtfutil.compat.trace import Operation, Tensor, Variable
from torchtfutil.state.collection_store import GraphKeys

#: The collections that list `VariableDef`s. Any other names its variables as it does tensors.
VARIABLE_COLLECTIONS = (
    *("variables", "trainable_variables", "local_variables", "model_variables"),
    *("moving_average_variables", "metric_variables", "global_step"),
)


@program("train.write_graph", "io.write_graph", "python.framework.graph_io.write_graph")
def write_graph(graph_or_graph_def: Any, logdir: Any, name: Any, as_text: bool = True) -> str:
    is_graph = isinstance(graph_or_graph_def, Graph)
    message = graph_or_graph_def.encoded() if is_graph else graph_or_graph_def
    path = os.path.join(os.fsdecode(logdir), os.fsdecode(name))
    with atomic_write(path) as temporary:
        text = text_format.MessageToBytes(message) if as_text else message.SerializeToString()
        temporary.write_bytes(text)
    return path


def saver_def_for(variables: Mapping[str, Variable], name: str = "save", **settings: Any) -> Any:
    """Names the nodes by which a .meta file tells what a Saver stores under which name."""
    homes = (each.home.ledger.graph for each in variables.values() if each.home)
    graph = next(homes, default_graph())
    scope = graph.unique_name(name)
    while f"{scope}/restore_all" in graph.trace.tensors:  # that of an imported graph
        scope = graph.unique_name(name)
    graph.saved_variables[f"{scope}/restore_all"] = dict(variables)
    return saver_pb2.SaverDef(
        filename_tensor_name=f"{scope}/Const:0",
        save_tensor_name=f"{scope}/control_dependency:0",
        restore_op_name=f"{scope}/restore_all",
        **{"version": saver_pb2.SaverDef.V2, **settings},
    )


@program("train.export_meta_graph")
def export_meta_graph(
    filename: Any = None,
    meta_info_def: Any = None,
    graph_def: Any = None,
    saver_def: Any = None,
    collection_list: Iterable[str] | None = None,
    as_text: bool = False,
    graph: Graph | None = None,
    export_scope: str | None = None,
    clear_devices: bool = False,
    clear_extraneous_savers: bool = False,
    strip_default_attrs: bool = False,
    save_debug_info: bool = False,
) -> Any:
    """Our nodes have no default attributes, and only the Saver of `saver_def` is written."""
    if export_scope or save_debug_info:
        supervisor.unsupported("export_meta_graph with export_scope or save_debug_info")
    graph = graph or default_graph()
    graph.get_collection(GraphKeys.REGULARIZATION_LOSSES)  # which makes the waiting ones
    meta = meta_graph_pb2.MetaGraphDef(meta_info_def=meta_info_def, saver_def=saver_def)
    meta.graph_def.CopyFrom(graph_def or graph.encoded())
    if saver_def is not None:
        _add_restore_op(meta.graph_def, saver_def.restore_op_name, graph)
    for key in graph.get_all_collection_keys() if collection_list is None else collection_list:
        _add_collection(meta, key, graph)
    for node in meta.graph_def.node if clear_devices else ():
        node.device = ""
    if filename:
        write_graph(meta, "", filename, as_text)
    return meta


def _add_restore_op(graph_def: graph_pb2.GraphDef, name: str, graph: Graph) -> None:
    """As TensorFlow's Saver lays it out, so that one reader serves both."""
    if (variables := graph.saved_variables.get(name)) is None:  # it came with an imported graph
        return
    keys = graph_def.node.add(name=f"{name}/tensor_names", op="Const")
    texts = np.array([key.encode() for key in variables], object)
    node_tensors.write_constant(keys, texts, nodes.STRING)
    graph_def.node.add(name=f"{name}/RestoreV2", op="RestoreV2", input=[keys.name] * 2)
    done = next((x for x in graph_def.node if x.name == name), None) or graph_def.node.add()
    done.CopyFrom(node_def_pb2.NodeDef(name=name, op="NoOp"))
    for index, variable in enumerate(variables.values()):
        inputs = [variable.name.removesuffix(":0"), f"{name}/RestoreV2:{index}"]
        graph_def.node.add(name=f"{name}/Assign_{index}", op="Assign", input=inputs)
        done.input.append(f"^{name}/Assign_{index}")


def _add_collection(meta: Any, key: Any, graph: Graph) -> None:
    """As in TensorFlow, a collection of other objects is left out."""
    items = graph.get_collection(key)

    def all_are(kind: Any) -> bool:
        return all(isinstance(each, kind) for each in items)

    if not (items and isinstance(key, str)):
        return
    if key in VARIABLE_COLLECTIONS and all_are(Variable):
        meta.collection_def[key].bytes_list.value.extend(map(_variable_def, items))
    elif all_are(Tensor):
        meta.collection_def[key].node_list.value.extend(_name_in(meta, x, graph) for x in items)
    elif all_are(str | bytes):
        texts = (each.encode() if isinstance(each, str) else each for each in items)
        meta.collection_def[key].bytes_list.value.extend(texts)
    elif all_are(Integral) and all(abs(each) < 2**63 for each in items):
        meta.collection_def[key].int64_list.value.extend(map(int, items))
    elif all_are(Real):
        meta.collection_def[key].float_list.value.extend(map(float, items))


def _name_in(meta: Any, x: Tensor, graph: Graph) -> str:
    """One that has no node of its own, as in a branch, gets one that fails when it is fetched."""
    result = x.result if isinstance(x, Operation) else x
    is_listed = graph.trace.tensors.get(result.name.removesuffix(":0")) is result
    if is_listed or result.is_imported or isinstance(result, Variable):
        return x.name
    name = f"{x.name.partition(':')[0]}/unsaved_{len(meta.graph_def.node)}"
    node = meta.graph_def.node.add(name=name, op=f"{nodes.OWN_OP}Identity")
    node.attr["format"].i, node.attr["missing"].s = FORMAT, b"cannot be fetched"
    return name if x is not result else f"{name}:0"


def _variable_def(variable: Variable) -> bytes:
    start = variable.start
    return variable_pb2.VariableDef(
        variable_name=variable.name,
        initial_value_name="" if start is None else start.name,
        initializer_name="" if variable.start_op is None else variable.start_op.name,
        snapshot_name=variable.name,
        trainable=variable.trainable,
    ).SerializeToString()
