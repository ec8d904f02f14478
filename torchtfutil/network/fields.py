"""The fields of a `Network`. They are read from the live module, so none can go stale."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Self

import torch
from torch import nn

from torchtfutil.base.claims import claim
from torchtfutil.base.easydict import EasyDict
from torchtfutil.base.errors import Error
from torchtfutil.network.body import Body, Builder, Template
from torchtfutil.network.variable_copies import CopyReport
from torchtfutil.state.session import get_default_session

Variables = dict[str, torch.Tensor]
Shape = list[int | None]


_live: weakref.WeakSet[Any] = weakref.WeakSet()


def live_networks() -> list[Any]:
    """So that an optimizer can find the networks of the variables that it is given."""
    return [network for network in _live if hasattr(network, "_body")]


class NetworkFields:
    name: str
    #: The name, made unique within the session. It prefixes global variable names.
    scope: str
    #: The outcome of the latest copy into this network, which includes cloning.
    copy_report: CopyReport | None

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        network = super().__new__(cls)
        _live.add(network)
        return network

    def _attach(
        self, name: str, builder: Builder, body: Body, device: torch.device, scope: str = ""
    ) -> None:
        if not isinstance(name, str):
            raise Error(f"A network's name comes first and must be text, not {name!r}.")
        self.name = name
        self.scope = scope or get_default_session()._network_scopes.take(name.replace("/", "_"))
        self.copy_report = None
        self._exact_averages: Variables = {}  # of 16-bit variables, in float32
        self._builder, self._body, self._device = builder, body, device

    def _turn(self, writes: bool) -> AbstractContextManager[None]:
        """A block in which no other thread writes the network, or with `writes`, uses it."""
        layers = list(self.module.modules())
        own = (held for x in layers for held in (x._parameters, x._buffers))
        parts = [*layers, *(x for held in own for x in held.values() if x is not None)]
        return claim(writes=parts) if writes else claim(reads=parts)

    @property
    def module(self) -> nn.Module:
        return self._body.module

    @property
    def device(self) -> torch.device:
        return next((variable.device for variable in self.module.parameters()), None) or next(
            (buffer.device for buffer in self.module.buffers()), self._device
        )

    @property
    def static_kwargs(self) -> EasyDict:
        return self._body.static_kwargs

    @property
    def components(self) -> EasyDict:
        return EasyDict(self._body.components)

    @property
    def input_templates(self) -> list[Template]:
        return _copies(self._body.signature().inputs)

    @property
    def output_templates(self) -> list[Template]:
        return _copies(self._body.signature().outputs)

    @property
    def num_inputs(self) -> int:
        return len(self.input_templates)

    @property
    def num_outputs(self) -> int:
        return len(self.output_templates)

    @property
    def input_names(self) -> list[str]:
        return [each.name for each in self.input_templates]

    @property
    def output_names(self) -> list[str]:
        return [each.name for each in self.output_templates]

    @property
    def input_shapes(self) -> list[Shape]:
        return [each.shape for each in self.input_templates]

    @property
    def output_shapes(self) -> list[Shape]:
        return [each.shape for each in self.output_templates]

    @property
    def input_shape(self) -> Shape:
        return self.input_shapes[0]

    @property
    def output_shape(self) -> Shape:
        return self.output_shapes[0]

    @property
    def own_vars(self) -> Variables:
        """`vars`, without those of components."""
        return self._body.own_vars()

    @property
    def vars(self) -> Variables:
        """Local name to live tensor, in order of creation, then those of each component."""
        return self._with_components(self.own_vars, lambda each: each.vars)

    @property
    def trainables(self) -> Variables:
        own = {k: v for k, v in self.own_vars.items() if self._body.is_trainable(k)}
        return self._with_components(own, lambda each: each.trainables)

    @property
    def var_global_to_local(self) -> dict[str, str]:
        names = {f"{self.scope}/{name}": name for name in self.own_vars}
        for part in self.components.values():
            names.update({k: f"{part.name}/{v}" for k, v in part.var_global_to_local.items()})
        return names

    def _with_components(self, own: Variables, select: Callable[[Any], Variables]) -> Variables:
        for part in self.components.values():
            own.update({f"{part.name}/{name}": value for name, value in select(part).items()})
        return own


def _copies(templates: Any) -> list[Template]:
    """Scripts change the shape lists that they are given."""
    return [Template(each.name, list(each.shape), each.dtype) for each in templates]
