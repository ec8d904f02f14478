"""The operations of a TensorFlow network, read from its unoptimised template graph."""

import operator
import re
from collections.abc import Iterator, Sequence
from typing import Any

from torch import fx

from torchtfutil.backend.operations import Operation, Recorder, type_for
from torchtfutil.base.names import join_path
from torchtfutil.compat.ir.blocks import Block
from torchtfutil.compat.kernels import kernels
from torchtfutil.network.network import Network

# What a node stands for: the operations that it comes from, or a tuple of those for its results.
Sources = Any

# Types that share their kernel with another, and that only their default name tells apart.
_DEFAULT_NAMES = re.compile(r"(Add|AddN|BiasAdd|SquaredDifference|Squeeze|depthwise|split)(_\d+)?")


def capture(network: Any, recorder: Recorder) -> None:
    template = network.module.template
    inputs = [
        [recorder.add(each.name, "Placeholder", (), each.shape, each.dtype)]
        for each in network.input_templates
    ]
    walk = _Walk(network, recorder)
    walk.block(template.block, inputs, network.module, "")
    for name, variable in network.vars.items():  # those that no operation reads
        recorder.variable(name, variable)


class _Walk:
    def __init__(self, network: Network, recorder: Recorder) -> None:
        self.recorder = recorder
        self.variable_names = {id(variable): name for name, variable in network.vars.items()}

    def block(self, block: Block, arguments: Sequence[Sources], store: Any, prefix: str) -> Sources:
        values: dict[fx.Node, Sources] = {}
        supplied: Iterator[Sources] = iter([[], *arguments])  # the context comes first
        *nodes, output = block.graph.nodes
        for node in nodes:
            if node.op == "placeholder":
                values[node] = next(supplied, [])
            elif node.op == "get_attr":
                values[node] = getattr(block.attributes, str(node.target))
            else:
                values[node] = self._call(node, values, store, prefix)
        return tuple(values.get(each, []) for each in output.args[0])

    def _call(self, node: Any, values: dict[Any, Sources], store: Any, prefix: str) -> Sources:
        path, target = join_path(prefix, node.meta.get("path", "")), node.target
        arguments = fx.map_arg(node.args, values.__getitem__)
        if target is kernels.read_variable:
            return self._variable(store, *arguments[1:3])
        if target is kernels.call_component:
            _, route, label, block, *inputs = arguments
            return self.block(block, inputs, store.descendant(route), join_path(prefix, label))
        if target is kernels.cond:
            _, condition, *rest = arguments
            branches = [self.block(each, rest[2:], store, prefix) for each in rest[:2]]
            return tuple([*a, *b, *condition] for a, b in zip(*branches, strict=True))
        if target is kernels.custom_gradient:  # the template's graph is the forward pass
            return tuple(arguments[2])
        if target is kernels.constant:
            constant = arguments[1]
            shape = constant.value.shape
            return [self.recorder.add(join_path(path, "Const"), "Const", (), shape, constant.dtype)]
        sources = _operations([values[each] for each in node.all_input_nodes])
        for each in (values[x] for x in node.all_input_nodes):
            if isinstance(each, Block):  # such as the body of a loop
                count = sum(x.op == "placeholder" for x in each.graph.nodes)
                sources += _operations(self.block(each, [list(sources)] * count, store, prefix))
        if "dtype" not in node.meta:  # sizes and tuples only pass on where they come from
            return sources
        kind = _type_of(node)
        if target is operator.getitem and isinstance(values.get(node.args[0]), tuple):
            sources = arguments[0][node.args[1]]
            kind = {kernels.cond: "Merge", kernels.custom_gradient: "IdentityN"}.get(
                node.args[0].target, "Identity"
            )
        elif target is kernels.assign_variable:
            sources = self._variable(store, *arguments[1:3]) + sources
        operation = self.recorder.add(
            path, kind, dict.fromkeys(sources), node.meta["shape"], node.meta["dtype"].torch
        )
        operation.control_inputs = _operations([values[x] for x in node.meta.get("after", ())])
        return [operation]

    def _variable(self, store: Any, route: Sequence[str], name: str) -> list[Operation]:
        variable = store.descendant(route).variable(name)
        return [self.recorder.variable(self.variable_names.get(id(variable), name), variable)]


def _operations(sources: Any) -> list[Operation]:
    if isinstance(sources, list | tuple):
        return list(dict.fromkeys(x for each in sources for x in _operations(each)))
    return [sources] if isinstance(sources, Operation) else []


def _type_of(node: fx.Node) -> str:
    """From what it computes, because the source may have given it any name."""
    target, rank = node.target, len(node.meta["shape"] or ())
    if match := _DEFAULT_NAMES.fullmatch(node.meta["path"].rpartition("/")[2]):
        return type_for(match[1])
    if target is kernels.convolve:
        return f"Conv{rank - 2}D"
    if target is kernels.convolve_transposed:
        return type_for(f"conv_transpose{rank - 2}d")
    if target is kernels.pool:
        return type_for(f"{node.args[1]}_pool{rank - 2}d")
    if target is kernels.random:
        return type_for(str(node.args[1]))
    return type_for(getattr(target, "__name__", "call"))
