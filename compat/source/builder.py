"""The builder and body of networks that come from TensorFlow 1 source."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from torchtfutil.arrays import to_numpy
from torchtfutil.compat.source import arguments, consumption, foreign_variables, tracer, weights
from torchtfutil.compat.source import components as _components  # noqa: F401  (provides tflib.Network)
from torchtfutil.compat.source.function import SourceFunction
from torchtfutil.compat.source.traced_module import TracedModule, observer
from torchtfutil.compat.trace import supervisor
from torchtfutil.easydict import EasyDict
from torchtfutil.errors import Error
from torchtfutil.limits import limits
from torchtfutil.names import is_within
from torchtfutil.network import probing
from torchtfutil.network.body import Body, Builder, Layer, Outputs, Signature
from torchtfutil.network.layers import Operation, group_into_layers
from torchtfutil.network.network import Network, wrap
from torchtfutil.variables import assign

# Entries of a pickled state that are rebuilt from the network. Any others are carried along.
_KNOWN_ENTRIES = (
    *("version", "name", "static_kwargs", "components", "variables"),
    *("build_module_src", "build_func_name", "build_module_name", "sibling_sources"),
    *("input_shapes", "output_shapes", "input_names", "output_names", "num_inputs"),
)


class SourceBuilder(Builder):
    def __init__(self, function: SourceFunction, state: Mapping[str, Any] | None = None) -> None:
        function.require_inputs()
        self.function, self.func_name = function, function.name
        self.lifts_guard = function.trusted
        self._extra_entries = {k: v for k, v in (state or {}).items() if k not in _KNOWN_ENTRIES}
        self._foreign = foreign_variables.find((state or {}).get("variables"), function.words)
        if state is not None and not function.trusted:
            _check_size([state.get("static_kwargs"), self._extra_entries], function.name)

    def build(
        self,
        name: str,
        static_kwargs: Mapping[str, Any],
        device: torch.device,
        components: Mapping[str, Network],
    ) -> Body:
        if not isinstance(name, str):
            raise Error(f"A network's name comes first and must be text, not {name!r}.")
        kwargs = arguments.map_values(_as_constant, dict(static_kwargs))
        if not self.lifts_guard and weights.holds(kwargs, Network | torch.Tensor):
            raise Error(
                f"The arguments of {name} hold another network or a torch tensor, which the guard "
                f"does not hand to stored source. {supervisor.TRUST_HINT}"
            )
        torch.empty(1, device=device)  # so that starting CUDA is not charged to the source
        module = TracedModule(name, self.function, kwargs)
        module.foreign = self._foreign
        for key, component in components.items():
            if not isinstance(component.module, TracedModule):
                raise Error(f"Component {key} of {name} is not built from TensorFlow 1 source.")
            module.add_child(component.name, component.module)
            module.component_names[key] = component.name
        module.build(device)
        return SourceBody(module, device, components)

    def state(self) -> dict[str, Any]:
        return {**self.function.state(), **self._extra_entries}


class SourceBody(Body):
    initialized = False
    module: TracedModule

    def __init__(
        self, module: TracedModule, device: torch.device, given: Mapping[str, Network]
    ) -> None:
        self.module, self.static_kwargs = module, module.static_kwargs
        self.components = components = EasyDict()
        for key, name in module.component_names.items():
            child = module.child(name)
            if key in given and given[key].module is child:
                components[key] = given[key]
            else:
                body = SourceBody(child, device, {})
                components[key] = wrap(name, SourceBuilder(child.function), body, device)

    def signature(self, dynamic_kwargs: Mapping[str, Any] | None = None) -> Signature:
        if dynamic_kwargs is None:
            return self.module.template.signature
        return self.module.plan(dynamic_kwargs)[0].signature

    def takes_argument(self, name: str) -> bool:
        return self._reads(name, {})

    def unread_arguments(self, kwargs: Mapping[str, Any]) -> list[str]:
        return [name for name in kwargs if not self._reads(name, kwargs)]

    def unread_static_arguments(self, names: Collection[str]) -> list[str]:
        calls: list[dict[str, Any]] = [{}, {"is_training": True}]
        suspects = (name for name in names if name in self.module.template.unread)
        return [name for name in suspects if not any(self._reads(name, each) for each in calls)]

    def _reads(self, name: str, kwargs: Mapping[str, Any]) -> bool:
        """Whether a call with `kwargs` reads `name`, to which they need not give a value."""
        function, question = self.module.function, consumption.Question()
        if not isinstance(function, SourceFunction):
            return name in function.words  # a graph's are exactly its keywords
        if function.reads(name) is False:
            return False
        try:
            return name not in self.module.plan({name: question, **kwargs})[0].unread
        except Error as error:  # any other failure is for the call itself to report
            return question.is_read or f"unexpected keyword argument {name!r}" not in str(error)

    def known_arguments(self) -> Collection[str]:
        return self.module.known_arguments()

    def has_modes(self) -> bool:
        """A guess from the text is enough: it costs no trace, and `is_training` does no harm."""
        return self.module.mentions("is_training")

    def writes_in_calls(self) -> bool:
        return any(
            each.assigned_names for each in self.module.modules() if isinstance(each, TracedModule)
        )

    def own_vars(self) -> dict[str, torch.Tensor]:
        return {name: self.module.variable(name) for name in self.module.template.initializers}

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
                value = tracer.initial_value(module, module.template, name)
            assign([(name, module.variable(name), value)])

    def layers(self, network: Network) -> list[Layer]:
        unlisted, operations = network.vars, []
        for path, x, role in self.module.template.log:
            if role != "variable" or unlisted.pop(path, None) is not None:
                operations.append(Operation(tracer.describe(x, path), role))
        operations += [Operation(probing.describe(*each), "variable") for each in unlisted.items()]
        return group_into_layers(operations, network.trainables)

    @contextmanager
    def recording(
        self, layers: Sequence[str], kwargs: Mapping[str, Any], found: dict[str, torch.Tensor]
    ) -> Iterator[None]:
        programs = self.module.template, self.module.plan(kwargs)[0]
        for name in layers:
            listed, called = (_numbered_alike(name, program) for program in programs)
            if listed and listed != called:
                raise Error(
                    f"Layer {name} of {self.module.network_name} is one of several scopes of that "
                    "name, and this call numbers them differently than list_layers does. Ask for "
                    "a layer with a name of its own."
                )

        def keep(path: str, value: torch.Tensor) -> None:
            found.update({name: value for name in layers if is_within(path, name)})

        token = observer.set(keep)
        try:
            yield
        finally:
            observer.reset(token)

    def rename(self, name: str) -> None:
        self.module.network_name = name

    def adopt(self, fresh: "SourceBody") -> None:
        self.module.redefine(fresh.module.function, fresh.static_kwargs)
        self.static_kwargs = self.module.static_kwargs


def _numbered_alike(layer: str, program: tracer.Program) -> list[str]:
    """The operations in `Up`, `Up_1`, `Up_2` and so on, if `layer` is one of such a series."""
    series = re.compile(re.escape(re.sub(r"_\d+$", "", layer)) + r"(_\d+)?/")
    matches = [match for path, _, _ in program.log if (match := series.match(path))]
    is_series = {bool(match[1]) for match in matches} == {False, True}
    return [match.string for match in matches] if is_series else []


def _check_size(values: Any, name: str) -> None:
    """A few bytes of pickle can hold a list many times over, and arguments are copied in full."""
    try:
        is_too_large = weights.weight(values) > limits.source_bytes // 16
    except RecursionError:
        is_too_large = True
    if is_too_large:
        hint = supervisor.limit_hint(supervisor.ARRAY_BYTES)
        raise Error(f"The stored arguments of {name} are too large or too deeply nested. {hint}")


def _as_constant(value: Any) -> Any:
    return to_numpy(value) if isinstance(value, torch.Tensor) else value
