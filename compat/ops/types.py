"""Data types, casts, identities, and the classes that source passes to `isinstance`."""

import contextlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import fx

from torchtfutil.base.arrays import to_numpy
from torchtfutil.compat.ir import dtypes, shapes
from torchtfutil.compat.kernels import array_kernels, math_kernels, value_kernels
from torchtfutil.compat.kernels.string_values import Strings, for_caller
from torchtfutil.compat.ops.registry import tf, tf_math
from torchtfutil.compat.trace import CONTEXT, Operation, Tensor, convert, emit, emit_like, tracer

for _name, _dtype in {**dtypes.BY_NAME, "half": dtypes.float16, "double": dtypes.float64}.items():
    tf(_name, f"dtypes.{_name}")(_dtype)
tf("as_dtype", "dtypes.as_dtype")(dtypes.as_dtype)
tf("DType", "dtypes.DType")(dtypes.DType)
tf("Tensor")(Tensor)
tf("Dimension")(shapes.Dimension)
tf("TensorShape")(shapes.TensorShape)
tf("newaxis")(None)
tf("__version__", "VERSION", "version.VERSION")("1.15.5")


@tf("disable_v2_behavior", "disable_eager_execution")
def keep_version_1_behavior() -> None:
    """Does nothing, since only version 1's behaviour is offered."""


@tf("convert_to_tensor")
def convert_to_tensor(
    value: Any,
    dtype: Any = None,
    name: str | None = None,
    preferred_dtype: Any = None,
    dtype_hint: Any = None,
) -> Tensor:
    if dtype is None and (hint := dtype_hint or preferred_dtype):
        with contextlib.suppress(TypeError):
            return tracer.as_operation_result(convert(value, hint), name)
    return tracer.as_operation_result(convert(value, dtype), name)


@tf("is_tensor")
def is_tensor(x: Any) -> bool:
    return isinstance(x, Tensor) and not isinstance(x, Operation)


@tf("get_static_value")
def get_static_value(tensor: Any, partial: bool = False) -> Any:
    if not isinstance(tensor, Tensor):
        return tensor
    value = tracer.static_value(tensor)
    if isinstance(value, Strings):
        return for_caller(value)
    return None if value is None else to_numpy(value).astype(tensor.dtype.name)[()]


@tf("dimension_value", "compat.dimension_value")
def dimension_value(dimension: Any) -> Any:
    return dimension.value if isinstance(dimension, shapes.Dimension) else dimension


@tf("identity")
def identity(input: Any, name: str | None = None) -> Tensor:
    return emit_like("Identity", value_kernels.identity, convert(input), name=name, role="plumbing")


def identity_after(nodes: Iterable[fx.Node], x: Any, name: str | None = None) -> Tensor:
    """`x`, with a control dependency on `nodes`."""
    trace = tracer.current()
    with trace.changed(after=(*trace.after, *nodes)):
        return identity(x, name)


@tf("identity_n")
def identity_n(input: Any, name: str | None = None) -> list[Tensor]:
    return [identity(x, name) for x in input]


@tf("placeholder_with_default")
def placeholder_with_default(input: Any, shape: Any, name: str | None = None) -> Tensor:
    """Only a program can feed it. In stored source it is its default."""
    x, wanted = identity(input, name), shapes.as_shape(shape)
    x.set_shape(wanted)
    if tracer.in_program() and x.node is not None:
        x.static_shape = x.node.meta["shape"] = wanted
        x.known = None
    return x


@tf("stop_gradient")
def stop_gradient(input: Any, name: str | None = None) -> Tensor:
    return emit_like("StopGradient", torch.detach, convert(input), name=name)


def with_gradient_of(x: Tensor, value: Tensor) -> Tensor:
    """`value`, whose gradient goes to `x` unchanged."""
    shape = shapes.merge(x.static_shape, value.static_shape)
    return emit("Identity", math_kernels.pass_through, x, value, shape=shape, dtype=value.dtype)


@tf("cast", "dtypes.cast")
def cast(x: Any, dtype: Any, name: str | None = None) -> Tensor:
    x, dtype = convert(x), dtypes.as_dtype(dtype)
    if x.dtype is dtype:
        return x
    if dtypes.string in (x.dtype, dtype):
        raise TypeError("tf.cast does not convert strings; use tf.as_string or tf.string_to_number")
    if x.sizes is not None and dtype in (dtypes.int32, dtypes.int64):
        return Tensor(x.static_shape, dtype, sizes=x.sizes)
    if x.dtype.is_complex and not dtype.is_complex:
        x = real(x)
    return retyped(x, dtype, name)


def retyped(x: Tensor, dtype: dtypes.DType, name: str | None = None) -> Tensor:
    """Casts even if `x` is declared to have that type, since torch may have widened it."""
    args = (value_kernels.cast, CONTEXT, x, dtype.torch)
    return emit("Cast", *args, shape=x.static_shape, dtype=dtype, name=name, role="plumbing")


def _cast_to(dtype: str) -> Any:
    return lambda x, name=None: cast(x, dtype, name)


for _name in ("float", "double", "bfloat16", "int32", "int64", "complex64", "complex128"):
    tf(f"to_{_name}")(_cast_to(_name))


@tf("bitcast")
def bitcast(input: Any, type: Any, name: str | None = None) -> Tensor:
    x, dtype = convert(input), dtypes.as_dtype(type)
    dims = x.dims
    if x.dtype.size > dtype.size:
        dims = (*dims, x.dtype.size // dtype.size)
    elif x.dtype.size < dtype.size:
        shapes.merge(dims[-1:], (dtype.size // x.dtype.size,))
        dims = dims[:-1]
    args = (CONTEXT, x, x.dtype.torch, dtype.torch)
    return emit("Bitcast", array_kernels.bitcast, *args, shape=dims, dtype=dtype, name=name)


@tf_math("real")
def real(input: Any, name: str | None = None) -> Tensor:
    x = convert(input)
    return emit_like("Real", torch.real, x, dtype=x.dtype.real_dtype, name=name)


@tf_math("conj")
def conj(x: Any, name: str | None = None) -> Tensor:
    x = convert(x)
    return emit_like("Conj", torch.conj_physical, x, name=name) if x.dtype.is_complex else x
