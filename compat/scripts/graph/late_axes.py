"""An op whose axis or permutation is computed is traced when it runs, for that value."""

import functools
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from torchtfutil.base.errors import Error
from torchtfutil.compat.ir.blocks import Block, Context, Held
from torchtfutil.compat.ir.kernel import kernel
from torchtfutil.compat.runtime.compiler import compile
from torchtfutil.compat.scripts.graph.program_graph import Graph
from torchtfutil.compat.scripts.graph.torch_calls import ARGUMENTS
from torchtfutil.compat.trace import CONTEXT, Tensor, convert, tracer


@kernel()
def call_for_values(context: Context, block_for: Held, axes: Any, *operands: torch.Tensor) -> Any:
    values = tuple((tuple(x.shape), tuple(x.reshape(-1).tolist())) for x in axes)
    return block_for.value(values, tuple(x.ndim for x in operands))(context, *operands)


def postponed(function: Callable[..., Any], args: Any, kwargs: Any, axes: Sequence[Tensor]) -> Any:
    """The op's result, of unknown rank, or `None` if it is more than a function of its operands.

    `axes` are the tensors whose values the op has asked for.
    """
    leaves = list(ARGUMENTS.leaves((args, kwargs)))
    given = dict.fromkeys(x for x in leaves if isinstance(x, Tensor))
    operands = [x for x in given if x not in axes and tracer.static_value(x) is None]
    if not all(x in given for x in axes) or any(
        callable(x) and not isinstance(x, type) for x in leaves
    ):
        return None

    def traced(values: Any, dims: Any) -> tuple[Any, Block, list[Tensor]]:
        with Graph().as_default() as graph:
            inputs = [
                graph.trace.input("x", s, x.dtype) for x, s in zip(operands, dims, strict=True)
            ]
            standing = dict(zip(operands, inputs, strict=True))
            for x, (shape, flat) in zip(axes, values, strict=True):
                standing[x] = convert(np.reshape(flat, shape), x.dtype)
            for x in given.keys() - standing.keys():
                standing[x] = Tensor(x.static_shape, x.dtype, constant=tracer.static_value(x))
            own = ARGUMENTS.map(
                lambda x: standing[x] if isinstance(x, Tensor) else x, (args, kwargs)
            )
            result = function(*own[0], **own[1])
            outputs = list(ARGUMENTS.leaves(result))
            block = compile(graph.trace, outputs, inputs).block
        if graph.trace.ledger.variables or any(x.meta.get("stateful") for x in block.graph.nodes):
            raise ValueError("it has effects")
        return result, block, outputs

    @functools.lru_cache(maxsize=64)
    def block_for(values: Any, ranks: Any) -> Block:
        pairs = zip(operands, ranks, strict=True)
        return traced(values, [x.static_shape or (None,) * rank for x, rank in pairs])[1]

    for first in range(6):  # any value that the op takes tells the number and types of its results
        with suppress(Error, ValueError, TypeError, IndexError):
            sizes = [tuple(size or 1 for size in x.static_shape or ()) for x in axes]
            counts = iter(range(first, first + 64))
            values = [(s, [next(counts) for _ in np.ndindex(s)]) for s in sizes]
            result, _, outputs = traced(values, [x.static_shape for x in operands])
            break
    else:
        return None
    node = tracer.current().call(call_for_values, CONTEXT, Held(block_for), axes, *operands)
    made = iter(tracer.emit_results("result", node, [(None, y.dtype) for y in outputs]))
    return ARGUMENTS.map(lambda _: next(made), result)
