"""The operations of a TensorFlow network, read from its unoptimised template graph."""

import operator
from collections.abc import Iterable
from itertools import chain, repeat
from typing import Any

from torch import fx

from torchtfutil.backend.operations import Operation, Recorder
from torchtfutil.base.names import join_path
from torchtfutil.base.structures import leaves
from torchtfutil.compat.ir.blocks import Block, blocks_of
from torchtfutil.compat.kernels import autograd_kernels, control_kernels, value_kernels
from torchtfutil.compat.runtime.traced_module import TracedModule
from torchtfutil.network.network import Network


def capture(network: Network, module: TracedModule) -> list[Operation]:
    recorder = Recorder(network, network.scope)
    names = {id(variable): name for name, variable in network.vars.items()}

    def walk(block: Block, inputs: Iterable[Any], store: Any, prefix: str) -> Any:
        """A node's value is the operations that it comes from, or a tuple of those."""
        seen: dict[fx.Node, Any] = {}

        def step(node: Any, args: Any) -> Any:
            seen[node] = call(node, args) if node.op == "call_function" else args[0]
            return seen[node]

        def call(node: Any, args: Any) -> Any:
            path, target = join_path(prefix, node.meta["path"]), node.target
            if target is control_kernels.call_component:
                _, owner, label, body, *operands = args
                return walk(body, operands, store.descendant(owner), join_path(prefix, label))
            if target is control_kernels.cond:
                sides = [walk(each, args[4:], store, prefix) for each in args[2:4]]
                return tuple([*pair, args[1]] for pair in zip(*sides, strict=True))
            if target is autograd_kernels.custom_gradient:  # only the forward pass is shown
                return args[2]
            if target is value_kernels.constant:
                shape, dtype = args[1].value.shape, args[1].dtype
                return recorder.add(join_path(path, "Const"), "Const", (), shape, dtype)
            is_pick = target is operator.getitem and isinstance(args[0], tuple)
            sources = _operations(args[0][args[1]] if is_pick else args)
            for inner in blocks_of(node):  # a loop
                sources += _operations(walk(inner, repeat(list(sources)), store, prefix))
            if target in (value_kernels.read_variable, value_kernels.assign_variable):
                variable = store.descendant(args[1]).variable(args[2])
                sources.insert(0, recorder.variable(names.get(id(variable), args[2]), variable))
            if "op" not in node.meta:  # sizes and tuples only pass on where they come from
                return sources
            kind, shape, dtype = node.meta["op"], node.meta["shape"], node.meta["dtype"].torch
            operation = recorder.add(path, kind, _operations(sources), shape, dtype)
            operation.control_inputs = _operations([seen[each] for each in node.meta["after"]])
            return operation

        return block.walk(chain([None], inputs), step)

    fed = [
        recorder.add(x.name, "Placeholder", (), x.shape, x.dtype) for x in network.input_templates
    ]
    walk(module.template.run.block, chain(fed, repeat(None)), module, "")
    for name, variable in network.vars.items():  # those that no operation reads
        recorder.variable(name, variable)
    return recorder.operations


def _operations(values: Any) -> list[Operation]:
    return list(dict.fromkeys(each for each in leaves(values) if isinstance(each, Operation)))
