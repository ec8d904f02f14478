"""Refusing a graph that would make an absurd tensor, before it ever runs."""

import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

from torch import fx

from torchtfutil.base.limits import limits
from torchtfutil.base.structures import TUPLES
from torchtfutil.compat.ir import supervisor
from torchtfutil.compat.ir.blocks import graphs_within
from torchtfutil.compat.ir.kernel import kernel_of
from torchtfutil.compat.kernels import value_kernels
from torchtfutil.compat.trace.tensor import Tensor

# The limit grows with the inputs, since TileGAN's fields of latents can have any size.
_GROWTH = 2**16
_ARITHMETIC = (operator.add, operator.mul)


def check(graph: fx.Graph, inputs: Sequence[Tensor]) -> None:
    """Free dimensions of the inputs count as 1, so the sizes are those for one row."""
    if supervisor.current().trusted:
        return
    given = sum(_known_count(x.static_shape) * x.dtype.size for x in inputs)
    limit = max(limits.tensor_bytes, _GROWTH * given if given <= limits.tensor_bytes else 0)
    for node, size in (x for _, each in graphs_within(graph) for x in _sizes(each)):
        if size > limit:
            place = f" ({line})" if (line := node.meta.get("line")) else ""
            supervisor.refuse(
                f"needs {size:,} bytes of tensors at {node.meta.get('path')}{place}, over the "
                f"limit of {limit:,}",
                supervisor.limit_hint("tensor_bytes"),
            )


def _sizes(graph: fx.Graph) -> Iterator[tuple[fx.Node, int]]:
    """Each tensor, with the bytes of all that exist when it is made."""
    last_use = {used: node for node in graph.nodes for used in node.all_input_nodes}
    held: dict[fx.Node, int] = {}
    total = 0
    integers: dict[fx.Node, int] = {}  # what the run-time sizes are at least
    counts: dict[fx.Node, int] = {}
    for node in graph.nodes:
        if node.target is value_kernels.size_of:
            integers[node] = 1
        elif "dtype" in node.meta:
            counts[node] = _count(node, integers, counts)
            held[node] = counts[node] * node.meta["dtype"].size
            total += held[node]
            yield node, total
        elif node.target in _ARITHMETIC:
            a, b = (integers.get(x, 1) if isinstance(x, fx.Node) else x for x in node.args)
            integers[node] = min(abs(operator.call(node.target, a, b)), 2**64)
        ended = (x for x in (node, *node.all_input_nodes) if last_use.get(x, x) is node)
        total -= sum(held.pop(x, 0) for x in ended)


def _count(node: fx.Node, integers: dict[fx.Node, int], counts: dict[fx.Node, int]) -> int:
    shape = node.meta.get("shape") or ()
    count = _known_count(shape)
    if None not in shape:
        return count
    args: list[Any] = [each for each in TUPLES.leaves(node.args) if isinstance(each, int | fx.Node)]
    free = sorted((integers[x] for x in args if x in integers), reverse=True)
    count *= math.prod(free[: shape.count(None)])
    if kernel_of(node).repeats:
        factors = (x if type(x) is int else counts.get(x, integers.get(x, 1)) for x in args)
        count = max(count, math.prod(factors))
    return count


def _known_count(shape: Any) -> int:
    return math.prod(size for size in shape or () if size is not None)
