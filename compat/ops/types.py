"""Data types, casts, and the classes that source tests values against."""

from typing import Any

import torch

from torchtfutil.compat.ops.registry import tf
from torchtfutil.compat.trace import dtypes, kernels
from torchtfutil.compat.trace.conversion import convert
from torchtfutil.compat.trace.graph import CONTEXT, emit
from torchtfutil.compat.trace.shapes import Dimension, TensorShape
from torchtfutil.compat.trace.tensor import Tensor, Variable

for _name, _dtype in {**dtypes.BY_NAME, "half": dtypes.float16, "double": dtypes.float64}.items():
    tf(_name, f"dtypes.{_name}")(_dtype)
tf("as_dtype", "dtypes.as_dtype")(dtypes.as_dtype)
tf("DType")(dtypes.DType)
tf("Tensor")(Tensor)
tf("Variable")(Variable)
tf("Dimension")(Dimension)
tf("TensorShape")(TensorShape)
tf("newaxis")(None)
tf("__version__", "VERSION")("1.15.5")


@tf("disable_v2_behavior", "disable_eager_execution")
def keep_version_1_behavior() -> None:
    """There is no other."""


@tf("convert_to_tensor")
def convert_to_tensor(value: Any, dtype: Any = None, name: str | None = None) -> Tensor:
    return convert(value, dtype)


@tf("identity")
def identity(input: Any, name: str | None = None) -> Tensor:
    x = convert(input)
    shape = x.static_shape
    return emit(
        "Identity", kernels.identity, x, shape=shape, dtype=x.dtype, name=name, role="plumbing"
    )


@tf("stop_gradient")
def stop_gradient(input: Any, name: str | None = None) -> Tensor:
    x = convert(input)
    return emit("StopGradient", torch.detach, x, shape=x.static_shape, dtype=x.dtype, name=name)


@tf("cast", "dtypes.cast")
def cast(x: Any, dtype: Any, name: str | None = None) -> Tensor:
    x, dtype = convert(x), dtypes.as_dtype(dtype)
    if x.dtype is dtype:
        return x
    if x.sizes is not None and dtype in (dtypes.int32, dtypes.int64):
        return Tensor(x.static_shape, dtype, sizes=x.sizes)
    return retyped(x, dtype, name)


def retyped(x: Tensor, dtype: dtypes.DType, name: str | None = None) -> Tensor:
    args = (CONTEXT, x, dtype.torch)
    shape = x.static_shape
    return emit("Cast", kernels.cast, *args, shape=shape, dtype=dtype, name=name, role="plumbing")


@tf("to_float")
def to_float(x: Any, name: str | None = None) -> Tensor:
    return cast(x, dtypes.float32, name)


@tf("to_int32")
def to_int32(x: Any, name: str | None = None) -> Tensor:
    return cast(x, dtypes.int32, name)
