"""TensorFlow's functions on torch tensors. A call is traced as a branch is, and then run."""

import functools
import inspect
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from torchtfutil.base.arrays import to_numpy
from torchtfutil.base.draws import seeded
from torchtfutil.base.errors import Error
from torchtfutil.base.names import UniqueNames
from torchtfutil.base.structures import Walker
from torchtfutil.compat.ir import dtypes, supervisor
from torchtfutil.compat.ir.blocks import Block, Context, Held, StepFailure, blocks_of, recorded
from torchtfutil.compat.ir.fx_nodes import Unfed, needed_for
from torchtfutil.compat.ops import gradients, random_draws
from torchtfutil.compat.runtime import plans, run_order
from torchtfutil.compat.runtime.gpu_gaps import bridged
from torchtfutil.compat.scripts.graph import tf_errors
from torchtfutil.compat.scripts.graph.program_graph import Graph, default_graph
from torchtfutil.compat.scripts.graph.session_state import SessionState, new_generator
from torchtfutil.compat.trace import Operation, Tensor, Variable, convert, tracer
from torchtfutil.compat.trace.block_builder import BlockBuilder
from torchtfutil.state.session import get_default_session

ARGUMENTS = Walker((list, tuple, dict))
_MAX_TRACES = 32  # of one function
_MAX_SIZES = 64  # elements of an integer tensor that may be a shape or an axis


@dataclass
class Traced:
    """One call. The block takes `inputs`, and then the values of `outer`."""

    block: Block
    result: Any  # with symbolic tensors
    inputs: list[torch.Tensor]  # the arguments, and then those that the function found by itself
    outer: list[fx.Node]  # of the program's graph
    variables: list[Variable]  # that it has made

    def packed(self, values: Any) -> Any:
        def value(x: Any) -> Any:
            found = next(supply) if isinstance(x, Tensor) else x
            return None if isinstance(x, Operation) else found

        supply = iter(values)
        return ARGUMENTS.map(value, self.result)


