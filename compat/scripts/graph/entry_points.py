"""Where an op that a program calls is computed: in its operands' graph, or at once on torch."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from torchtfutil.base.structures import Walker
from torchtfutil.compat.ir import dtypes, supervisor
from torchtfutil.compat.ir.blocks import Context
from torchtfutil.compat.runtime.compiler import compile
from torchtfutil.compat.scripts.graph.program_graph import Graph
from torchtfutil.compat.trace import Tensor, tracer

_ARGUMENTS = Walker((list, tuple, dict))


def entry_point(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if supervisor.current() is not supervisor.PROGRAM:
            return function(*args, **kwargs)
        given = list(_ARGUMENTS.leaves((args, kwargs)))
        if any(isinstance(each, torch.Tensor) for each in given):
            return _at_once(function, args, kwargs)
        home = next((x.home for x in given if isinstance(x, Tensor) and x.home), None)
        with tracer.tracing(home or tracer.active()):
            return function(*args, **kwargs)

    return call


def _at_once(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    trace, inputs = Graph().trace, dict[Tensor, torch.Tensor]()

    def symbolic(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        x = trace.input("argument", tuple(value.shape), dtypes.as_dtype(value.dtype))
        inputs[x] = value
        return x

    with tracer.tracing(trace):
        args, kwargs = _ARGUMENTS.map(symbolic, (args, kwargs))
        result = function(*args, **kwargs)
        outputs = [each for each in _ARGUMENTS.leaves(result) if isinstance(each, Tensor)]
        block = compile(trace, outputs, list(inputs)).block
    device = next(iter(inputs.values())).device
    values = iter(block(Context(trace.store, device), *inputs.values()))
    return _ARGUMENTS.map(lambda x: next(values) if isinstance(x, Tensor) else x, result)
