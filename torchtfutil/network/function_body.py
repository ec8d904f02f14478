"""Networks made from a torch function that calls `get_variable`."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from torchtfutil.base import keywords
from torchtfutil.base.easydict import EasyDict
from torchtfutil.base.errors import Error, counted, warn
from torchtfutil.base.names import is_within, join_path
from torchtfutil.base.pickled_names import pickled_by_name
from torchtfutil.network import output_trees, probes
from torchtfutil.network.body import BuiltNetwork, Layer, Outputs, Template
from torchtfutil.network.layer_table import LayerStep, group_into_layers
from torchtfutil.network.torch_body import GivenInputs, TorchBody
from torchtfutil.state import scopes, variables
from torchtfutil.state.variable_store import VariableStore


@pickled_by_name
class FunctionModule(VariableStore):
    """Calls the function with this module as the home of its variables."""

    def __init__(self, name: str, function: Callable[..., Any], kwargs: Mapping[str, Any]) -> None:
        super().__init__()
        self.network_name, self.function = name, function
        self.static_kwargs, self.components = EasyDict(kwargs), EasyDict()

    def forward(self, *inputs: torch.Tensor, **dynamic_kwargs: Any) -> Outputs:
        return self.evaluate(inputs, dynamic_kwargs, is_template=False)

    def evaluate(
        self, inputs: Sequence[torch.Tensor], dynamic_kwargs: Mapping[str, Any], is_template: bool
    ) -> Outputs:
        signature = inspect.signature(self.function)
        offered = dict(zip(keywords.OFFERED, (is_template, self.components), strict=True))
        kwargs = keywords.with_static(self.function, self.static_kwargs, dynamic_kwargs)
        kwargs.update({key: offered[key] for key in offered if key in signature.parameters})
        probes.check_arguments(self.network_name, signature.bind, *inputs, **kwargs)
        outer = scopes.get_variable_scope()
        root = "" if outer._store is None else join_path(outer.name_scope, self.network_name)
        reuse = scopes.AUTO_REUSE if is_template else True
        with scopes.entered(scopes.VariableScope("", reuse, root, self, inputs[0].device, root)):
            return output_trees.checked(self.network_name, self.function(*inputs, **kwargs))


class FunctionBody(TorchBody):
    module: FunctionModule

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        inputs: GivenInputs,
        kwargs: Mapping[str, Any],
        device: torch.device,
        components: Mapping[str, BuiltNetwork],
    ) -> None:
        self.module = module = FunctionModule(name, function, kwargs)
        self.name, self.torch_code = name, function
        module.components.update(components)
        self.static_kwargs, self.components = module.static_kwargs, module.components
        self._inputs = self._input_templates(inputs, {*kwargs, *keywords.OFFERED}, torch.float32)

        def call(zeros: list[torch.Tensor]) -> Any:
            return self._output_templates(module.evaluate(zeros, {}, is_template=True))

        def note(args: Any, _result: Any) -> None:
            used.update({id(x): x for x in args[1:] if isinstance(x, torch.nn.Parameter)})

        used: dict[int, torch.Tensor] = {}
        with scopes.entered(scopes.VariableScope()), _Watcher(note):
            small, large = probes.probe(name, self._inputs, device, call)
        self._outputs = list(map(probes.generalize, small, large))
        self._names = list(module.variables())
        # The function may have changed its state, such as a running mean, while it was probed.
        self.reset([key for key in self._names if not module.is_trainable(key)])
        for key, component in module.components.items():
            if not hasattr(component, "_body"):
                raise Error(f"Component {key!r} of {name} must be a Network.")
            if component.name in module.children_by_name():
                raise Error(f"{name} has two components named {component.name}; rename one.")
            module.add_child(component.name, component.to(device).module)
        self._built_type = self._parameter_type()
        if strays := used.keys() - set(map(id, module.parameters())):
            warn(
                f"{name} uses {counted(len(strays), 'parameter')} that it did not get from "
                "get_variable, which will not be trained, copied or saved with it. Put layers of "
                "torch.nn into an nn.Module, and build the network from that."
            )

    @property
    def function(self) -> Callable[..., Any]:
        return self.module.function

    def known_arguments(self) -> Collection[str]:
        return keywords.optional_parameters(self.function)

    def own_vars(self) -> dict[str, torch.Tensor]:
        return {name: self.module.variable(name) for name in self._names}

    def held_vars(self) -> dict[str, torch.Tensor]:
        return self.module.variables()

    def is_trainable(self, name: str) -> bool:
        return self.module.is_trainable(name)

    def reset(self, names: Collection[str]) -> None:
        for name in names:
            variables.initialize(name, self.module.variable(name), self.module.initializers[name])

    def layers(self, network: BuiltNetwork) -> list[Layer]:
        def call(zeros: list[torch.Tensor]) -> dict[str, Template]:
            last = {}

            def note(scope: str, tensor: torch.Tensor) -> None:
                last[scope] = probes.describe(f"{scope}/output", tensor)

            with _watching_scopes(note):
                self.module(*zeros)
            return last

        inputs, outputs = self.signature()
        with probes.buffers_preserved(self.module):
            small, large = probes.probe(network.name, inputs, network.device, call)
        computed = [probes.generalize(each, large.get(k, each)) for k, each in small.items()]
        operations = [
            *(LayerStep(each, "landmark") for each in inputs),
            *(LayerStep(each, "compute") for each in computed),
            *(LayerStep(probes.describe(*each), "variable") for each in network.vars.items()),
            *(LayerStep(each, "landmark") for each in outputs),
        ]
        return group_into_layers(operations, network.trainables)

    def recording(
        self, layers: Sequence[str], kwargs: Mapping[str, Any], found: dict[str, torch.Tensor]
    ) -> TorchFunctionMode:
        def keep(scope: str, tensor: torch.Tensor) -> None:
            # A copy, because the next layer may work in place.
            found.update({name: tensor.clone() for name in layers if is_within(scope, name)})

        return _watching_scopes(keep)

    def rename(self, name: str) -> None:
        self.name = self.module.network_name = name

    def adopt(self, fresh: "FunctionBody") -> None:
        self.torch_code = self.module.function = fresh.function
        self.static_kwargs = self.module.static_kwargs = fresh.static_kwargs
        self.module.initializers.update(fresh.module.initializers)
        self._inputs, self._outputs, self._names = fresh._inputs, fresh._outputs, fresh._names
        for component in self.components.values():
            self.module.add_child(component.name, component.module)


class _Watcher(TorchFunctionMode):
    """Reports the positional arguments and the result of each torch function that is called."""

    def __init__(self, report: Callable[[Any, Any], None]) -> None:
        super().__init__()
        self._report = report

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self._report(args, result)
        return result


def _watching_scopes(report: Callable[[str, torch.Tensor], None]) -> _Watcher:
    """Reports each tensor that is computed inside a scope of a network."""

    def note(_args: Any, result: Any) -> None:
        scope = scopes.get_variable_scope()
        if isinstance(result, torch.Tensor) and scope.name_scope != scope._root:
            report(scope.name_scope, result)

    return _Watcher(note)
