"""Which way the conditions on variables go in one call, with as few waits for a GPU as can be."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from torchtfutil.base import host_copies
from torchtfutil.compat.ir.blocks import Block, Context, GraphStore, Reads, StepFailure
from torchtfutil.compat.ir.fx_nodes import arguments
from torchtfutil.compat.kernels.value_kernels import read_variable

Key = tuple[GraphStore, str]


class Judge:
    """It works on the host's copies of the variables, and asks for each of them once.

    `sources` gives the variables that the caller has just set to the values of others. The host
    may know those others.
    """

    def __init__(self, context: Context, sources: Mapping[Key, Key] | None = None) -> None:
        self._context, self._sources = context, sources or {}
        self._values: dict[Key, torch.Tensor] = {}

    def outcomes(self, conditions: Block) -> list[bool]:
        context = self._context
        if context.device.type == "cpu":
            return list(map(bool, conditions(context)))
        reads = conditions.graph.find_nodes(op="call_function", target=read_variable)
        keys = {(context.owner(path), name) for _, path, name in map(arguments, reads)}
        if unread := {key: self._tensor(key) for key in keys - self._values.keys()}:
            if any(x.numel() > host_copies.MAX_ELEMENTS for x in unread.values()):
                return torch.stack([x.reshape(()) for x in conditions(context)]).tolist()
            is_frozen = all(self._origin(key)[0].tuning.frozen for key in unread)
            values = host_copies.values_of(list(unread.values()), is_frozen)
            self._values.update(zip(unread, values, strict=True))
        host = replace(context, device=torch.device("cpu"), reads=Reads(self._values))
        return list(map(bool, conditions(replace(host, keeps_float16=True))))

    def _origin(self, key: Key) -> Key:
        return key if key in self._context.reads.stand_ins else self._sources.get(key, key)

    def _tensor(self, key: Key) -> torch.Tensor:
        store, name = self._origin(key)
        fed = self._context.reads.stand_ins.get((store, name))
        return store.readable(name) if fed is None else fed


@dataclass
class Assumptions:
    """The outcomes of the conditions, such as `lod < 3`, that a flat graph was made for."""

    conditions: Block
    outcomes: list[bool]

    def hold(self, judge: Judge) -> bool:
        try:
            return not self.outcomes or judge.outcomes(self.conditions) == self.outcomes
        except StepFailure:  # an inner condition may make no sense once an outer one has changed
            return False
