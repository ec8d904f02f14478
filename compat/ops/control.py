"""Branches and custom gradients, which are traced into graphs of their own."""

from collections.abc import Callable, Sequence
from typing import Any

from torchtfutil.compat.ops import creation
from torchtfutil.compat.ops.registry import either, tf
from torchtfutil.compat.trace import dtypes, graph, kernels, shapes, supervisor
from torchtfutil.compat.trace.conversion import convert
from torchtfutil.compat.trace.graph import CONTEXT, BlockBuilder
from torchtfutil.compat.trace.program import Block
from torchtfutil.compat.trace.tensor import Tensor

# A gradient function may name its own function as the next gradient, so tracing must stop.
_HIGHEST_CUSTOM_DERIVATIVE = 2


@tf("cond")
def cond(
    pred: Any,
    true_fn: Any = None,
    false_fn: Any = None,
    strict: bool = False,
    name: str | None = None,
    fn1: Any = None,
    fn2: Any = None,
) -> Any:
    """Both branches are traced, so both create their variables. Only one runs."""
    trace, pred = graph.current(), convert(pred, dtypes.bool_)
    builders: list[BlockBuilder] = []
    results, nodes = [], []
    for function in (either(true_fn, fn1), either(false_fn, fn2)):
        builder = BlockBuilder(trace.block)
        for outer in builders[0].captures if builders else ():
            builder.local(outer)
        # Each branch numbers its scopes from the same start, so layers keep their usual names.
        with trace.changed(block=builder, after=(), names=trace.names.copy()):
            structure = function()
            results.append([convert(leaf) for leaf in _leaves(structure)])
            nodes.append([trace.node_of(each) for each in results[-1]])
        builders.append(builder)
    operands = list(builders[1].captures)
    for outer in operands:  # both branches take the same operands
        builders[0].local(outer)
    if [x.dtype for x in results[0]] != [y.dtype for y in results[1]]:
        raise ValueError("the branches of tf.cond differ in the number or type of their results")
    blocks = [builder.finish(each) for builder, each in zip(builders, nodes, strict=True)]
    node = trace.call(kernels.cond, CONTEXT, pred, *blocks, *operands)
    pairs = zip(*results, strict=True)
    kinds = [(shapes.common(x.static_shape, y.static_shape), x.dtype) for x, y in pairs]
    merged = _rebuilt(structure, graph.emit_results("Merge", node, kinds, name))
    is_singleton = isinstance(merged, list | tuple) and len(merged) == 1
    return merged[0] if is_singleton and not strict else merged


@tf("custom_gradient")
def custom_gradient(f: Callable[..., Any]) -> Callable[..., Any]:
    def decorated(*args: Any) -> Any:
        trace, inputs = graph.current(), [convert(each) for each in args]
        start = len(trace.log)
        structure, gradient_function = f(*inputs)
        if any(role == "variable" and x.trainable for _, x, role in trace.log[start:]):  # type: ignore[attr-defined]
            supervisor.unsupported("trainable variables inside tf.custom_gradient")
        outputs = [convert(leaf) for leaf in _leaves(structure)]
        gradient, captured = _trace_gradient(gradient_function, outputs, inputs)
        node = trace.call(kernels.custom_gradient, CONTEXT, gradient, outputs, inputs, captured)
        kinds = [(y.static_shape, y.dtype) for y in outputs]
        return _rebuilt(structure, graph.emit_results("IdentityN", node, kinds))

    return decorated


def _trace_gradient(
    function: Callable[..., Any], outputs: Sequence[Tensor], inputs: Sequence[Tensor]
) -> tuple[Block | str, list[Any]]:
    """The graph and what it captures; or the message for when the gradient is asked for."""
    trace = graph.current()
    if trace.gradient_depth == _HIGHEST_CUSTOM_DERIVATIVE:
        return "A third derivative through nested tf.custom_gradient is not supported.", []
    builder, depth = BlockBuilder(trace.block), trace.gradient_depth + 1
    changes = {"block": builder, "after": (), "log": [], "gradient_depth": depth}
    with supervisor.postponing_failure() as failures, trace.changed(**changes):
        results = function(*(trace.input("gradient", y.static_shape, y.dtype) for y in outputs))
        pairs = zip(_leaves(results), inputs, strict=True)
        nodes = [None if g is None else trace.node_of(convert(g, x.dtype)) for g, x in pairs]
        return builder.finish(nodes), list(builder.captures)
    return f"A custom gradient of {trace.store.network_name} cannot be built: {failures[0]}", []


@tf("no_op")
def no_op(name: str | None = None) -> Tensor:
    return group(name=name)


@tf("group")
def group(*inputs: Any, name: str | None = None) -> Tensor:
    """An operation is a tensor here, whose value means nothing."""
    trace = graph.current()
    nodes = [leaf.node for leaf in _leaves(inputs) if leaf.node is not None]
    with trace.changed(after=(*trace.after, *nodes)):
        return creation.ones([], dtypes.bool_, name)


def _leaves(structure: Any) -> list[Any]:
    if isinstance(structure, dict):
        return _leaves([structure[key] for key in sorted(structure)])
    if isinstance(structure, list | tuple):
        return [leaf for each in structure for leaf in _leaves(each)]
    return [structure]


def _rebuilt(structure: Any, leaves: list[Tensor]) -> Any:
    """Empties `leaves` into the form of `structure`."""
    if isinstance(structure, dict):
        return {key: _rebuilt(structure[key], leaves) for key in sorted(structure)}
    if isinstance(structure, list | tuple):
        parts = [_rebuilt(each, leaves) for each in structure]
        return parts if isinstance(structure, list) else tuple(parts)
    return leaves.pop(0)
