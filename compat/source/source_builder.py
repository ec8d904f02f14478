"""The builder and body of networks that come from TensorFlow 1 source."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch

from torchtfutil.base import modes
from torchtfutil.base.arrays import to_numpy
from torchtfutil.base.easydict import EasyDict
from torchtfutil.base.errors import Error
from torchtfutil.base.limits import limits
from torchtfutil.base.names import is_within
from torchtfutil.compat.guard import keyword_reads, value_sizes
from torchtfutil.compat.ir import supervisor
from torchtfutil.compat.runtime import arguments, build_call, fork_variables, source_layers
from torchtfutil.compat.runtime.traced_body import TracedBody
from torchtfutil.compat.runtime.traced_module import TracedModule, observer
from torchtfutil.compat.source import components as _components  # noqa: F401  (provides tflib.Network)
from torchtfutil.compat.source.source_function import SourceFunction
from torchtfutil.network import probes
from torchtfutil.network.body import Body, Builder, BuiltNetwork, Layer
from torchtfutil.network.layer_table import LayerStep, group_into_layers
from torchtfutil.network.network import Network
from torchtfutil.network.stored_state import FLOAT_TYPE, TRACED_FLAGS

# Entries of a pickled state that are rebuilt from the network. Any others are carried along.
_KNOWN_ENTRIES = (
    *("version", "name", "static_kwargs", "components", "variables"),
    *("build_module_src", "build_func_name", "build_module_name", "sibling_sources"),
    *("input_shapes", "output_shapes", "input_names", "output_names", "num_inputs"),
    *(FLOAT_TYPE, TRACED_FLAGS),
)


class SourceBuilder(Builder):
    def __init__(self, function: SourceFunction, state: Mapping[str, Any] | None = None) -> None:
        function.require_inputs()
        self.function, self.func_name = function, function.name
        self.lifts_guard = function.trusted
        self._extra_entries = {k: v for k, v in (state or {}).items() if k not in _KNOWN_ENTRIES}
        self._foreign = fork_variables.find((state or {}).get("variables"), function.words)
        if state is not None and not function.trusted:
            _check_size([state.get("static_kwargs"), self._extra_entries], function.name)

    def build(
        self,
        name: str,
        static_kwargs: Mapping[str, Any],
        device: torch.device,
        components: Mapping[str, BuiltNetwork],
    ) -> Body:
        if not isinstance(name, str):
            raise Error(f"A network's name comes first and must be text, not {name!r}.")
        kwargs = arguments.KWARGS.map(_as_constant, dict(static_kwargs))
        if not self.lifts_guard and value_sizes.holds(kwargs, _is_withheld):
            raise Error(
                f"The arguments of {name} hold another network, a torch tensor or the class "
                f"np.ndarray, which the guard does not hand to stored source. "
                f"{supervisor.TRUST_HINT}"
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

    def doubts(self) -> str:
        return self.function.module.importer.guesses.advice()

    def state(self) -> dict[str, Any]:
        return {**self.function.state(), **self._extra_entries}


class SourceBody(TracedBody):
    def __init__(
        self, module: TracedModule, device: torch.device, given: Mapping[str, BuiltNetwork]
    ) -> None:
        super().__init__(module)
        self.components = components = EasyDict()
        for key, name in module.component_names.items():
            child = module.child(name)
            if key in given and given[key].module is child:
                components[key] = given[key]
            else:
                body = SourceBody(child, device, {})
                components[key] = Network._wrap(name, SourceBuilder(child.function), body, device)
            # The source calls the component's module, so that is where its hooks must go.
            for kind in ("forward", "forward_pre", "full_backward", "full_backward_pre"):
                method = f"register_{kind}_hook"
                setattr(components[key], method, getattr(child, method))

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
        function, question = self.module.function, keyword_reads.Question()
        if function.reads(name) is False:
            return False
        try:
            return name not in self.module.plan({name: question, **kwargs})[0].unread
        except Error as error:  # any other failure is for the call itself to report
            return question.is_read or f"unexpected keyword argument {name!r}" not in str(error)

    def layers(self, network: BuiltNetwork) -> list[Layer]:
        unlisted, operations = network.vars, []
        for path, x, role in self.module.template.trace.log:
            if role != "variable" or unlisted.pop(path, None) is not None:
                operations.append(LayerStep(build_call.describe(x, path, self.module), role))
        operations += [LayerStep(probes.describe(*each), "variable") for each in unlisted.items()]
        return group_into_layers(operations, network.trainables)

    def recording(
        self, layers: Sequence[str], kwargs: Mapping[str, Any], found: dict[str, torch.Tensor]
    ) -> AbstractContextManager[None]:
        template, program = self.module.template, self.module.plan(kwargs)[0]
        source_layers.require_same_numbering(layers, template, program)

        def keep(path: str, value: torch.Tensor) -> None:
            found.update({name: value for name in layers if is_within(path, name)})

        return modes.holding(observer, keep)


def _check_size(values: Any, name: str) -> None:
    """A few bytes of pickle can hold a list many times over, and arguments are copied in full."""
    try:
        is_too_large = value_sizes.weight(values) > limits.source_bytes // 16
    except RecursionError:
        is_too_large = True
    if is_too_large:
        hint = supervisor.limit_hint(supervisor.ARRAY_BYTES)
        raise Error(f"The stored arguments of {name} are too large or too deeply nested. {hint}")


def _is_withheld(value: Any) -> bool:
    return isinstance(value, Network | torch.Tensor) or value is np.ndarray  # it shows bare memory


def _as_constant(value: Any) -> Any:
    return to_numpy(value) if isinstance(value, torch.Tensor) else value
