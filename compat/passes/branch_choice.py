"""Which way the conditions on variables go in one call, with as few waits for a GPU as can be."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from torchtfutil.base import host_copies
from torchtfutil.base.devices import HOST
from torchtfutil.compat.ir.blocks import Block, Context, GraphStore, Reads, StepFailure
from torchtfutil.compat.ir.fx_nodes import arguments
from torchtfutil.compat.kernels.value_kernels import read_variable

Key = tuple[GraphStore, str]


class Judge:
    """Evaluates conditions on the host's copies of a GPU's variables, and fetches each only once.

    `sources` maps a variable that has just been assigned on the GPU, such as a component's `lod`,
    to the variable whose value it was given. The host may still have a copy of that one.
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
        origins = {key: self._sources.get(key, key) for key in keys - self._values.keys()}
        # A stand-in lasts for one call, so its version counter says nothing of the calls before.
        has_stand_in = not context.reads.stand_ins.keys().isdisjoint([*keys, *origins.values()])
        sizes = (store.variable(name).numel() for store, name in origins.values())
        if has_stand_in or max(sizes, default=0) > host_copies.MAX_ELEMENTS:
            return torch.stack([x.reshape(()) for x in conditions(context)]).tolist()
        if origins:
            variables = [store.readable(name) for store, name in origins.values()]
            is_frozen = all(store.tuning.frozen for store, _ in origins.values())
            values = host_copies.values_of(variables, is_frozen)
            self._values.update(zip(origins, values, strict=True))
        host = replace(context, device=HOST, reads=Reads(self._values), keeps_float16=True)
        return list(map(bool, conditions(host)))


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
