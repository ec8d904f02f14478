"""Averaging a program's gradients over the ranks of torchrun."""

from collections.abc import Sequence
from typing import Any

import torch

from torchtfutil.base import process_group
from torchtfutil.base.known_values import known
from torchtfutil.base.torch_internals import Foreach
from torchtfutil.compat.scripts.graph.rank_start import message_device
from torchtfutil.compat.trace import Tensor
from torchtfutil.training.gradient_lists import Tensors


def has_replicas() -> bool:
    """Also before this process has joined the others."""
    return process_group.get_world_size() > 1 or process_group.is_one_of_several()


def mark_collective(x: Tensor) -> None:
    """Says that every rank must run this operation, and must then have equal variables."""
    assert x.node is not None
    node = x.node if "writes" in x.node.meta else x.node.all_input_nodes[0]
    node.meta["is_collective"] = True


def averaged(values: Tensors, settings: Sequence[Any]) -> tuple[Tensors, list[float]]:
    """The mean of each value and rank 0's settings, in one message. Every rank must call this.

    A learning rate may follow a rank's own loss, and would then drive the replicas apart.
    """
    numbers = [float(known(each)) for each in settings]
    if not has_replicas():
        return values, numbers
    process_group.require_group()
    own = numbers if process_group.get_rank() == 0 else [0.0] * len(numbers)
    dtype = torch.float64 if any(x.dtype == torch.float64 for x in values) else torch.float32
    sent = [*(x.to(dtype) for x in values), torch.tensor(own, dtype=dtype)]
    *sums, first = process_group.summed(sent, message_device(values[0].device))
    Foreach.div_(sums, process_group.get_world_size())
    return [y.to(x) for x, y in zip(values, sums, strict=True)], first.tolist()
