"""`tf.gradients`, by running autograd over the part of the graph that lies between its arguments.

Nothing is computed twice, so random numbers and assignments are those of the forward pass.
"""

import operator
from collections.abc import Iterable, ValuesView
from typing import Any

import torch
from torch import fx

from torchtfutil.compat.ir import supervisor
from torchtfutil.compat.ir.blocks import VariableName, accessed
from torchtfutil.compat.ir.fx_nodes import arguments, calls
from torchtfutil.compat.ir.kernel import kernel_of
from torchtfutil.compat.kernels import autograd_kernels, math_kernels, shape_kernels, value_kernels
from torchtfutil.compat.ops import arrangement, creation, types
from torchtfutil.compat.ops.registry import member, tf
from torchtfutil.compat.trace import CONTEXT, Tensor, Variable, convert, tracer
from torchtfutil.compat.trace.block_builder import BlockBuilder, Tape

_ROUNDING = torch.round, torch.floor, torch.ceil  # for which TensorFlow gives None, not zeros
_LINEAR = (
    *(torch.add, torch.sub, torch.neg, torch.sum, math_kernels.mean, operator.getitem),
    *(shape_kernels.reshape, value_kernels.identity, value_kernels.cast),
)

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
    trace, ys, xs = tracer.current(), [convert(y) for y in listed(ys)], listed(xs)
    given = [None] * len(ys) if grad_ys is None else listed(grad_ys)
    seeds = [_seed(y, seed) for y, seed in zip(ys, given, strict=True)]
    ends = [trace.node_of(y) for y in ys]
    graphs = NestedGraphs(trace)
    stopped = [] if stop_gradients is None else listed(stop_gradients)
    stops = [node for node in map(graphs.source, stopped) if node]
    stops = [each for node in stops for each in node.meta.get("siblings", [node])]
    reached = graphs.ancestors(ends, stops)
    readers, gates = readers_of(reached), [node for node in stops if node in reached]

    starts: dict[Tensor, fx.Node] = {}  # for those of `xs` that the gradient reaches
    watched, origins = set(gates), list[fx.Node]()
    for x in xs:
        if (node := graphs.source(x)) in reached:
            starts[x] = node
            watched.add(node)
            origins.append(node)
        elif isinstance(x, Variable) and (x.dtype.is_floating or x.dtype.is_complex):
            key = trace.path_to(x.store), x.local_name
            if key in readers:
                starts[x] = trace.call(value_kernels.watched_variable, CONTEXT, *key)
                starts[x].meta["is_watched"] = True
                origins += readers[key]

    node = trace.call(autograd_kernels.gradients, ends, seeds, [*starts.values()], gates)
    node.meta["tape"] = Tape(watched, _between(reached, origins))
    results = tracer.emit_results(name, node, [(x.static_shape, x.dtype) for x in starts])
    # A CPU stores a float16 variable as that, and computes with it in float32.
    found = {
        x: types.retyped(g, x.dtype) if isinstance(x, Variable) and x.dtype.size < 4 else g
        for x, g in zip(starts, results, strict=True)
    }
    totals = [found.get(x) for x in xs]
    if unconnected_gradients == "none":
        return totals
    return [creation.zeros_like(x) if g is None else g for x, g in zip(xs, totals, strict=True)]


@tf("hessians")
def hessians(ys: Any, xs: Any, name: str = "hessians", *args: Any, **hints: Any) -> list[Tensor]:
    def of(x: Tensor, slope: Tensor | None) -> Tensor:
        if slope is None:
            raise ValueError(f"tf.hessians: nothing in ys depends on {x.name}")
        flat, sizes = arrangement.reshape(slope, [-1]), arrangement.shape_of(x)

        def row(index: Tensor) -> Any:
            return gradients(flat[index], x, unconnected_gradients="zero")[0]

        rows = member("map_fn")(row, creation.range_(member("size")(x)), x.dtype)
        return arrangement.reshape(rows, member("concat")([sizes, sizes], 0), name)

    return [of(*pair) for pair in zip(listed(xs), gradients(ys, xs), strict=True)]


def listed(values: Any) -> list[Any]:
    return list(values) if isinstance(values, list | tuple | ValuesView) else [values]


def _seed(y: Tensor, given: Any) -> Tensor | None:
    if given is None and y.dtype.is_complex:
        raise TypeError("the gradient of a complex tensor needs grad_ys")
    return None if given is None else convert(given, y.dtype)


class NestedGraphs:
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
            is_end = node in stops or not kernel_of(node).differentiable or calls(node, *_ROUNDING)
            found[node] = [] if is_end else self._operands(node)
            pending += found[node]
        return found

    def _operands(self, node: fx.Node) -> list[fx.Node]:
        """A gradient does not depend on what is only added at the end, such as the last bias."""
        if not calls(node, autograd_kernels.gradients):
            return self._outside.get(node, node.all_input_nodes)
        ends, seeds, *_ = arguments(node)
        found, pending, seen = [x for x in seeds if x is not None], list(ends), set[fx.Node]()
        while pending:
            if (each := pending.pop()) in seen or calls(each, value_kernels.read_variable):
                continue
            supervisor.spend(supervisor.STEPS)
            seen.add(each)
            if each in self._outside or calls(each, *_LINEAR):
                pending += self._outside.get(each, each.all_input_nodes)
            else:
                found.append(each)
        return found

    def source(self, x: Any) -> Any:
        """The node that yields `x`. A variable has none, since each use reads it anew."""
        if not isinstance(x, Tensor):
            raise TypeError(f"tf.gradients differentiates by tensors, not by {x!r:.80}")
        if x.constant is not None and x.dtype.is_floating:
            supervisor.unsupported("tf.gradients with respect to a constant")
        if x.node is not None:
            self._trace.block.local(x.node)  # fails if it belongs to another branch
        return x.node


def readers_of(nodes: Iterable[fx.Node]) -> dict[VariableName, list[fx.Node]]:
    """For each variable, the nodes that read it: by themselves, or in a block that they call."""
    found: dict[VariableName, list[fx.Node]] = {}
    for node in nodes:
        for name in accessed(node, value_kernels.read_variable, "reads"):
            found.setdefault(name, []).append(node)
    return found


def _between(reached: dict[fx.Node, list[fx.Node]], starts: list[fx.Node]) -> set[fx.Node]:
    """Those of the nodes that are computed from `starts`."""
    users: dict[fx.Node, list[fx.Node]] = {}
    for node, inputs in reached.items():
        for each in inputs:
            users.setdefault(each, []).append(node)
    found, pending = set[fx.Node](), list(starts)
    while pending:
        following = users.pop(pending.pop(), [])
        found.update(following)
        pending += following
    return found
