"""Spreading towers over devices, and joining their results."""

import itertools
import numbers
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import torch

from torchtfutil.base.errors import Error, listing, whole_number
from torchtfutil.base.structures import zip_leaves
from torchtfutil.state.session import get_default_session
from torchtfutil.towers.placement import Request, parse_device


def local_device_setter(
    num_devices: int = 1,
    ps_device_type: str = "cpu",
    worker_device: Any = "/cpu:0",
    ps_ops: Collection[str] | None = None,
    ps_strategy: Callable[[Any], int] | None = None,
) -> Callable[[Any], torch.device]:
    """A function for `towers.device`: variables go to the parameter devices in turn.

    It also gives the device for a tensor, a `NodeDef` or an operation. The last two keep a device
    that they have already.
    """
    turns = itertools.cycle(range(whole_number(num_devices, "num_devices", 1)))
    if ps_strategy is not None and not callable(ps_strategy):
        raise Error(f"ps_strategy must be callable, not {type(ps_strategy).__name__}.")
    kind = parse_device(ps_device_type, "ps_device_type").type
    worker = parse_device(worker_device, "worker_device") if worker_device else None
    types = ("Variable", "VariableV2", "VarHandleOp") if ps_ops is None else ps_ops

    def choose(op: Any) -> torch.device:
        request = _request(op)
        chosen = worker or get_default_session().device
        if request.type in types:
            chosen = torch.device(kind, next(turns) if ps_strategy is None else ps_strategy(op))
        return parse_device(request.device, "op.device") if request.device else chosen

    return choose


def _request(op: Any) -> Request:
    if isinstance(op, torch.Tensor):
        return Request("", "VariableV2" if op.is_leaf and op.requires_grad else "Identity")
    kind = getattr(op, "type", None) or getattr(op, "op", None)
    if not isinstance(kind, str):
        raise Error(f"op must be a tensor, an operation or a NodeDef, not {type(op).__name__}.")
    return Request(op.name, kind, op.device)


def reduce_tensors(structures: Sequence[Any], shallow: bool = False) -> Any:
    """Join the towers' results: scalars are averaged, and the rest concatenated along axis 0.

    With `shallow`, only the top level is walked, and an entry may be a (loss, weight) pair.
    """
    if not isinstance(structures, list | tuple) or not structures:
        raise Error("structures must be a list with the results of one or more towers.")
    if len(structures) == 1:
        return structures[0]
    return zip_leaves(_joined, list(structures), "structures[tower]", 1 if shallow else -1)


def _joined(entries: list[Any], what: str) -> Any:
    if all(each is None for each in entries):
        return None
    if all(isinstance(each, tuple) and len(each) == 2 for each in entries):
        losses, weights = zip(*entries, strict=True)
        values = [torch.as_tensor(each).tolist() for each in weights]
        if any(each != values[0] for each in values):
            raise Error(f"{what} must have the same weight in every tower, but has {values}.")
        _check_alike(losses, what, first_axis=0)
        return _mean(losses), weights[0]
    _check_alike(entries, what, first_axis=1)
    if np.ndim(first := entries[0]) == 0:
        return _mean(entries)
    if isinstance(first, torch.Tensor):
        return torch.cat([each.to(first.device) for each in entries])
    return np.concatenate(entries)


def _check_alike(entries: Sequence[Any], what: str, first_axis: int) -> None:
    kinds = (torch.Tensor, np.ndarray | np.generic | numbers.Number)
    if not any(all(isinstance(each, kind) for each in entries) for kind in kinds):
        raise Error(
            f"{what} must be a tensor, an array, None or a (loss, weight) pair, alike in every "
            f"tower, but is {listing(type(each).__name__ for each in entries)}."
        )
    shapes = [tuple(np.shape(each)) for each in entries]
    if len({(len(shape), shape[first_axis:]) for shape in shapes}) > 1:
        found = listing(str(list(shape)) for shape in shapes)
        raise Error(f"{what} must have shapes that can be joined, but has {found}.")


def _mean(entries: Sequence[Any]) -> Any:
    if isinstance(entries[0], torch.Tensor):
        entries = [each.to(entries[0].device) for each in entries]
    return sum(entries) / len(entries)
