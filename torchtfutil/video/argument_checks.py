"""Checks of arguments, worded alike."""

import numbers
from collections.abc import Collection, Mapping
from typing import Any

import torch

from torchtfutil.base.arrays import as_tensor, dtype_name
from torchtfutil.base.errors import Error


def ranked(value: Any, what: str, ranks: Collection[int], expected: str) -> torch.Tensor:
    tensor = as_tensor(value, what)
    if tensor.ndim not in ranks:
        raise Error(f"{what} must be {expected}, but has shape {list(tensor.shape)}.")
    return tensor


def pairs_of_floats(tensor: torch.Tensor, what: str, meaning: str) -> torch.Tensor:
    if tensor.shape[-1:] != (2,):
        shape = list(tensor.shape)
        raise Error(f"{what} must have a last axis of 2 ({meaning}), but has shape {shape}.")
    if not tensor.is_floating_point():
        raise Error(f"{what} must be floating-point, but is {dtype_name(tensor.dtype)}.")
    return tensor


def whole_number(value: Any, what: str, least: int) -> int:
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise Error(f"{what} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def named(values: Any, what: str) -> Mapping[str, Any]:
    if not isinstance(values, Mapping):
        raise Error(f"{what} must be a dict from names to tensors, not {type(values).__name__}.")
    for name in values:
        if not isinstance(name, str):
            raise Error(f"The keys of {what} must be names, but one is {name!r}.")
    return values
