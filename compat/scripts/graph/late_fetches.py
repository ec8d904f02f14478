"""A run's results and summaries on their way from a GPU, so that the run waits for it only once."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import fx

from torchtfutil.base.known_values import known
from torchtfutil.base.transfers import Download, arrived
from torchtfutil.compat.ir.fx_nodes import arguments
from torchtfutil.compat.ir.kernel import Continuity, Effect, kernel
from torchtfutil.compat.kernels.string_values import Strings


class LateString(Strings):
    """One string, which `make` gives for the host's copies of `values` when it is first needed."""

    def __init__(self, make: Callable[[list[Any]], bytes], values: Sequence[Any]) -> None:
        self.shape, self.ndim, self._make = torch.Size(), 0, make
        # What is on the host already may be a variable that is about to be written.
        self.parts = [started(x.clone() if x.is_cpu else x) for x in values]

    @cached_property
    def array(self) -> np.ndarray:  # type: ignore[override]
        return np.array(self._make(on_host(self.parts)), object)


@kernel(effect=Effect.STATE, continuity=Continuity.UNBOUNDED, differentiable=False)
def started(value: Any) -> Any:
    """A download, unless the host has the value."""
    value = known(value)
    return Download([value]) if torch.is_tensor(value) and not value.is_cpu else value


def on_host(values: Iterable[Any]) -> list[Any]:
    """They are tensors, strings or what `started` has made of those."""
    values = list(map(started, values))
    arrived(list(_downloads(values)))
    return [x.wait()[0] if isinstance(x, Download) else x for x in values]


def _downloads(values: Iterable[Any]) -> Iterable[Download]:
    for each in values:
        if isinstance(each, Download):
            yield each
        elif isinstance(each, LateString):
            yield from _downloads(each.parts)


def start_early(graph: fx.Graph, are_wanted: Sequence[bool]) -> None:
    """Each result sets out as soon as it is there, so the host need not wait for the updates.

    If an optimizer waits in the meantime, that wait brings the results too.
    """
    output, inputs = graph.output_node(), graph.find_nodes(op="placeholder")

    def early(y: fx.Node) -> fx.Node:
        with graph.inserting_after(max(y, *inputs)):
            node = graph.call_function(started, (y,))
        node.meta = {"path": "", "after": (), "stateful": True, "device": y.meta.get("device", "")}
        return node

    pairs = zip(arguments(output)[0], are_wanted, strict=True)
    output.args = (tuple(early(y) if is_wanted else y for y, is_wanted in pairs),)
