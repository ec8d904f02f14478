"""Operations that call a Python function when they run: iterators, optimizers, `py_func`."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import fx

from torchtfutil.compat.ir import dtypes, shapes
from torchtfutil.compat.ir.blocks import Context, Held
from torchtfutil.compat.ir.kernel import Continuity, Effect, kernel
from torchtfutil.compat.trace import CONTEXT, Operation, Tensor, Variable, tracer


@kernel(effect=Effect.STATE, differentiable=False)
def call_host(context: Context, function: Held, *args: Any) -> Any:
    with torch.no_grad():
        return function.value(context.store, *args)


@kernel(effect=Effect.STATE, differentiable=False, continuity=Continuity.UNBOUNDED)
def call_continuous_host(context: Context, function: Held, *args: Any) -> Any:
    return call_host(context, function, *args)


def host_operation(
    op: str, function: Callable[..., Any], *args: Any, name: str | None = None, **traits: Any
) -> Operation:
    """An operation that calls `function(state, *values)`, where `state` is the `SessionState`.

    `args` are tensors, literals, and lists of those. A value may share memory with a variable or
    with a fed array, so the function must copy what it keeps or changes. `traits` are those of
    `_node`.
    """
    trace = tracer.current()
    path = trace.unique_path(name or op)
    node = _node(op, function, args, path, **traits)
    return trace.tensor(path, (), dtypes.bool_, node).op


def host_tensors(
    op: str,
    function: Callable[..., Any],
    *args: Any,
    results: Sequence[tuple[shapes.Shape, dtypes.DType]],
    name: str | None = None,
    **traits: Any,
) -> list[Tensor]:
    """As `host_operation`, for a function that returns a tuple with a tensor for each result."""
    node = _node(op, function, args, tracer.current().name_scope, **traits)
    return tracer.as_one_op(tracer.emit_results(op, node, results, name))


def _giving_way(function: Callable[..., Any], state: Any, *args: Any) -> Any:
    return state.turn.given_way(function, state, *args)


def _node(
    op: str,
    function: Callable[..., Any],
    args: Sequence[Any],
    path: str,
    reads: Iterable[Variable] = (),
    writes: Iterable[Variable] = (),
    initializes: bool = False,
    is_continuous: bool = False,
) -> fx.Node:
    """`reads` and `writes` are the variables that the function takes from the session's state.

    A run is ordered by those. `is_continuous` says that rounding noise in the arguments does no
    harm, so that the passes may compute them in faster ways.
    """
    trace = tracer.current()
    call = call_continuous_host if is_continuous else call_host
    writes = list(writes)
    held = Held(function if writes else functools.partial(_giving_way, function))
    node = trace.call(call, CONTEXT, held, *args, path=path)
    for key, variables in (("reads", reads), ("writes", writes)):
        node.meta[key] = [(trace.path_to(each.store), each.local_name) for each in variables]
    node.meta.update(op=op, initializes=initializes)
    return node
