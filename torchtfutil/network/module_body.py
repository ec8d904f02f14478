"""Networks made from an `nn.Module` class, factory or instance."""

import inspect
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from torchtfutil.base import keywords, modes
from torchtfutil.base.easydict import EasyDict
from torchtfutil.base.errors import Error, listing
from torchtfutil.base.structures import leaves
from torchtfutil.base.torch_internals import registered_children, registered_modules, reset_method
from torchtfutil.network import probes
from torchtfutil.network.body import BuiltNetwork, Layer, Outputs, Template
from torchtfutil.network.module_copies import deep_copy
from torchtfutil.network.module_modes import copy_modes, in_mode
from torchtfutil.network.module_state import has_frozen_parts, is_extra_state
from torchtfutil.network.torch_body import GivenInputs, TorchBody
from torchtfutil.state.variables import assign

_SOURCE_OF_WEIGHT = re.compile(r"(weight_(orig|v)|weight\.original1?)$")


class ModuleBody(TorchBody):
    """Static arguments go to the class or factory; an instance gets them in `forward`."""

    def __init__(
        self,
        name: str,
        code: Any,
        inputs: GivenInputs,
        kwargs: Mapping[str, Any],
        device: torch.device,
        trainables: set[str],
    ) -> None:
        """`trainables` has the names that are known to be trainable. More are added to it."""
        self.name, self.static_kwargs, self.components = name, EasyDict(kwargs), {}
        self.torch_code, self._trainables = code, trainables
        self._factory = None if isinstance(code, nn.Module) else code
        self.module = (self._construct() if self._factory else code).to(device)
        self.starts_frozen = has_frozen_parts(self.module)
        self._built_type = self._parameter_type()
        given = {} if self._factory else kwargs
        self._inputs = self._input_templates(inputs, given, self._built_type)
        self._outputs = []
        small, large = self._probe(device, self._output_templates)
        self._outputs = list(map(probes.generalize, small, large))

    @property
    def function(self) -> Callable[..., Any]:
        return self.module.forward

    def unread_static_arguments(self, names: Collection[str]) -> list[str]:
        reader: Any = self._factory or self.function
        if isinstance(reader, type):
            reader = type(self.module).__init__
        return keywords.never_read(reader, names)

    def own_vars(self) -> dict[str, torch.Tensor]:
        self._note_trainables()
        return module_variables(self.module)

    def is_trainable(self, name: str) -> bool:
        return name in self._trainables

    def _note_trainables(self) -> None:
        """A parameter is trainable from the time that it is first seen to require gradients."""
        self._trainables.update(k for k, p in self.module.named_parameters() if p.requires_grad)

    def call(
        self, inputs: Sequence[torch.Tensor], kwargs: Mapping[str, Any], inference: bool
    ) -> Outputs:
        static = {} if self._factory else self.static_kwargs
        kwargs = keywords.with_static(self.function, static, kwargs)
        self._note_trainables()
        return super().call(inputs, kwargs, inference)

    def reset(self, names: Collection[str]) -> None:
        own = self.own_vars()
        if self._factory:
            with modes.holding(modes.building_on, torch.device("cpu")):  # as torch's layers are
                fresh = self._construct()
            made = list(module_variables(fresh).values())
            if any(map(nn.parameter.is_lazy, made)):  # these get their values in a first call
                with in_mode(fresh, False):
                    probes.probe(self.name, self._inputs, made[0].device, lambda x: fresh(*x))
        else:
            fresh = self._reset_copy(names)
        values = module_variables(fresh)
        assign((name, own[name], values[name]) for name in names)

    def layers(self, network: BuiltNetwork) -> list[Layer]:
        trainables = network.trainables
        held_modules = set(registered_modules(self.module)) - {self.module}
        names = [
            name
            for name, each in self.module.named_modules()
            if each in held_modules
            and (not registered_children(each) or list(each.parameters(recurse=False)))
        ]
        seen: dict[str, Template] = {}

        def note(name: str, output: torch.Tensor) -> None:
            seen[name] = probes.describe(name, output)

        with self.turn(writes=True), self._watching(names, note):
            small, large = self._probe(network.device, lambda _: dict(seen))
        layers = [Layer(each.name, each, []) for each in self.signature().inputs]
        for name in small:
            held = [key for key in trainables if key.rpartition(".")[0] == name]
            output = probes.generalize(small[name], large[name])
            layers.append(Layer(name, output, [trainables.pop(key) for key in held]))
        layers += [Layer(k, probes.describe(k, v), [v]) for k, v in trainables.items()]
        return layers + [Layer(each.name, each, []) for each in self.signature().outputs]

    def recording(
        self, layers: Sequence[str], kwargs: Mapping[str, Any], found: dict[str, torch.Tensor]
    ) -> AbstractContextManager[Any]:
        def keep(name: str, output: torch.Tensor) -> None:
            found[name] = output.clone()  # the next layer may work in place

        return self._watching(layers, keep)

    def adopt(self, fresh: "ModuleBody") -> None:
        if self._factory and fresh._factory:
            self.torch_code = self._factory = fresh._factory
            own, new = self.own_vars(), fresh.own_vars()
            names = {id(v): k for k, v in new.items()}
            for key, value in fresh.module.state_dict(keep_vars=True).items():
                if id(value) in names:  # under each of its names, if it is tied
                    owner, _, attribute = key.rpartition(".")
                    setattr(fresh.module.get_submodule(owner), attribute, own[names[id(value)]])
            copy_modes(fresh.module, self.module)
            self.module = fresh.module
        self.static_kwargs = fresh.static_kwargs
        self._inputs, self._outputs = fresh._inputs, fresh._outputs
        self._built_type = fresh._built_type

    def _construct(self) -> nn.Module:
        assert self._factory is not None
        probes.check_arguments(
            self.name, inspect.signature(self._factory).bind, **self.static_kwargs
        )
        module = self._factory(**self.static_kwargs)
        if not isinstance(module, nn.Module):
            raise Error(
                f"The function for {self.name} has no input parameters, so it must return an "
                f"nn.Module, but it returned {type(module).__name__}."
            )
        return module

    def _reset_copy(self, names: Collection[str]) -> nn.Module:
        fresh = deep_copy(self.module)
        unknown = {key for key, _ in fresh.named_parameters() if key in names}
        for prefix, module in reversed(list(fresh.named_modules())):  # children before parents
            if reset := reset_method(module):
                reset()
                unknown -= {key for key, _ in module.named_parameters(prefix)}
        # A layer resets its `weight`, which is lost if a norm computes that from other parameters.
        before, after = (dict(each.named_parameters()) for each in (self.module, fresh))
        sources = filter(_SOURCE_OF_WEIGHT.search, set(names) & before.keys())
        unknown |= {key for key in sources if torch.equal(before[key], after[key])}
        if unknown:
            raise Error(
                f"{self.name} wraps a module instance, and no reset_parameters method covers "
                f"{listing(sorted(unknown))}. Add one, or build the network from the class."
            )
        return fresh

    def _probe(self, device: torch.device, describe: Callable[[Any], Any]) -> tuple[Any, Any]:
        def call(zeros: list[torch.Tensor]) -> Any:
            return describe(self.call(zeros, {"is_training": False}, inference=True))

        with probes.buffers_preserved(self.module):
            return probes.probe(self.name, self.signature().inputs, device, call)

    def _watching(
        self, names: Iterable[str], report: Callable[[str, torch.Tensor], None]
    ) -> AbstractContextManager[Any]:
        def hook(name: str, _module: nn.Module, _inputs: Any, result: Any) -> None:
            if (output := next(filter(torch.is_tensor, leaves(result)), None)) is not None:
                report(name, output)

        modules, hooks = dict(self.module.named_modules()), ExitStack()
        for name in names:
            if name in modules:
                hooks.enter_context(modules[name].register_forward_hook(partial(hook, name)))
        return hooks


def module_variables(module: nn.Module) -> dict[str, torch.Tensor]:
    """Parameters and persistent buffers under torch's names; a tied one under its first."""
    first: dict[int, tuple[str, torch.Tensor]] = {}
    for name, value in module.state_dict(keep_vars=True).items():
        if isinstance(value, torch.Tensor) and not is_extra_state(name):
            first.setdefault(id(value), (name, value))
    return dict(first.values())
