"""The builder of networks that are written in torch."""

import inspect
import numbers
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from torchtfutil.base import modes
from torchtfutil.base.arrays import as_torch_dtype
from torchtfutil.base.errors import Error
from torchtfutil.base.pickled_names import pickled_by_name
from torchtfutil.network.body import Body, Builder, BuiltNetwork
from torchtfutil.network.function_body import FunctionBody
from torchtfutil.network.module_body import ModuleBody
from torchtfutil.network.module_copies import deep_copy
from torchtfutil.network.torch_body import GivenInputs


@pickled_by_name
@dataclass
class TorchBuilder(Builder):
    """`func` is an `nn.Module` class, factory or instance, or a function of tensors."""

    func: Any
    input_shapes: list[list[int | None]]
    input_dtypes: list[torch.dtype] | None
    # If `func` is an instance: its trainables, which a copy made while it is frozen would lose.
    trainables: set[str] | None = None

    def __post_init__(self) -> None:
        self.func_name = getattr(self.func, "__name__", type(self.func).__name__)

    @classmethod
    def from_kwargs(
        cls, func: Any, kwargs: dict[str, Any], previous: Builder | None
    ) -> "TorchBuilder":
        """Takes the input description out of `kwargs`, or else from the `previous` builder."""
        if inspect.isbuiltin(func):
            raise Error(f"{func.__name__} has no Python signature. Wrap it in a function of yours.")
        shapes, dtypes = kwargs.pop("input_shapes", None), kwargs.pop("input_dtypes", None)
        if isinstance(previous, cls):
            shapes = previous.input_shapes if shapes is None else shapes
            dtypes = previous.input_dtypes if dtypes is None else dtypes
        if not _is_list_of_shapes(shapes):
            raise Error(
                "A torch module or function needs input_shapes=, with one shape an input and None "
                f"for a free axis, such as [[None, 3, 32, 32]]; got {shapes!r}."
            )
        if dtypes is not None:
            if not isinstance(dtypes, list | tuple) or len(dtypes) != len(shapes):
                raise Error(f"input_dtypes must list one type for each of {shapes}.")
            dtypes = [as_torch_dtype(each) for each in dtypes]
        return cls(func, [[n if n is None else int(n) for n in shape] for shape in shapes], dtypes)

    def build(
        self,
        name: str,
        static_kwargs: Mapping[str, Any],
        device: torch.device,
        components: Mapping[str, BuiltNetwork],
    ) -> Body:
        func, inputs = self.func, GivenInputs(self.input_shapes, self.input_dtypes)
        with modes.holding(modes.building_on, device):
            if not isinstance(func, nn.Module | type) and _takes_inputs(func, static_kwargs):
                return FunctionBody(name, func, inputs, static_kwargs, device, components)
            trainables = set(self.trainables or ())
            if isinstance(func, nn.Module):
                self.trainables = trainables
            return ModuleBody(name, func, inputs, static_kwargs, device, trainables)

    def state(self) -> dict[str, Any]:
        return {"torch_builder": self}

    def variant(self, kwargs: dict[str, Any]) -> "TorchBuilder":
        func = deep_copy(self.func) if isinstance(self.func, nn.Module) else self.func
        return replace(self.from_kwargs(func, kwargs, self), trainables=self.trainables)

    def updated(self, variant: "TorchBuilder") -> "TorchBuilder":
        if isinstance(self.func, nn.Module):
            return replace(variant, func=self.func, trainables=self.trainables)
        return variant


def _takes_inputs(function: Any, static_kwargs: Mapping[str, Any]) -> bool:
    """A factory's required parameters are all static arguments; a build function's are not."""
    return any(
        p.kind <= p.VAR_POSITIONAL and p.default is p.empty and p.name not in static_kwargs
        for p in inspect.signature(function).parameters.values()
    )


def _is_list_of_shapes(shapes: Any) -> bool:
    def is_shape(shape: Any) -> bool:
        return isinstance(shape, list | tuple) and all(
            size is None or (isinstance(size, numbers.Integral) and int(size) >= 0)
            for size in shape
        )

    return isinstance(shapes, list | tuple) and len(shapes) > 0 and all(map(is_shape, shapes))
