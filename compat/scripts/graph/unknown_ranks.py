"""An op on a tensor of unknown rank is traced when it runs, for the shapes that it then meets."""

import functools
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch

from torchtfutil.base.errors import Error
from torchtfutil.compat.ir import shapes
from torchtfutil.compat.ir.blocks import Block, Context, Held
from torchtfutil.compat.ir.dtypes import DType
from torchtfutil.compat.ir.kernel import Effect, kernel
from torchtfutil.compat.runtime.compiler import compile
from torchtfutil.compat.scripts.graph.program_graph import Graph, default_graph
from torchtfutil.compat.scripts.graph.torch_calls import ARGUMENTS
from torchtfutil.compat.trace import CONTEXT, Operation, Tensor, convert, tracer
from torchtfutil.compat.trace.conversion import python_sizes

_HIGHEST_RANK = 6  # that is tried, to learn what the results have in common


@kernel(effect=Effect.RANDOM)
def call_for_shapes(context: Context, block_for: Held, *values: torch.Tensor) -> Any:
    return block_for.value(tuple(tuple(each.shape) for each in values))(context, *values)


@kernel(effect=Effect.RANDOM)
def call_for_ranks(context: Context, cases: Any, *values: torch.Tensor) -> Any:
    """What a graph file has in that one's place: a block for each of the ranks that were tried."""
    given = tuple(each.ndim for each in values)
    if (block := next((block for ranks, block in cases if ranks == given), None)) is None:
        raise ValueError(f"it was not saved for operands of the ranks {given}")
    return block(context, *values)


def postponed(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """The op's result, or `None` if it is more than a function of its operands."""
    home, given = default_graph(), ARGUMENTS.map(_constant, (args, kwargs))
    leaves = list(ARGUMENTS.leaves(given))
    operands = [x for x in leaves if isinstance(x, Tensor) and x.constant is None]
    if any(callable(x) and not isinstance(x, type | DType) for x in leaves):
        return None  # it may use further tensors
    numbers = [home.count_stream() for _ in range(8)]  # for its random ops

    def traced(dims: Any) -> tuple[Graph, list[Tensor], Any]:
        graph = Graph()
        graph.seed, graph.count_stream = home.seed, iter(numbers).__next__
        inputs = [graph.trace.input("x", s, x.dtype) for x, s in zip(operands, dims, strict=True)]
        standing = dict(zip(operands, inputs, strict=True))
        args, kwargs = ARGUMENTS.map(
            lambda x: standing.get(x, x) if isinstance(x, Tensor) else x, given
        )
        with graph.as_default():
            return graph, inputs, function(*args, **kwargs)

    @functools.lru_cache(maxsize=32)
    def block_for(dims: Any) -> Block:
        graph, inputs, result = traced(dims)
        with graph.as_default():
            return compile(graph.trace, _tensors(result), inputs).block

    trials = list(_trials(traced, operands))
    if not trials or any(graph.trace.ledger.variables for graph, _, _ in trials):
        return None
    (graph, _, result), found = trials[0], [_tensors(result) for _, _, result in trials]
    if len(set(map(len, found))) > 1 or not found[0] or _calls_python(graph):
        return None
    kinds = [
        (functools.reduce(shapes.common, [x.static_shape for x in alike]), alike[0].dtype)
        for alike in zip(*found, strict=True)
    ]
    node = home.trace.call(call_for_shapes, CONTEXT, Held(block_for), *operands)
    tried = [tuple(x.static_shape for x in inputs) for _, inputs, _ in trials]
    node.meta["written"] = lambda node: (
        call_for_ranks,
        (node.args[0], [(tuple(map(len, x)), block_for(x)) for x in tried], *node.args[2:]),
    )
    name = found[0][0].name.partition(":")[0]
    made = dict(zip(found[0], tracer.emit_results(name, node, kinds), strict=True))
    for key, items in graph.trace.ledger.collections.items():
        for each in made.keys() & items:
            home.add_to_collection(key, made[each])

    def ours(x: Any) -> Any:
        return made[x].op if isinstance(x, Operation) else made[x] if isinstance(x, Tensor) else x

    return ARGUMENTS.map(ours, result)


def _trials(traced: Callable[..., Any], operands: list[Tensor]) -> Iterator[Any]:
    for rank in range(_HIGHEST_RANK + 1):
        dims = [(None,) * rank if x.static_shape is None else x.static_shape for x in operands]
        with suppress(Error, ValueError, TypeError, IndexError):  # the op refuses this rank
            yield traced(dims)


def _constant(x: Any) -> Any:
    """An axis or a shape stays a constant."""
    if isinstance(x, Tensor) and x.known is not None and python_sizes(x) is not None:
        return convert(x.known.numpy())
    return x


def _calls_python(graph: Graph) -> bool:
    return any(isinstance(x.meta.get("value"), Held) for x in graph.trace.block.graph.nodes)


def _tensors(result: Any) -> list[Tensor]:
    return [x for x in ARGUMENTS.leaves(result) if isinstance(x, Tensor)]
