"""Element-wise arithmetic, comparisons and matrix products."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch

from torchtfutil.compat.ir import dtypes, shapes
from torchtfutil.compat.ir.kernel import kernel_of
from torchtfutil.compat.kernels import math_kernels, string_kernels
from torchtfutil.compat.ops.registry import tf, tf_math
from torchtfutil.compat.ops.types import cast, conj, stop_gradient
from torchtfutil.compat.trace import (
    CONTEXT,
    Tensor,
    conversion,
    convert,
    convert_alike,
    emit,
    emit_like,
)

Op = Callable[..., Tensor]


def unary(op: str, function: Any, dtype: dtypes.DType | None = None, ints: bool = False) -> Op:
    def apply(x: Any, name: str | None = None) -> Tensor:
        x = convert(x)
        if (x.dtype.is_integer and not ints) or x.dtype is dtypes.string:
            raise TypeError(f"{op} needs floating-point values, got {x.dtype.name}")
        return emit_like(op, function, x, dtype=dtype or x.dtype, name=name)

    return apply


def binary(op: str, function: Any, on_sizes: Any = None, dtype: dtypes.DType | None = None) -> Op:
    """`on_sizes` is the same operation for Python integers."""

    def apply(x: Any, y: Any, name: str | None = None, *, op: str = op) -> Tensor:
        x, y = convert_alike(x, y)
        shape = shapes.broadcast(x.static_shape, y.static_shape)
        if x.dtype is dtypes.string:
            if function not in string_kernels.IN_PLACE_OF:
                raise TypeError(f"{op} cannot take strings")
            args = (string_kernels.IN_PLACE_OF[function], CONTEXT, x, y)
            return emit(op, *args, shape=shape, dtype=dtype or x.dtype, name=name)
        if x.dtype.is_complex and function in (math_kernels.maximum, math_kernels.minimum):
            raise TypeError(f"{op} cannot take complex numbers, which have no order")
        if on_sizes and (x.sizes or y.sizes):
            a, b = conversion.python_sizes(x), conversion.python_sizes(y)
            if a and b:
                pairs = [(a[i % len(a)], b[i % len(b)]) for i in range(max(len(a), len(b)))]
                sizes = [conversion.combine_sizes(on_sizes, *pair) for pair in pairs]
                return conversion.from_sizes(sizes, x.dtype, scalar=shape == ())
        other: Any = y
        is_number = y.static_shape == () and not (y.dtype.is_complex or y.dtype.name == "uint64")
        if kernel_of(function).takes_number and y.constant is not None and is_number:
            other = y.number()
        return emit(op, function, x, other, shape=shape, dtype=dtype or x.dtype, name=name)

    return apply


add = tf_math("add")(binary("Add", torch.add, operator.add))
subtract = tf_math("subtract")(binary("Sub", torch.sub, operator.sub))
multiply = tf_math("multiply")(binary("Mul", torch.mul, operator.mul))
floordiv = tf_math("floordiv")(binary("floordiv", math_kernels.floor_divide, operator.floordiv))
tf("floor_div")(floordiv)
mod = tf_math("mod", "floormod")(binary("FloorMod", torch.remainder, operator.mod))
_power = binary("Pow", torch.pow)
maximum = tf_math("maximum")(binary("Maximum", math_kernels.maximum, max))
minimum = tf_math("minimum")(binary("Minimum", math_kernels.minimum, min))
_real_divide = binary("truediv", torch.div)

equal = tf_math("equal")(binary("Equal", torch.eq, dtype=dtypes.bool_))
not_equal = tf_math("not_equal")(binary("NotEqual", torch.ne, dtype=dtypes.bool_))
less = tf_math("less")(binary("Less", torch.lt, dtype=dtypes.bool_))
less_equal = tf_math("less_equal")(binary("LessEqual", torch.le, dtype=dtypes.bool_))
greater = tf_math("greater")(binary("Greater", torch.gt, dtype=dtypes.bool_))
greater_equal = tf_math("greater_equal")(binary("GreaterEqual", torch.ge, dtype=dtypes.bool_))
logical_and = tf_math("logical_and")(binary("LogicalAnd", torch.logical_and))
logical_or = tf_math("logical_or")(binary("LogicalOr", torch.logical_or))
logical_xor = tf_math("logical_xor")(binary("LogicalXor", torch.logical_xor))
logical_not = tf_math("logical_not")(unary("LogicalNot", torch.logical_not))

negative = tf_math("negative")(unary("Neg", torch.neg, ints=True))
tf_math("square")(unary("Square", torch.square, ints=True))
round_ = tf_math("round")(unary("Round", torch.round, ints=True))
rsqrt = tf_math("rsqrt")(unary("Rsqrt", math_kernels.rsqrt))
sqrt = tf_math("sqrt")(unary("Sqrt", math_kernels.sqrt))
tf_math("reciprocal")(unary("Reciprocal", math_kernels.reciprocal))
exp, log, log1p, sin, cos, floor, ceil = (
    tf_math(name)(unary(name.title(), getattr(torch, name)))
    for name in ("exp", "log", "log1p", "sin", "cos", "floor", "ceil")
)


@tf_math("abs")
def absolute(x: Any, name: str | None = None) -> Tensor:
    x = convert(x)
    return unary("Abs", torch.abs, x.dtype.real_dtype, ints=True)(x, name)


@tf_math("sign")
def sign(x: Any, name: str | None = None) -> Tensor:
    x = convert(x)
    return unary("Sign", torch.sgn if x.dtype.is_complex else torch.sign, ints=True)(x, name)


@tf("realdiv")
@tf_math("truediv", "divide")
def truediv(x: Any, y: Any, name: str | None = None, *, op: str = "truediv") -> Tensor:
    x, y = convert_alike(x, y)
    if x.dtype.is_integer:
        dtype = dtypes.float32 if x.dtype.size <= 2 else dtypes.float64
        x, y = cast(x, dtype), cast(y, dtype)
    return _real_divide(x, y, name, op=op)


@tf_math("pow")
def power(x: Any, y: Any, name: str | None = None, *, op: str = "Pow") -> Tensor:
    x, y = convert_alike(x, y)
    if y.dtype.is_floating and y.constant is None:  # where x <= 0, TensorFlow's gradient by y is 0
        y = where_v2(greater(x, 0), y, stop_gradient(y))
    return _power(x, y, name, op=op)


@tf_math("squared_difference")
def squared_difference(x: Any, y: Any, name: str | None = None) -> Tensor:
    difference = subtract(x, y)
    return multiply(conj(difference), difference, name, op="SquaredDifference")


@tf_math("add_n")
def add_n(inputs: Any, name: str | None = None) -> Tensor:
    *leading, last = convert_alike(*inputs)
    return add(functools.reduce(add, leading), last, name, op="AddN") if leading else last


@tf("clip_by_value")
def clip_by_value(
    t: Any, clip_value_min: Any, clip_value_max: Any, name: str | None = None
) -> Tensor:
    return maximum(minimum(convert(t), clip_value_max), clip_value_min, name, op="clip_by_value")


@tf("where_v2")
def where_v2(condition: Any, x: Any = None, y: Any = None, name: str | None = None) -> Tensor:
    if x is None and y is None:
        return _coordinates(convert(condition), name)
    condition, (x, y) = convert(condition, dtypes.bool_), convert_alike(x, y)
    shape = functools.reduce(shapes.broadcast, (each.static_shape for each in (condition, x, y)))
    return emit("Select", torch.where, condition, x, y, shape=shape, dtype=x.dtype, name=name)


@tf("where")
def where(condition: Any, x: Any = None, y: Any = None, name: str | None = None) -> Tensor:
    if x is None and y is None:
        return _coordinates(convert(condition), name)
    condition, (x, y) = convert(condition, dtypes.bool_), convert_alike(x, y)
    shape = shapes.merge(x.dims, y.dims)
    if condition.rank == 1:  # it picks whole rows, where broadcasting would pick columns
        condition = condition[(slice(None),) + (None,) * (x.rank - 1)]
    result = where_v2(condition, x, y, name)
    result.set_shape(shape)
    return result


def _coordinates(mask: Tensor, name: str | None) -> Tensor:
    shape = (None, mask.rank)
    return emit("Where", torch.nonzero, mask, shape=shape, dtype=dtypes.int64, name=name)


@tf("matmul", "linalg.matmul")
def matmul(
    a: Any,
    b: Any,
    transpose_a: bool = False,
    transpose_b: bool = False,
    adjoint_a: bool = False,
    adjoint_b: bool = False,
    a_is_sparse: bool = False,
    b_is_sparse: bool = False,
    name: str | None = None,
) -> Tensor:
    a, b = convert_alike(a, b)
    if (transpose_a and adjoint_a) or (transpose_b and adjoint_b):
        raise ValueError("matmul can take a matrix's transpose or its adjoint, not both")
    if min(a.rank, b.rank) < 2:
        raise ValueError(f"matmul needs matrices, got shapes {a.shape} and {b.shape}")
    a = matrix_transpose(a, conjugate=adjoint_a) if transpose_a or adjoint_a else a
    b = matrix_transpose(b, conjugate=adjoint_b) if transpose_b or adjoint_b else b
    shapes.merge(a.dims[-1:], b.dims[-2:-1])
    batch = shapes.known_rank(shapes.broadcast(a.dims[:-2], b.dims[:-2]))
    shape = (*batch, a.dims[-2], b.dims[-1])
    return emit_like("MatMul", torch.matmul, a, b, shape=shape, name=name)


@tf("matrix_transpose", "linalg.matrix_transpose", "linalg.transpose")
def matrix_transpose(a: Any, name: str | None = None, conjugate: bool = False) -> Tensor:
    x = conj(a) if conjugate else convert(a)
    shape = (*x.dims[:-2], x.dims[-1], x.dims[-2])
    return emit_like("transpose", torch.transpose, x, -1, -2, shape=shape, name=name)
