"""The functions and factors that `run` applies to inputs and outputs."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from torchtfutil.base.arrays import as_tensor
from torchtfutil.base.dotted_names import import_obj
from torchtfutil.base.errors import Error
from torchtfutil.base.transfers import upload
from torchtfutil.network import probes

Transform = Mapping[str, Any] | Callable[..., Any] | None


def as_operand(value: Any, name: str, like: torch.Tensor) -> torch.Tensor:
    dtype = like.dtype if like.is_floating_point() else torch.float32
    operand = as_tensor(value, name).to(dtype)
    if any(a not in (1, b) for a, b in zip(operand.shape[::-1], like.shape[::-1], strict=False)):
        raise Error(f"{name} has shape {list(operand.shape)}, and the output {list(like.shape)}.")
    # A GPU's kernels take a CPU's scalar as an argument.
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
