"""What stored source and graph files have in common as the body of a `Network`."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from torchtfutil.base.easydict import EasyDict
from torchtfutil.base.errors import Error
from torchtfutil.compat.ir import supervisor
from torchtfutil.compat.runtime import build_call
from torchtfutil.compat.runtime.traced_module import TracedModule
from torchtfutil.network.body import Body, Outputs, Signature
from torchtfutil.state.variables import assign


class TracedBody(Body):
    initialized = False
    module: TracedModule

    def __init__(self, module: TracedModule) -> None:
        self.module, self.static_kwargs, self.components = module, module.static_kwargs, EasyDict()

    def signature(self, dynamic_kwargs: Mapping[str, Any] | None = None) -> Signature:
        if dynamic_kwargs is None:
            return self.module.template.signature
        return self.module.plan(dynamic_kwargs)[0].signature

    def unused_inputs(self, kwargs: Mapping[str, Any]) -> Collection[str]:
        try:
            program = self.module.plan(kwargs)[0]
        except Error:  # for the call to report, unless `run` cuts a keyword into rows first
            return super().unused_inputs(kwargs)
        # The first placeholder is the context.
        nodes = program.run.block.graph.find_nodes(op="placeholder")[1:]
        pairs = zip(program.signature.inputs, nodes, strict=False)
        return [x.name for x, node in pairs if 0 in x.shape or not node.users]

    def known_arguments(self) -> Collection[str]:
        return self.module.known_arguments()

    def has_modes(self) -> bool:
        """A guess from the text is enough: it costs no trace, and `is_training` does no harm."""
        return any("is_training" in part.function.words for part in self.module.parts())

    def writes_in_calls(self) -> bool:
        return any(part.assigned_names for part in self.module.parts())

    def own_vars(self) -> dict[str, torch.Tensor]:
        names = self.module.template.trace.initializers
        return {name: self.module.variable(name) for name in names}

    def held_vars(self) -> dict[str, torch.Tensor]:
        return self.module.variables()

    def is_trainable(self, name: str) -> bool:
        return self.module.is_trainable(name)

    def call(
        self, inputs: Sequence[torch.Tensor], kwargs: Mapping[str, Any], inference: bool
    ) -> Outputs:
        return self.module(*inputs, **kwargs)

    @torch.no_grad()
    def reset(self, names: Collection[str]) -> None:
        module = self.module
        for name in names:  # in order, because an initial value may read an earlier variable
            with supervisor.supervised(module.network_name, module.function.trusted):
                value = build_call.initial_value(module, module.template, name)
            assign([(name, module.variable(name), value)])

    def rename(self, name: str) -> None:
        self.module.network_name = name

    def adopt(self, fresh: "TracedBody") -> None:
        self.module.function = fresh.module.function
        self.static_kwargs = self.module.static_kwargs = EasyDict(fresh.static_kwargs)