def trace_call(graph: Graph, function: Callable[..., Any], args: Any, kwargs: Any) -> Traced:
    """It leaves no operation, name or collected tensor in the graph."""
    trace, inputs = graph.trace, list[torch.Tensor]()
    builder, ledger = BlockBuilder(trace.block), trace.ledger
    known = len(ledger.variables)

    def lift(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        inputs.append(value)
        with trace.changed(block=builder):
            return trace.input("argument", tuple(value.shape), dtypes.as_dtype(value.dtype))

    ledger = replace(ledger, collections={k: [*v] for k, v in ledger.collections.items()})
    changes = {"block": builder, "after": (), "names": UniqueNames(), "ledger": ledger}
    with graph.lock, graph.as_default(), trace.changed(**changes, lift=lift, may_grow=True):
        args, kwargs = ARGUMENTS.map(lift, (args, kwargs))
        result = ARGUMENTS.map(lift, function(*args, **kwargs))
        nodes = [trace.node_of(x) for x in ARGUMENTS.leaves(result) if isinstance(x, Tensor)]
    outer, made = list(builder.captures), list(ledger.variables.values())[known:]
    if weights := [each.name for each in made if each.trainable]:
        raise Error(
            f"A function on torch tensors has made the weight {weights[0]}, which no optimizer of "
            "torch's could reach. Make a torchtfutil.Network of the function instead."
        )
    return Traced(builder.as_inner_block(nodes, outer), result, inputs, outer, made)


def at_once(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """One op, of which some operand is a torch tensor."""
    if lift := tracer.current().lift:  # a larger call is being traced
        args, kwargs = ARGUMENTS.map(lift, (args, kwargs))
        return function(*args, **kwargs)
    if inspect.unwrap(function) is gradients.gradients:
        return _gradients(*args, **kwargs)
    given = [x for x in ARGUMENTS.leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    graph = default_graph()
    traced = trace_call(graph, function, *ARGUMENTS.map(_as_sizes, (args, kwargs)))
    context = _context(graph, traced, given[0].device)
    values = _walk(traced.block, context, *traced.inputs, *_outer_values(traced, context))
    return traced.packed(values)


def _as_sizes(x: Any) -> Any:
    """What `tf.shape` has given must serve as a shape or an axis again."""
    is_integer = isinstance(x, torch.Tensor) and x.dtype in (torch.int32, torch.int64)
    return convert(to_numpy(x)) if is_integer and x.ndim < 2 and x.numel() <= _MAX_SIZES else x


def as_torch(function: Callable[..., Any]) -> Callable[..., Any]:
    traces: dict[Hashable, Traced] = {}

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        graph, leaves = default_graph(), list(ARGUMENTS.leaves((args, kwargs)))
        given = [x for x in leaves if isinstance(x, torch.Tensor)]
        key = graph, repr(ARGUMENTS.map(lambda _: 0, (args, kwargs))), *map(_kind, leaves)
        traced = traces.pop(key, None) or trace_call(graph, function, args, kwargs)
        device = given[0].device if given else get_default_session().device
        context, found = _context(graph, traced, device), traced.inputs[len(given) :]
        # What torch has computed for the function may be another value at the next call.
        if not found:
            traces[key] = replace(traced, inputs=[])
        elif traced.variables:
            raise Error(
                f"{traced.variables[0].name} would start anew at each call, because the function "
                "uses torch tensors other than its arguments. Pass those as arguments."
            )
        if len(traces) > _MAX_TRACES:
            del traces[next(iter(traces))]
        inputs = [*given, *found, *_outer_values(traced, context)]
        try:
            return traced.packed(plans.run(traced.block, context, *inputs, may_repeat=False))
        except StepFailure as failure:
            raise tf_errors.for_failure(failure) from failure.cause

    return call


def _kind(x: Any) -> Hashable:
    if isinstance(x, torch.Tensor):
        return x.shape, x.dtype
    if hasattr(x, "tobytes"):
        return x.shape, x.dtype, x.tobytes()
    return (type(x), x) if isinstance(x, Hashable) else object()


def _context(graph: Graph, traced: Traced, device: torch.device) -> Context:
    session: Any = get_default_session()
    if getattr(session, "graph", None) is graph:
        state = session.state
    else:
        if "_state" not in vars(graph):
            vars(graph)["_state"] = SessionState(graph.trace.store, device)
        state = vars(graph)["_state"]
    context = Context(state, device)
    for variable in traced.variables:
        if not state.is_initialized(variable) and variable.start_op is not None:
            _computed([variable.start_op.node], context)
    return context


def _outer_values(traced: Traced, context: Context) -> Any:
    return _computed(traced.outer, context) if traced.outer else ()


def _computed(nodes: Any, context: Context) -> Any:
    """Tensors of the program's graph that have met torch's. A random one keeps its first draw."""
    for node in sorted(needed_for(nodes)):
        if isinstance(node.meta.get("value"), Held):
            supervisor.unsupported("an iterator's or a py_func's tensor together with torch's")
        if "seed" not in node.meta and (node.meta.get("stateful") or any(blocks_of(node))):
            node.meta["seed"] = int(torch.randint(2**62, ()))
    try:
        block = default_graph().trace.block.extract(nodes)
    except Unfed as error:
        raise Error(
            f"A torch tensor has met one that depends on the placeholder {error.node.meta['path']}"
            ". Use arrays in a graph: pass tensor.detach().numpy()."
        ) from None
    run_order.arrange(block.graph)
    return _walk(block, context)


def _walk(block: Block, context: Context, *inputs: Any) -> Any:
    """For a block that runs once, which is not worth generating code for."""

    def step(node: Any, args: Any) -> Any:
        if node.op != "call_function":
            return args[0]
        if node.target is random_draws.generator:
            return new_generator(args[1], context.device)
        if "seed" not in node.meta:
            return node.target(*args)
        with seeded(node.meta["seed"], context.device):
            return node.target(*args)

    if block.must_record(context):
        return recorded(block, functools.partial(_walk, block), context, *inputs)
    return bridged(block, context).walk([context, *inputs], step)


def _gradients(ys: Any, xs: Any, grad_ys: Any = None, name: Any = None, **options: Any) -> Any:
    """The operations between them have run already, so only autograd knows the way."""
    if options.get("stop_gradients") is not None:
        supervisor.unsupported("stop_gradients on torch tensors")
    ends, starts = (list(ARGUMENTS.leaves(each)) for each in (ys, xs))
    starts = [x.store.variable(x.local_name) if isinstance(x, Variable) else x for x in starts]
    if not all(isinstance(x, torch.Tensor) and x.requires_grad for x in (*ends, *starts)):
        raise Error(
            "On torch tensors, tf.gradients needs autograd's record. Call requires_grad_() on "
            "what it differentiates by, or wrap the function in torchtfutil.compat.as_torch."
        )
    weights = [None] * len(ends) if grad_ys is None else ARGUMENTS.leaves(grad_ys)
    pairs = zip(ends, weights, strict=True)
    seeds = [torch.ones_like(y) * (1 if weight is None else weight) for y, weight in pairs]
    fills = options.get("unconnected_gradients") == "zero"
    found = torch.autograd.grad(ends, starts, seeds, True, True, True, True, False, fills)
    return list(found)
