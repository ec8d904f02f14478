"""A graph network in real TensorFlow."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from tensorboard.compat.proto.attr_value_pb2 import AttrValue
from tensorboard.compat.proto.graph_pb2 import GraphDef

from torchtfutil.compat.graphs import node_tensors, nodes, stylegan_ops
from torchtfutil.compat.graphs.graph_function import GraphFunction
from torchtfutil.compat.graphs.nodes import Graph, Node, Ref, type_attr
from torchtfutil.compat.oracle import cuda_ops
from torchtfutil.compat.oracle.overlay import v1

_RANDOM = ("Random", "TruncatedNormal", "Multinomial")
_CHANNELS_LAST_ONLY = ("Conv", "Depthwise", "MaxPool", "AvgPool", "DepthToSpace", "SpaceToDepth")
_PER_AXIS = ("strides", "ksize", "dilations", "explicit_paddings")


class GraphSession:
    """TensorFlow gets only the pruned graph, so it runs no op that reaches files or Python."""

    def __init__(self, function: GraphFunction, variables: Mapping[str, np.ndarray]) -> None:
        self.function, graph = function, Graph(function.graph.values())
        for node in function.graph.values():
            if node.op.startswith(_CHANNELS_LAST_ONLY) and node.attr("data_format", "")[:2] == "NC":
                _transpose_around(graph, node)
            elif node.op in nodes.CUDA_OPS:
                _spell_out(graph, node)
        # These were constants when the graph was frozen. A loop cannot hold a variable.
        inside = [x for x in function.extract.variables if x.name in function.loops.around]
        for node in inside:
            attrs = node_tensors.constant_attrs(variables[node.name], node.attr("dtype"))
            graph.add(replace(node, op="Const", attrs=attrs))
        graph_def = replace(function.extract, graph=graph).as_message().graph_def
        with v1.Graph().as_default():
            v1.import_graph_def(v1.GraphDef.FromString(graph_def.SerializeToString()), name="")
            self.session, starts = v1.Session(), {}
            for node in (each for each in function.extract.variables if each not in inside):
                held, value = self._tensor(node.name), variables[node.name]
                fed = v1.placeholder(value.dtype, value.shape)
                if node.op == "VarHandleOp":
                    starts[v1.raw_ops.AssignVariableOp(resource=held, value=fed)] = fed, value
                else:
                    starts[v1.assign(held, fed).op] = fed, value
        self.session.run(list(starts), dict(starts.values()))

    def _tensor(self, name: Any) -> Any:
        ref = Ref.parse(str(name))
        return self.session.graph.get_tensor_by_name(f"{ref.node}:{ref.output}")

    def run(
        self, inputs: Sequence[Any], kwargs: Mapping[str, Any], steps: Mapping[str, np.ndarray]
    ) -> tuple[list[np.ndarray], dict[str, np.ndarray]]:
        """TensorFlow's outputs and its values for our `steps`, given the numbers that we drew."""
        extract = self.function.extract
        ours = {k: v for k, v in steps.items() if Ref.parse(k).node in extract.graph}
        feeds = dict(zip(extract.inputs.values(), inputs, strict=True))
        draws = {
            k: v for k, v in ours.items() if extract.graph[Ref.parse(k).node].op.startswith(_RANDOM)
        }
        if looped := [name for name in draws if Ref.parse(name).node in self.function.loops.around]:
            raise ValueError(f"{looped[0]} draws at each turn of a loop, which cannot be fed")
        given = [*feeds.items(), *self.function.keyword_feeds(kwargs).items(), *draws.items()]
        outputs = [self._tensor(ref) for _, ref in extract.outputs]
        layers = {name: self._tensor(name) for name in ours if _is_comparable(self.function, name)}
        return self.session.run((outputs, layers), {self._tensor(k): v for k, v in given})


def _is_comparable(function: GraphFunction, name: str) -> bool:
    """Reads of variables, ops without results and a loop's steps have no value to fetch."""
    node = function.graph[Ref.parse(name).node]
    has_value = "Variable" not in node.op and node.op not in nodes.WITHOUT_RESULTS
    return has_value and node.name not in function.loops.around


def _spell_out(graph: Graph, node: Node) -> None:
    """Puts plain ops in the place of one of StyleGAN2's, which TensorFlow does not have."""
    if node.attr("grad"):
        raise ValueError(f"{node.name} is the gradient form of {node.op}, which needs its plug-in")
    scope, kind = graph.free_name(f"{node.name}/plain"), node.attr("T", nodes.FLOAT)
    second = graph[graph.source(node.input(1)).node]
    with v1.Graph().as_default() as part, v1.name_scope(f"{scope}/"):
        given = [v1.placeholder(kind), v1.placeholder(kind, [None])]
        x, b = (v1.cast(each, v1.float32) for each in given)
        if node.op == "UpFirDn2D":
            x.set_shape([None] * 4)
            steps = {name: node.attr(name) for name in node.attrs if name[:1] in "udp"}
            y = cuda_ops.upfirdn_2d(x, node_tensors.constant_value(second), **steps)
        else:
            column = 1 - v1.one_hot(node.attr("axis", 1), v1.rank(x), 2, 0)
            if second.op != "Const" or node_tensors.constant_value(second).size:
                x += v1.reshape(b, column)
            act, clamp = stylegan_ops.ACTIVATIONS[node.attr("act", 0)], node.attr("clamp", -1)
            options = node.attr("alpha", 0.0), node.attr("gain", 1.0), None if clamp < 0 else clamp
            y = cuda_ops.fused_bias_act(x, None, 0, act, *options)
        y = v1.cast(y, kind)
    for message in GraphDef.FromString(part.as_graph_def().SerializeToString()).node:
        graph.add(Node.of(message))
    names = [*(each.op.name for each in given), node.name]
    for name, ref in zip(names, [*node.inputs[:2], Ref(y.op.name)], strict=True):
        graph.add(Node(name, "Identity", [ref], node.controls, {"T": type_attr(kind)}))


def _transpose_around(graph: Graph, node: Node) -> None:
    """Makes a channels-first node channels-last, the only layout that the CPU kernels take."""
    rank = len(node.attr("data_format"))
    last, first = [0, *range(2, rank), 1], [0, rank - 1, *range(1, rank - 1)]
    kind = node.attrs.get("T", type_attr(nodes.FLOAT))

    def add(op: str, inputs: list[Ref], *controls: str, **attrs: Any) -> Ref:
        return graph.add(Node(graph.free_name(f"{node.name}/{op}"), op, inputs, [*controls], attrs))

    def constant(order: list[int]) -> Ref:
        attrs = node_tensors.constant_attrs(np.array(order, np.int32), nodes.INT32)
        return add("Const", [], anchor.node, **attrs)

    inputs, data = list(node.inputs), 2 if "BackpropInput" in node.op else 0
    anchor = add("Identity", [inputs[data]], T=kind)  # which puts constants in the same loop
    inputs[data] = add("Transpose", [anchor, constant(last)], T=kind)
    if data:
        integers = dict.fromkeys(("Tparams", "Tindices"), type_attr(nodes.INT32))
        inputs[0] = add("Gather", [inputs[0], constant(last)], **integers)
    attrs = {**node.attrs, "data_format": AttrValue(s=b"N" + b"DHW"[2 - rank :] + b"C")}
    for name in _PER_AXIS:
        if values := node.attr(name):
            attrs[name] = AttrValue(list={"i": np.reshape(values, [rank, -1])[last].flat})
    inner = add(node.op, inputs, **attrs)
    graph.add(Node(node.name, "Transpose", [inner, constant(first)], node.controls, {"T": kind}))
