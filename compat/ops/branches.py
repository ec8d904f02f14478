"""Branches and custom gradients, which are traced into graphs of their own."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import fx

from torchtfutil.compat.ir import dtypes, supervisor
from torchtfutil.compat.ir.blocks import Block
from torchtfutil.compat.kernels import autograd_kernels, control_kernels
from torchtfutil.compat.ops import arithmetic, creation, gradients, tensor_arrays, types
from torchtfutil.compat.ops.nests import flatten, pack
from torchtfutil.compat.ops.registry import either, relay, tf
from torchtfutil.compat.ops.tensor_arrays import Carried, as_carried, node_of
from torchtfutil.compat.trace import CONTEXT, Operation, Tensor, convert, tracer
from torchtfutil.compat.trace.block_builder import BlockBuilder
from torchtfutil.state.collection_store import GraphKeys

# A gradient function may name its own function as the next gradient, so tracing must stop.
_HIGHEST_CUSTOM_DERIVATIVE = 2


def trace_blocks(
    functions: Sequence[Callable[[], list[Carried]]],
) -> tuple[list[Block], list[fx.Node], list[list[Carried]]]:
    """A graph for each function, what all of them capture, and the results of each.

    A graph takes the inputs that its function makes first, and then the captured values.
    """
    trace = tracer.current()
    builders, results, nodes = [BlockBuilder(trace.block) for _ in functions], [], []
    for function, builder in zip(functions, builders, strict=True):
        with trace.changed(block=builder, after=()):
            results.append(function())
            nodes.append([node_of(x) for x in results[-1]])
    captured = list({outer: None for builder in builders for outer in builder.captures})
    pairs = zip(builders, nodes, strict=True)
    blocks = [builder.as_inner_block(each, captured) for builder, each in pairs]
    return blocks, captured, results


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
    trace, pred, structures = tracer.current(), convert(pred, dtypes.bool_), []

    def branch(function: Callable[[], Any]) -> list[Carried]:
        # In a network, each branch numbers its scopes from the same start, so that layers keep
        # their usual names. A program's names must be unique, since it finds tensors by them.
        with trace.changed(names=trace.names if trace.is_program else trace.names.copy()):
            structures.append(relay(function))
            return [as_carried(leaf) for leaf in flatten(structures[-1])]

    functions = either(true_fn, fn1), either(false_fn, fn2)
    blocks, operands, results = trace_blocks([partial(branch, each) for each in functions])
    if [x.dtype for x in results[0]] != [y.dtype for y in results[1]]:
        raise ValueError("the branches of tf.cond differ in the number or type of their results")
    node = trace.call(control_kernels.cond, CONTEXT, pred, *blocks, *operands)
    kinds = list(map(tensor_arrays.either_of, *results))
    merged = pack(structures[-1], tensor_arrays.block_results("Merge", node, kinds, name))
    is_singleton = isinstance(merged, list | tuple) and len(merged) == 1
    return merged[0] if is_singleton and not strict else merged


@tf("case")
def case(
    pred_fn_pairs: Any,
    default: Any = None,
    exclusive: bool = False,
    strict: bool = False,
    name: str = "case",
) -> Any:
    pairs = list(pred_fn_pairs.items() if isinstance(pred_fn_pairs, dict) else pred_fn_pairs)
    trace, checks = tracer.current(), []
    if pairs and (exclusive or default is None):
        count = arithmetic.add_n([types.cast(pred, dtypes.int32) for pred, _ in pairs])
        least, most = int(default is None), 1 if exclusive else len(pairs)
        fits = arithmetic.equal(arithmetic.clip_by_value(count, least, most), count)
        message = f"between {least} and {most} conditions of tf.case must hold"
        checks.append(trace.call(control_kernels.require, fits, message))
    chosen = pairs.pop()[1] if default is None else default
    for pred, function in reversed(pairs):
        chosen = partial(cond, pred, function, chosen, strict)
    with trace.changed(after=(*trace.after, *checks)):
        return relay(chosen)


@tf("switch_case")
def switch_case(
    branch_index: Any, branch_fns: Any, default: Any = None, name: str = "switch_case"
) -> Any:
    given = list(branch_fns.items() if isinstance(branch_fns, dict) else branch_fns)
    numbered = dict(enumerate(given) if all(map(callable, given)) else given)
    if not numbered or sorted(numbered) != list(range(len(given))):
        raise ValueError("the branches of tf.switch_case must be numbered from 0, without gaps")
    pairs = [(arithmetic.equal(branch_index, key), numbered[key]) for key in sorted(numbered)]
    return case(pairs, pairs.pop()[1] if default is None else default, strict=True)


@tf("custom_gradient")
def custom_gradient(f: Callable[..., Any]) -> Callable[..., Any]:
    def decorated(*args: Any) -> Any:
        trace, inputs = tracer.current(), [convert(each) for each in args]
        start = len(trace.log)
        structure, gradient_function = relay(f, *inputs)
        if any(role == "variable" and x.trainable for _, x, role in trace.log[start:]):  # type: ignore[attr-defined]
            supervisor.unsupported("trainable variables inside tf.custom_gradient")
        outputs = [convert(leaf) for leaf in flatten(structure)]
        if trace.is_program and (weights := _weights_between(inputs, outputs)):
            gradient_function = _with_weights(gradient_function, weights)
            inputs += weights
        gradient, captured = _trace_gradient(gradient_function, outputs, inputs)
        operands = (CONTEXT, gradient, outputs, inputs, captured)
        node = trace.call(autograd_kernels.custom_gradient, *operands)
        kinds = [(y.static_shape, y.dtype) for y in outputs]
        return pack(structure, tracer.as_one_op(tracer.emit_results("IdentityN", node, kinds)))

    return decorated


def _weights_between(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Tensor]:
    """The trainable variables that the function has used besides its arguments."""
    trace = tracer.current()
    ends, stops = ([x.node for x in each if x.node is not None] for each in (outputs, inputs))
    reached = gradients.NestedGraphs(trace).ancestors(ends, stops)
    if not (read := gradients.readers_of(node for node in reached if node not in stops)):
        return []
    known = [
        *trace.ledger.variables.values(),
        *trace.variables_of_networks(GraphKeys.TRAINABLE_VARIABLES),
    ]
    used = [x for x in known if x.trainable and (trace.path_to(x.store), x.local_name) in read]
    return [x for x in dict.fromkeys(used) if x not in set(inputs)]


def _with_weights(function: Callable[..., Any], weights: list[Tensor]) -> Any:
    spec = inspect.getfullargspec(function)
    if not (spec.varkw or "variables" in (*spec.args, *spec.kwonlyargs)):
        raise TypeError(
            f"A function with tf.custom_gradient uses the variable {weights[0].name}, so its "
            "gradient function must take the keyword `variables`."
        )
    return lambda *given: relay(function, *given, variables=list(weights))


def _trace_gradient(
    function: Callable[..., Any], outputs: Sequence[Tensor], inputs: Sequence[Tensor]
) -> tuple[Block | str, list[Any]]:
    """The gradient's graph and what it captures.

    If it cannot be traced, a message takes its place, and is raised only by a backward pass.
    """
    trace = tracer.current()
    if trace.gradient_depth == _HIGHEST_CUSTOM_DERIVATIVE:
        return "A third derivative through nested tf.custom_gradient is not supported.", []
    builder, depth = BlockBuilder(trace.block), trace.gradient_depth + 1
    changes = {"block": builder, "after": (), "log": [], "gradient_depth": depth}
    with supervisor.postponing_failure() as failures, trace.changed(**changes):
        given = [trace.input("gradient", y.static_shape, y.dtype) for y in outputs]
        pairs = zip(flatten(relay(function, *given)), inputs, strict=True)
        nodes = [None if g is None else trace.node_of(convert(g, x.dtype)) for g, x in pairs]
    if failures:  # also if the trace carried on past something unsupported
        network = trace.store.network_name or "the program"
        return f"A custom gradient of {network} cannot be built: {failures[0]}", []
    captured = list(builder.captures)
    return builder.as_inner_block(nodes, captured), captured


@tf("no_op")
def no_op(name: str | None = None) -> Operation:
    return group(name=name)


@tf("group")
def group(*inputs: Any, name: str | None = None) -> Operation:
    trace = tracer.current()
    leaves = [leaf for leaf in flatten(inputs) if leaf is not None]
    if not all(isinstance(leaf, Tensor) for leaf in leaves):
        raise TypeError("tf.group takes tensors and operations")
    nodes = [leaf.node for leaf in leaves if leaf.node is not None]
    with trace.changed(after=(*trace.after, *nodes)):
        done = creation.ones([], dtypes.bool_, name)
    if done.node is not None:
        done.node.meta["type"] = "NoOp"
    return done.op


@tf("tuple")
def tuple_(tensors: Any, name: str | None = None, control_inputs: Any = None) -> list[Any]:
    trace, values = tracer.current(), [None if x is None else convert(x) for x in tensors]
    gate = group([x for x in (*values, *(control_inputs or ())) if x is not None])
    nodes = [trace.node_of(gate)]
    return [None if x is None else types.identity_after(nodes, x) for x in values]
