"""What a torch module and a torch function have in common as the body of a `Network`."""

import inspect
from abc import abstractmethod
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import torch

from torchtfutil.base import keywords
from torchtfutil.base.errors import Error, counted
from torchtfutil.base.keywords import CUSTOMARY_ARGUMENTS
from torchtfutil.base.precision import cover_derivatives, true_float32
from torchtfutil.network import output_trees, probes
from torchtfutil.network.body import Body, Outputs, Shape, Signature, Template
from torchtfutil.network.module_modes import in_mode


class GivenInputs(NamedTuple):
    """The user's `input_shapes` and `input_dtypes`."""

    shapes: Sequence[Shape]
    dtypes: Sequence[torch.dtype] | None


class TorchBody(Body):
    initialized = True
    name: str
    _inputs: list[Template]
    _outputs: list[Template]
    _built_type: torch.dtype  # of its parameters, when those templates were made

    @property
    @abstractmethod
    def function(self) -> Callable[..., Any]:
        """The user's code, which gets the inputs and the dynamic arguments of a call."""

    def signature(self, dynamic_kwargs: Mapping[str, Any] | None = None) -> Signature:
        if (new := self.float_type()) is None:
            return Signature(self._inputs, self._outputs)
        sides = (
            [replace(x, dtype=new) if x.dtype == self._built_type else x for x in side]
            for side in (self._inputs, self._outputs)
        )
        return Signature(*sides)

    def float_type(self) -> torch.dtype | None:
        """The parameters tell whether the user has converted the module, as with `double()`."""
        dtype = self._parameter_type()
        return None if dtype == self._built_type else dtype

    def _parameter_type(self) -> torch.dtype:
        held = chain(self.module.parameters(), self.module.buffers())
        default = super().float_type() or torch.float32
        return next((x.dtype for x in held if x.is_floating_point()), default)

    def takes_argument(self, name: str) -> bool:
        return name in inspect.signature(self.function).parameters

    def unread_arguments(self, kwargs: Mapping[str, Any]) -> list[str]:
        return keywords.never_read(self.function, kwargs)

    def unused_inputs(self, kwargs: Mapping[str, Any]) -> Collection[str]:
        return {*super().unused_inputs(kwargs), *keywords.uses_of(self.function).idle}

    def unread_static_arguments(self, names: Collection[str]) -> list[str]:
        return keywords.never_read(self.function, names)

    def rename(self, name: str) -> None:
        self.name = name

    def call(
        self, inputs: Sequence[torch.Tensor], kwargs: Mapping[str, Any], inference: bool
    ) -> Outputs:
        """`is_training` sets the module's mode for one call. Without it, `run` evaluates."""
        name, module, function = self.name, self.module, self.function
        training = kwargs.get("is_training", False if inference else None)
        if kwargs:
            signature = inspect.signature(function)
            takes_any = any(p.kind == p.VAR_KEYWORD for p in signature.parameters.values())
            dropped = () if takes_any else set(CUSTOMARY_ARGUMENTS) - signature.parameters.keys()
            kwargs = {key: value for key, value in kwargs.items() if key not in dropped}
            probes.check_arguments(name, signature.bind_partial, *inputs, **kwargs)
        with nullcontext() if training is None else in_mode(module, bool(training)), true_float32():
            result = keywords.call_watched(module, function, inputs, kwargs, f"this call of {name}")
        outputs = output_trees.checked(name, result)
        cover_derivatives(module, inputs, output_trees.as_list(outputs))
        return outputs

    def _input_templates(
        self, inputs: GivenInputs, given: Container[str], default_dtype: torch.dtype
    ) -> list[Template]:
        """Inputs are named after the function's leading parameters, except the `given` ones."""
        shapes, dtypes = inputs.shapes, inputs.dtypes or [default_dtype] * len(inputs.shapes)
        parameters = list(inspect.signature(self.function).parameters.values())
        positional = [p for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        leading = [p for p in positional if p.name not in given]
        required = [p.name for p in leading if p.default is p.empty]
        unlimited = any(p.kind == p.VAR_POSITIONAL for p in parameters)
        if len(shapes) < len(required) or (len(shapes) > len(leading) and not unlimited):
            raise Error(
                f"{self.name} takes {counted(len(required), 'input')} ({', '.join(required)}), but "
                f"input_shapes has {counted(len(shapes), 'shape')}."
            )
        names = [p.name for p in leading] + [f"input{i}" for i in range(len(leading), len(shapes))]
        return [Template(n, list(s), d) for n, s, d in zip(names, shapes, dtypes, strict=False)]

    def _output_templates(self, result: Any) -> list[Template]:
        outputs = output_trees.named(output_trees.checked(self.name, result))
        return [probes.describe(*each) for each in outputs]
