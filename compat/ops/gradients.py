"""`tf.gradients`, by running autograd over the part of the graph that lies between its arguments.

Nothing is computed twice, so random numbers and assignments are those of the forward pass.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from torchtfutil.compat.ir import supervisor
from torchtfutil.compat.ir.blocks import Block
from torchtfutil.compat.kernels import autograd_kernels, kernels
from torchtfutil.compat.ops import arithmetic, creation
from torchtfutil.compat.ops.registry import tf
from torchtfutil.compat.trace import tracer
from torchtfutil.compat.trace.conversion import convert
from torchtfutil.compat.trace.tensor import Tensor, Variable
from torchtfutil.compat.trace.tracer import BlockBuilder, Trace

tf("UnconnectedGradients.NONE")("none")
tf("UnconnectedGradients.ZERO")("zero")

_WITHOUT_GRADIENT = (
    kernels.size_of,
    kernels.unpack_sizes,
    kernels.assign_variable,
    torch.detach,
    len,
)


@tf("gradients")
def gradients(
    ys: Any,
    xs: Any,
    grad_ys: Any = None,
    name: str = "gradients",
    colocate_gradients_with_ops: bool = False,
    gate_gradients: bool = False,
    aggregation_method: Any = None,
    stop_gradients: Any = None,
    unconnected_gradients: str = "none",
) -> list[Tensor | None]:
    if unconnected_gradients not in ("none", "zero"):
        raise ValueError("unconnected_gradients must be 'none' or 'zero'")
    trace, ys, xs = tracer.current(), [convert(y) for y in _listed(ys)], _listed(xs)
    given = [None] * len(ys) if grad_ys is None else _listed(grad_ys)
    seeds = [_seed(y, seed) for y, seed in zip(ys, given, strict=True)]
    ends = [trace.node_of(y) for y in ys]
    web = _Web(trace)
    stops = [node for x in _listed(stop_gradients or ()) for node in web.sources(x, ends)]
    reached = web.ancestors(ends, stops)
    sources = [[node for node in web.sources(x, ends) if node in reached] for x in xs]
    # Two copies of each, so that a tensor can be both stopped and differentiated by.
    gates = [web.watch(web.watch(node)).args[0] for node in stops if node in reached]
    starts = [web.watch(node) for nodes in sources for node in nodes]
    web.record(starts, ends)

    kinds = [(x.static_shape, x.dtype) for x, nodes in zip(xs, sources, strict=True) for _ in nodes]
    node = trace.call(autograd_kernels.gradients, ends, seeds, starts, gates)
    node.meta["stateful"] = True
    parts = iter(tracer.emit_results(name, node, kinds))
    totals = [
        arithmetic.add_n([next(parts) for _ in nodes]) if nodes else None for nodes in sources
    ]
    if unconnected_gradients == "none":
        return totals
    return [creation.zeros_like(x) if g is None else g for x, g in zip(xs, totals, strict=True)]


def _listed(values: Any) -> list[Any]:
    return list(values) if isinstance(values, list | tuple) else [values]


def _seed(y: Tensor, given: Any) -> Tensor:
    if given is None:
        if y.dtype.is_complex:
            raise TypeError("the gradient of a complex tensor needs grad_ys")
        return creation.ones_like(y)
    return creation.zeros_like(y) + convert(given, y.dtype)


class _Web:
    """The graph that is being traced and those around it, joined by what each captures."""

    def __init__(self, trace: Trace) -> None:
        self._trace, self._builders = trace, dict[fx.Graph, BlockBuilder]()
        builder: BlockBuilder | None = trace.block
        while builder is not None:
            self._builders[builder.graph], builder = builder, builder.parent

    def ancestors(self, ends: list[fx.Node], stops: Any = ()) -> dict[fx.Node, list[fx.Node]]:
        """Each node that a gradient reaches from `ends`, with the nodes that it goes on to."""
        builders, found = self._builders.values(), dict[fx.Node, list[fx.Node]]()
        outside = {inner: [outer] for each in builders for outer, inner in each.captures.items()}
        pending = list(ends)
        while pending:
            node = pending.pop()
            dtype = node.meta.get("dtype")
            if node in found or (dtype and not (dtype.is_floating or dtype.is_complex)):
                continue
            supervisor.spend(supervisor.STEPS)
            is_end = node in stops or self._function(node) in _WITHOUT_GRADIENT
            found[node] = [] if is_end else outside.get(node, node.all_input_nodes)
            pending += found[node]
        return found

    def sources(self, x: Any, ends: list[fx.Node]) -> list[fx.Node]:
        """The nodes that yield `x`. A variable has one for each time that it is read."""
        if not isinstance(x, Tensor):
            raise TypeError(f"tf.gradients differentiates by tensors, not by {x!r:.80}")
        if not isinstance(x, Variable):
            if x.value is not None and x.dtype.is_floating:
                supervisor.unsupported("tf.gradients with respect to a constant")
            if x.node is not None:
                self._trace.block.local(x.node)  # fails if it belongs to another branch
            return [] if x.node is None else [x.node]
        nodes, path = self.ancestors(ends), self._trace.path_to(x.store)
        blocks = (self._attribute(node) for node in nodes if node.op == "get_attr")
        if any(_reads(block, x.local_name) for block in blocks):
            supervisor.unsupported("tf.gradients by a variable of a branch, loop or component")
        reads = (node for node in nodes if node.target is kernels.read_variable)
        # A read that was watched before has moved, and its copy now stands in its place.
        return [_outermost(node) for node in reads if node.args[1:] == (path, x.local_name)]

    def watch(self, node: fx.Node) -> fx.Node:
        """Turn `node` into a watched copy of what it yielded, so that all its users follow."""
        builder = self._builders[node.graph]
        with node.graph.inserting_before(node):
            original = node.graph.create_node(node.op, node.target, node.args)
        original.meta = {**node.meta, "observable": False}
        if node.op == "placeholder":
            builder.retire_input(node, original)
        node.op, node.target, node.args = "call_function", autograd_kernels.watch, (original,)
        node.meta["stateful"] = True
        return node

    def record(self, starts: list[fx.Node], ends: list[fx.Node]) -> None:
        """Have autograd record every step from `starts` to `ends`."""
        users: dict[fx.Node, list[fx.Node]] = {}
        for node, inputs in self.ancestors(ends).items():
            for each in inputs:
                users.setdefault(each, []).append(node)
        pending = list(starts)
        while pending:
            node = pending.pop()
            pending += users.pop(node, [])
            if node.op == "call_function" and node.target not in _RECORDING:
                with node.graph.inserting_before(node):
                    function = self._builders[node.graph].attribute(node.target)
                node.target, node.args = autograd_kernels.recorded, (function, *node.args)
                node.meta["stateful"] = True  # so that it is never moved or merged

    def _attribute(self, node: Any) -> Any:
        return self._builders[node.graph].attributes[node.target]

    def _function(self, node: fx.Node) -> Any:
        is_wrapped = node.target is autograd_kernels.recorded
        return self._attribute(node.args[0]) if is_wrapped else node.target


_RECORDING = (autograd_kernels.recorded, autograd_kernels.watch, autograd_kernels.gradients)


def _outermost(read: fx.Node) -> fx.Node:
    copies = [user for user in read.users if user.target is autograd_kernels.watch]
    return _outermost(copies[0]) if copies else read


def _reads(block: Any, name: str) -> bool:
    def nodes(each: Any) -> Iterator[fx.Node]:
        if isinstance(each, Block):
            yield from each.graph.nodes
            for inner in vars(each.attributes).values():
                yield from nodes(inner)

    return any(n.target is kernels.read_variable and n.args[2] == name for n in nodes(block))
