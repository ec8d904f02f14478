"""From a program's arrays to the values that a graph computes with, and back."""

from typing import Any

import numpy as np
import torch

from torchtfutil.base.arrays import as_tensor, to_numpy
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
    return value.detach().to(device, Context(None, device).compute_dtype(dtype.torch))


def to_array(value: torch.Tensor, dtype: DType) -> np.ndarray:
    """A copy, in the type that the graph declares."""
    if isinstance(value, Strings):
        return value.array.copy()
    return to_numpy(value if value.dtype == dtype.torch else value.to(dtype.torch))
