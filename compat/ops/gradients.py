"""`tf.gradients`, by running autograd over the part of the graph that lies between its arguments.

Nothing is computed twice, so random numbers and assignments are those of the forward pass.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import fx

from torchtfutil.compat.ir import supervisor
from torchtfutil.compat.ir.blocks import blocks_of, nodes_within
from torchtfutil.compat.ir.kernel import kernel_of
from torchtfutil.compat.kernels import autograd_kernels, value_kernels
from torchtfutil.compat.ops import arithmetic, creation
from torchtfutil.compat.ops.registry import tf
from torchtfutil.compat.trace import Tensor, Variable, convert, tracer
from torchtfutil.compat.trace.block_builder import BlockBuilder, Tape

tf("UnconnectedGradients.NONE")("none")
tf("UnconnectedGradients.ZERO")("zero")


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
    graphs = _NestedGraphs(trace)
    stopped = [] if stop_gradients is None else _listed(stop_gradients)
    stops = [node for x in stopped for node in graphs.sources(x, ends)]
    stops = [each for node in stops for each in node.meta.get("siblings", [node])]
    reached = graphs.ancestors(ends, stops)
    sources = [[node for node in graphs.sources(x, ends) if node in reached] for x in xs]
    gates = [node for node in stops if node in reached]
    starts = [node for nodes in sources for node in nodes]

    kinds = [(x.static_shape, x.dtype) for x, nodes in zip(xs, sources, strict=True) for _ in nodes]
    node = trace.call(autograd_kernels.gradients, ends, seeds, starts, gates)
    node.meta["tape"] = Tape({*starts, *gates}, graphs.between(starts, ends))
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


class _NestedGraphs:
    """The graph that is being traced and those around it, joined by what each captures."""

    def __init__(self, trace: tracer.Trace) -> None:
        self._trace, self._outside = trace, dict[fx.Node, list[fx.Node]]()
        builder: BlockBuilder | None = trace.block
        while builder is not None:
            self._outside |= {inner: [outer] for outer, inner in builder.captures.items()}
            builder = builder.parent

    def ancestors(self, ends: list[fx.Node], stops: Any = ()) -> dict[fx.Node, list[fx.Node]]:
        """Each node that a gradient reaches from `ends`, with the nodes that it goes on to."""
        found, pending = dict[fx.Node, list[fx.Node]](), list(ends)
        while pending:
            node = pending.pop()
            dtype = node.meta.get("dtype")
            if node in found or (dtype and not (dtype.is_floating or dtype.is_complex)):
                continue
            supervisor.spend(supervisor.STEPS)
            is_end = node in stops or not kernel_of(node).differentiable
            found[node] = [] if is_end else self._outside.get(node, node.all_input_nodes)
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
        inner = (
            each for node in nodes for b in blocks_of(node) for _, each in nodes_within(b.graph)
        )
        if any(each.args[2] == x.local_name for each in _reads(inner)):
            supervisor.unsupported("tf.gradients by a variable of a branch, loop or component")
        return [node for node in _reads(nodes) if node.args[1:] == (path, x.local_name)]

    def between(self, starts: list[fx.Node], ends: list[fx.Node]) -> set[fx.Node]:
        """The nodes that are computed from `starts`, and that `ends` are computed from."""
        users: dict[fx.Node, list[fx.Node]] = {}
        for node, inputs in self.ancestors(ends).items():
            for each in inputs:
                users.setdefault(each, []).append(node)
        found, pending = set[fx.Node](), list(starts)
        while pending:
            following = users.pop(pending.pop(), [])
            found.update(following)
            pending += following
        return found


def _reads(nodes: Iterable[fx.Node]) -> Iterator[fx.Node]:
    return (node for node in nodes if node.target is value_kernels.read_variable)
