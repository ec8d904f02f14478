"""Feeding a result of `tf.shape`, whose sizes are Python integers when the graph runs."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import fx

from torchtfutil.compat.ir import supervisor
from torchtfutil.compat.ir.fx_nodes import context_of, needed_for
from torchtfutil.compat.trace.tensor import Tensor


def as_nodes(feeds: Sequence[Tensor]) -> list[Tensor]:
    """The feeds, with one for each size that is not fixed in the place of such a result."""
    given, found = {x.node for x in feeds if x.node is not None}, list[Tensor]()
    for x in feeds:
        if x.sizes is None:
            found.append(x)
            continue
        for size in (each for each in x.sizes if isinstance(each, fx.Node)):
            # Other tensors may share the size, and TensorFlow would compute it for those.
            sources = needed_for([size], {context_of(size.graph), *given})
            if not any(node.op == "placeholder" for node in sources):
                supervisor.unsupported(f"a feed of {x.name} in a run that can compute that size")
            found.append(Tensor((), x.dtype, x.name, node=size))
    return found


def spread(values: Sequence[Any], sized: dict[int, Tensor]) -> tuple[Any, ...]:
    """The fed values, in the order of `as_nodes`."""
    parts = (_sizes(sized[i], value) if i in sized else [value] for i, value in enumerate(values))
    return tuple(each for part in parts for each in part)


def _sizes(x: Tensor, value: Any) -> Iterator[int]:
    for size, fed in zip(x.sizes or (), value.reshape(-1).tolist(), strict=True):
        if isinstance(size, fx.Node):
            yield fed
        elif size != fed:
            supervisor.unsupported(f"a feed of {x.name} with {fed} where the graph has {size}")
