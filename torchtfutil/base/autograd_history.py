"""What autograd remembers of a computed tensor: its sources, and whether they have changed."""

import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from torchtfutil.base.torch_internals import next_node_number, node_number, saved_values

Edge = tuple[Any, int]  # an autograd node, and which of its results


class _Writes(threading.local):
    """When each variable was last written, as the number of this thread's next autograd node."""

    def __init__(self) -> None:
        # By id. A reused id does no harm: the new tensor's nodes are newer than the old entry.
        self.times: dict[int, int] = {}


_writes = _Writes()


def note_writes(variables: Iterable[torch.Tensor]) -> None:
    _writes.times.update(dict.fromkeys(map(id, variables), next_node_number()))


def edge_of(tensor: torch.Tensor) -> Edge:
    """Its place in the autograd graph. It must require gradients."""
    edge = torch.autograd.graph.get_gradient_edge(tensor)
    return edge.node, edge.output_nr


def nodes_behind(
    tensor: torch.Tensor, stop: Callable[[Edge], bool] = lambda _: False
) -> Iterator[Any]:
    """Each node once, without going through the edges at which `stop` is true."""
    pending, seen = [tensor.grad_fn], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            yield node
            pending += [edge[0] for edge in reversed(node.next_functions) if not stop(edge)]


def variables_behind(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The leaves that require gradients, from which it was computed."""
    return [node.variable for node in nodes_behind(tensor) if hasattr(node, "variable")]


def read_before_a_write(tensor: torch.Tensor, variables: Iterable[torch.Tensor]) -> bool:
    """Whether it read one of these before the latest write that `note_writes` was told of."""
    times = {id(each): _writes.times.get(id(each), 0) for each in variables}
    return any(
        node_number(node) < times.get(id(source.variable), 0)
        for node in nodes_behind(tensor)
        for source, _ in node.next_functions
        if hasattr(source, "variable")
    )


def has_lost_saved_values(tensor: torch.Tensor) -> bool:
    """Whether a value kept for the backward pass was since changed in place, or freed."""
    try:
        for node in nodes_behind(tensor):
            saved_values(node)  # torch compares versions as it unpacks them
    except RuntimeError:
        return True
    return False
