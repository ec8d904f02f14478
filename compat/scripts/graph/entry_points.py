"""Where an op that a program calls is computed: in its operands' graph, or at once on torch."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from torchtfutil.compat.ir import supervisor
from torchtfutil.compat.ir.shapes import UnknownRank
from torchtfutil.compat.scripts.absent_names import refuse_lacking
from torchtfutil.compat.scripts.graph import late_axes, op_names, torch_calls, unknown_ranks
from torchtfutil.compat.scripts.graph.torch_calls import ARGUMENTS
from torchtfutil.compat.trace import Tensor, tracer


def entry_point(function: Callable[..., Any], operator: str = "") -> Callable[..., Any]:
    named = op_names.naming(function, operator)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if supervisor.current() is not supervisor.PROGRAM:
            return function(*args, **kwargs)
        given = list(ARGUMENTS.leaves((args, kwargs)))
        refuse_lacking(given)
        home = next((x.home for x in given if isinstance(x, Tensor) and x.home), None)
        with tracer.tracing(home or tracer.active()):
            if any(isinstance(each, torch.Tensor) for each in given):
                return torch_calls.at_once(function, args, kwargs)
            return named(functools.partial(_traced, function), args, kwargs)

    return call


def _traced(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except UnknownRank:
        if (result := unknown_ranks.postponed(function, args, kwargs)) is None:
            raise
        return result
    except supervisor.Unsupported as error:
        result = late_axes.postponed(function, args, kwargs, error.needed) if error.needed else None
        if result is None:
            raise
        return result
