"""The builder and body of networks that come from a TensorFlow graph."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from torchtfutil.base import modes
from torchtfutil.base.arrays import to_numpy
from torchtfutil.base.errors import Error, listing
from torchtfutil.compat.graphs.frames import NodeFailure
from torchtfutil.compat.graphs.graph_function import GraphFunction
from torchtfutil.compat.graphs.graph_layers import find_layers
from torchtfutil.compat.graphs.graph_module import GraphModule
from torchtfutil.compat.graphs.nodes import Ref
from torchtfutil.compat.kernels.string_values import for_caller
from torchtfutil.compat.runtime.traced_body import TracedBody
from torchtfutil.compat.runtime.traced_module import observer
from torchtfutil.network.body import Body, Builder, BuiltNetwork, Layer, Signature


class GraphBuilder(Builder):
    func_name = GraphFunction.name
    has_global_names = True

    def __init__(self, data: bytes) -> None:
        self.function = GraphFunction(data)

    def build(
        self,
        name: str,
        static_kwargs: Mapping[str, Any],
        device: torch.device,
        components: Mapping[str, BuiltNetwork],
    ) -> Body:
        kwargs = {k: to_numpy(v) if torch.is_tensor(v) else v for k, v in static_kwargs.items()}
        torch.empty(1, device=device)  # so that starting CUDA is not charged to the graph
        module = GraphModule(name, self.function, kwargs)
        module.build(device)
        return GraphBody(module)

    def state(self) -> dict[str, Any]:
        return {"tf_graph": self.function.data}


class GraphBody(TracedBody):
    repeats_lone_outputs = False
    module: GraphModule

    def signature_for(self, inputs: Sequence[Any], kwargs: Mapping[str, Any]) -> Signature:
        return self.signature(self.module.fitted(inputs, kwargs))

    def takes_argument(self, name: str) -> bool:
        return name in self.module.function.words

    def unread_static_arguments(self, names: Collection[str]) -> list[str]:
        return [name for name in names if not self.takes_argument(name)]

    def writes_in_calls(self) -> bool:
        """The updates are traced only inside the first call that runs them."""
        may_update = torch.is_grad_enabled() and bool(self.module.function.extract.updates)
        return may_update or super().writes_in_calls()

    def reset(self, names: Collection[str]) -> None:
        known = self.module.function.extract.initial_values
        if lacking := [name for name in names if name not in known]:
            raise Error(
                f"The graph of {self.module.network_name} does not say how to initialise "
                f"{listing(lacking)}, so nothing was reset. Give new values with set_var."
            )
        try:
            super().reset(names)
        except NodeFailure as failure:
            raise failure.reported(f"An initial value cannot be computed: {failure}.") from failure

    def layers(self, network: BuiltNetwork) -> list[Layer]:
        return find_layers(self.module.function, self.module.template, network.trainables)

    def recording(
        self, layers: Sequence[str], kwargs: Mapping[str, Any], found: dict[str, torch.Tensor]
    ) -> AbstractContextManager[None]:
        """Any tensor of the graph can be asked for by its name, as well as a layer."""
        ends = self.module.places(self.module.plan(kwargs)[0], ()).ends
        wanted = {name: ends.get(name) or str(Ref.parse(name)) for name in layers}
        for name, end in wanted.items():
            if loop := self.module.function.loops.around.get(Ref.parse(end).node):
                raise Error(
                    f"{name} is inside the loop {loop.name}, and has a value at each turn. Ask for "
                    "a layer that print_layers lists."
                )

        def keep(path: str, value: torch.Tensor) -> None:
            found.update({name: for_caller(value) for name, end in wanted.items() if end == path})

        return modes.holding(observer, keep)
