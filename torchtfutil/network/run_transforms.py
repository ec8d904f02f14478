"""The functions and factors that `run` applies to inputs and outputs."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from torchtfutil.base.arrays import as_tensor, as_torch_dtype
from torchtfutil.base.devices import home_of
from torchtfutil.base.dotted_names import import_obj
from torchtfutil.base.errors import Error, whole_number
from torchtfutil.base.maths import saturate_cast
from torchtfutil.base.pixel_ranges import shrink_images
from torchtfutil.base.transfers import upload
from torchtfutil.network import probes

Transform = Mapping[str, Any] | Callable[..., Any] | None


@dataclass
class OutOptions:
    """The `out_` keywords of one `run`."""

    mul: Any
    add: Any
    shrink: int
    dtype: Any
    _operands: dict[Any, torch.Tensor] = field(default_factory=dict)  # each is uploaded once

    def __post_init__(self) -> None:
        whole_number(self.shrink, "out_shrink", 1)
        if self.dtype is not None:
            self.dtype = as_torch_dtype(self.dtype)

    def are_given(self) -> bool:
        return bool(np.any(self.mul != 1) or np.any(self.add != 0) or self.shrink > 1 or self.dtype)

    def applied(self, y: torch.Tensor) -> torch.Tensor:
        if np.any(self.mul != 1):
            y = y * self._operand(self.mul, "out_mul", y)
        if np.any(self.add != 0):
            y = y + self._operand(self.add, "out_add", y)
        y = shrink_images(y, int(self.shrink))
        if self.dtype is None:
            return y
        if y.is_floating_point() and not self.dtype.is_floating_point:
            y = y if self.dtype == torch.bool else y.round()
        return saturate_cast(y.to(home_of(self.dtype, y.device)), self.dtype)

    def _operand(self, value: Any, name: str, y: torch.Tensor) -> torch.Tensor:
        if (key := (name, y.device, y.dtype, y.shape)) not in self._operands:
            self._operands[key] = _as_operand(value, name, y)
        return self._operands[key]


def _as_operand(value: Any, name: str, like: torch.Tensor) -> torch.Tensor:
    dtype = like.dtype if like.is_floating_point() else torch.float32
    operand = as_tensor(value, name).to(dtype)
    if any(a not in (1, b) for a, b in zip(operand.shape[::-1], like.shape[::-1], strict=False)):
        raise Error(f"{name} has shape {list(operand.shape)}, and the output {list(like.shape)}.")
    # A scalar needs no upload: torch passes it to the GPU's kernel as an argument.
    return operand if operand.is_cpu and not operand.ndim else upload(operand, like.device)


def transformed(name: str, transform: Any, tensors: Sequence[Any]) -> list[Any]:
    kwargs = dict(transform) if isinstance(transform, Mapping) else {"func": transform}
    function = kwargs.pop("func", None)
    function = import_obj(function) if isinstance(function, str) else function
    if not callable(function):
        raise Error(f"{name} must be a function, or a dict with one under 'func'.")
    if inspect.isfunction(function):
        probes.check_arguments(name, inspect.signature(function).bind, *tensors, **kwargs)
    result = function(*tensors, **kwargs)
    results = list(result) if isinstance(result, tuple | list) else [result]
    return [None if each is None else as_tensor(each, f"The result of {name}") for each in results]
