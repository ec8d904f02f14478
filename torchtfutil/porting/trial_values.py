"""Putting picks into a module, as `restore` would, and taking them out again."""

import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn

from torchtfutil.base.claims import claim
from torchtfutil.base.errors import NetworkWarning
from torchtfutil.checkpoints.axes import Shape, to_torch
from torchtfutil.checkpoints.proposal import Proposal
from torchtfutil.checkpoints.restoration import restore
from torchtfutil.checkpoints.torch_layers import Destination
from torchtfutil.checkpoints.value_sources import Opened
from torchtfutil.porting.candidates import Picks


def as_proposal(picks: Picks, shapes: Mapping[str, Shape], stated: Collection[Any]) -> Proposal:
    """Of the variables that are not `stated`, `restore` works the layout out or asks for it."""
    proposal = Proposal({choice.name: variable.name for variable, choice in picks.items()})
    for variable, (name, shape, axes) in picks.items():
        if shape != shapes[name]:
            proposal.reshape[name] = shape
        if axes and variable in stated:
            usual = {tuple(range(len(axes))): False, to_torch(len(axes)): True}
            proposal.transpose[variable.name] = usual.get(axes, axes)
    return proposal


class TrialValues:
    def __init__(self, module: nn.Module, opened: Opened, shapes: Mapping[str, Shape]) -> None:
        self._module, self._opened, self._shapes = module, opened, shapes
        self._picks: Picks = {}
        self._saved: dict[Any, Any] = {}

    @contextmanager
    def kept(self) -> Iterator[None]:
        """A block after which the module has its own values again."""
        tensors = [*self._module.parameters(), *self._module.buffers()]
        with claim(writes=[*self._module.modules(), *tensors]):
            self._saved = {each: each.detach().clone() for each in tensors}
            try:
                yield
            finally:
                self._reset(tensors)

    def fill(self, picks: Picks) -> None:
        """Only the layers whose picks have changed are written."""
        both: list[Destination] = [*picks, *self._picks]
        scopes = {x.scope for x in both if picks.get(x) != self._picks.get(x)}
        self._reset([y for x in self._picks if x.scope in scopes for y in x.tensors.values()])
        self._picks = picks
        if changed := {x: choice for x, choice in picks.items() if x.scope in scopes}:
            mapping = as_proposal(changed, self._shapes, changed)
            mapping.update({name: None for name in self._shapes if name not in mapping})
            opened = self._opened
            options: Any = {"layout": opened.origin, "network": opened.scope or None}
            with warnings.catch_warnings(action="ignore", category=NetworkWarning):
                restore(self._module, opened.reader, mapping=mapping, strict=False, **options)

    def _reset(self, tensors: list[Any]) -> None:
        for each in tensors:
            each.detach().copy_(self._saved[each])
