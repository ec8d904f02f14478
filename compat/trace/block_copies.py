"""Copying a network's finished graph into the graph that is being traced."""

import operator
from collections.abc import Sequence
from typing import Any

from torch import fx

from torchtfutil.base.names import join_path
from torchtfutil.base.structures import TUPLES
from torchtfutil.compat.ir.blocks import Block, GraphStore, nodes_within
from torchtfutil.compat.ir.fx_nodes import arguments, attribute_of, whole_copy
from torchtfutil.compat.ir.kernel import kernel_of
from torchtfutil.compat.kernels import control_kernels, summary_kernels
from torchtfutil.compat.trace import tracer
from torchtfutil.compat.trace.block_builder import Tape
from torchtfutil.compat.trace.tensor import Operation, Tensor

_KEPT = ("shape", "dtype", "op", "observable", "stateful", "line", "from_data", "is_watched")


def inline(
    block: Block, store: GraphStore, label: str, inputs: Sequence[Tensor], results: Sequence[Tensor]
) -> list[Tensor]:
    """The block's results, over the variables of `store`. `results` are those of its own trace."""
    trace = tracer.current()
    nodes = _copy(block, store, label, [trace.node_of(x) for x in inputs])
    found = []
    for like, node in zip(results, nodes, strict=True):
        path = join_path(label, like.node.meta["path"] if like.node else "output")
        x = trace.tensor(path, like.static_shape, like.dtype, node)
        found.append(x.op if isinstance(like, Operation) else x)
    return found


def _copy(block: Block, store: GraphStore, label: str, inputs: Sequence[Any]) -> Any:
    trace, copies = tracer.current(), dict[fx.Node, Any]()

    def step(node: fx.Node, args: Any) -> Any:
        if node.op != "call_function":
            copies[node] = args[0]
            return args[0]
        waited = TUPLES.leaves([copies[each] for each in node.meta["after"]])
        with trace.changed(after=(*trace.after, *waited)):
            copies[node] = call(node, args)
        return copies[node]

    def call(node: Any, args: Any) -> Any:
        if node.target is operator.getitem and isinstance(args[0], list | tuple):
            return args[0][args[1]]
        if node.target is control_kernels.call_component:
            return _copy(args[3], store.descendant(args[1]), join_path(label, args[2]), args[4:])
        args = [_rebased(x, store) if isinstance(x, Block) else x for x in args]
        if kernel_of(node).uses_variables:
            args[1] = trace.path_to(store.descendant(args[1]))
        copy = trace.call(node.target, *args, path=join_path(label, node.meta["path"]))
        copy.meta |= {key: node.meta[key] for key in _KEPT if key in node.meta}
        if "tape" in node.meta:  # what it watches is marked in the block already
            copy.meta["tape"] = Tape(set(), set())
        if node.target is summary_kernels.record and not trace.is_program:
            trace.block.summaries.append(copy)
        if node.meta.get("observable"):  # so that a program finds it by its name
            trace.tensor(copy.meta["path"], node.meta["shape"], node.meta["dtype"], copy)
        return copy

    return block.walk([tracer.CONTEXT, *inputs], step)


def _rebased(block: Block, store: GraphStore) -> Block:
    """A branch, loop or gradient that finds its variables from the store of the current trace."""
    if not any(kernel_of(node).uses_variables for _, node in nodes_within(block.graph)):
        return block
    graph = whole_copy(block.graph)
    for node in graph.nodes:
        if kernel_of(node).uses_variables:
            context, path, *rest = arguments(node)
            path = tracer.current().path_to(store.descendant(path))
            node.args = (context, path, *rest)
            if "component" in node.meta:
                node.meta["component"] = path
        is_component = any("component" in user.meta for user in node.users)  # with its own store
        if node.op == "get_attr" and isinstance(attribute_of(node), Block) and not is_component:
            node.meta["value"] = _rebased(attribute_of(node), store)
    return Block(graph)
