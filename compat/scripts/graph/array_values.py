"""From a program's arrays to the values that a graph computes with, and back."""

from typing import Any

import numpy as np
import torch

from torchtfutil.base.arrays import as_tensor, to_numpy
from torchtfutil.base.devices import home_of
from torchtfutil.base.known_values import known, upload_known
from torchtfutil.compat.ir import dtypes
from torchtfutil.compat.ir.blocks import Context
from torchtfutil.compat.ir.dtypes import DType
from torchtfutil.compat.kernels.string_values import Strings, strings


def from_array(value: Any, dtype: DType, device: torch.device) -> torch.Tensor:
    """The result may share the array's memory."""
    if dtype is dtypes.string:
        return strings(value)
    if not isinstance(value, torch.Tensor):
        value = as_tensor(np.asarray(value, dtype.as_numpy_dtype), "The value")
    kind = Context(None, device).compute_dtype(dtype.torch)
    if not value.is_cpu:
        return value.detach().to(home_of(kind, device)).to(kind)
    return upload_known(value.detach().to(kind), device)


def to_array(value: torch.Tensor, dtype: DType) -> np.ndarray:
    """A copy, in the type that the graph declares."""
    if isinstance(value, Strings):
        return value.array.copy()
    value = known(value)
    return to_numpy(value if value.dtype == dtype.torch else value.to(dtype.torch))


def to_fetched(value: torch.Tensor, dtype: DType) -> Any:
    """As `Session.run` gives it."""
    array = to_array(value, dtype)
    if array.size == 1 and array.ndim and dtype is not dtypes.string:
        return array.view(_OneNumber)
    return array[()]


class _OneNumber(np.ndarray):
    """Programs print a loss of shape [1] with `%g`, which NumPy no longer allows."""

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __repr__(self) -> str:
        return repr(np.asarray(self))

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        array = np.asarray(array)
        return array.view(_OneNumber) if array.size == 1 and array.ndim else array[()]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)
