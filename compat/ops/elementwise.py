"""Element-wise functions beyond arithmetic: trigonometry, special functions, bits and clipping."""

from typing import Any, NoReturn

import torch
import torch.nn.functional as F

from torchtfutil.compat.ir import dtypes, supervisor
from torchtfutil.compat.kernels import math_kernels
from torchtfutil.compat.ops import arithmetic, branches, creation, reductions, types
from torchtfutil.compat.ops.arithmetic import binary, unary
from torchtfutil.compat.ops.registry import named, tf, tf_math
from torchtfutil.compat.trace import Tensor, convert, convert_alike

for _name in (
    *("tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh"),
    *("expm1", "erf", "erfc", "digamma"),
):
    tf_math(_name)(unary(_name.title(), getattr(torch, _name)))
lgamma = tf_math("lgamma")(unary("Lgamma", torch.lgamma))
tf_math("rint")(unary("Rint", torch.round))
tf_math("log_sigmoid")(unary("LogSigmoid", F.logsigmoid))
for _name in ("i0", "i0e", "i1", "i1e"):
    tf(f"math.bessel_{_name}")(unary(f"Bessel{_name.title()}", getattr(torch.special, _name)))
is_finite, is_inf, is_nan = (
    tf(f"is_{kind}", f"math.is_{kind}", f"debugging.is_{kind}")(
        unary(f"Is{kind.title()}", getattr(torch, f"is{kind}"), dtypes.bool_)
    )
    for kind in ("finite", "inf", "nan")
)

divide_no_nan = tf("div_no_nan", "math.divide_no_nan")(
    binary("div_no_nan", math_kernels.divide_no_nan)
)
tf("math.multiply_no_nan")(binary("multiply_no_nan", math_kernels.multiply_no_nan))
tf("math.xdivy")(binary("Xdivy", math_kernels.xdivy))
tf("math.xlogy")(binary("Xlogy", math_kernels.xlogy))
tf("truncatediv")(binary("TruncateDiv", math_kernels.truncating_divide))
tf("truncatemod")(binary("TruncateMod", torch.fmod))

for _name in ("and", "or", "xor"):
    _function = getattr(torch, f"bitwise_{_name}")
    tf(f"bitwise.bitwise_{_name}")(binary(f"Bitwise{_name.title()}", _function))
tf("bitwise.invert")(unary("Invert", torch.bitwise_not, ints=True))


def _shift(op: str, function: Any) -> arithmetic.Op:
    def apply(x: Any, y: Any, name: str | None = None) -> Tensor:
        x, y = convert_alike(x, y)
        return binary(op, function)(x, arithmetic.clip_by_value(y, 0, 8 * x.dtype.size - 1), name)

    return apply


tf("bitwise.left_shift")(_shift("LeftShift", torch.bitwise_left_shift))
tf("bitwise.right_shift")(_shift("RightShift", torch.bitwise_right_shift))


@tf_math("atan2")
def atan2(y: Any, x: Any, name: str | None = None) -> Tensor:
    return binary("Atan2", torch.atan2)(y, x, name)


def _incomplete_gamma(op: str, function: Any) -> arithmetic.Op:
    def refuse(dy: Tensor) -> NoReturn:
        supervisor.unsupported(f"the gradient of tf.{op.lower()} by a")

    def apply(a: Any, x: Any, name: str | None = None) -> Tensor:
        a, x = convert_alike(a, x)
        if a.constant is None:  # torch has no gradient by `a`, so a backward pass meets this zero
            zero = branches.custom_gradient(lambda a: (creation.zeros_like(a), refuse))(a)
            a, x = types.stop_gradient(a), arithmetic.add(x, zero, op="operand")
        return binary(op, function)(a, x, name)

    return named(op.lower(), apply)


tf_math("igamma")(_incomplete_gamma("Igamma", torch.igamma))
tf_math("igammac")(_incomplete_gamma("Igammac", torch.igammac))


@tf_math("polygamma")
def polygamma(a: Any, x: Any, name: str | None = None) -> Tensor:
    return binary("Polygamma", math_kernels.polygamma)(a, x, name)


@tf_math("zeta")
def zeta(x: Any, q: Any, name: str | None = None) -> Tensor:
    return binary("Zeta", torch.special.zeta)(x, q, name)


@tf_math("lbeta")
def lbeta(x: Any, name: str | None = None) -> Tensor:
    total = lgamma(reductions.reduce_sum(x, -1))
    return arithmetic.subtract(reductions.reduce_sum(lgamma(x), -1), total, name)


@tf("div")
def div(x: Any, y: Any, name: str | None = None) -> Tensor:
    """Python 2's division, which floors integers."""
    x, y = convert_alike(x, y)
    return (arithmetic.floordiv if x.dtype.is_integer else arithmetic.truediv)(x, y, name, op="div")


@tf("math.reciprocal_no_nan")
def reciprocal_no_nan(x: Any, name: str | None = None) -> Tensor:
    return divide_no_nan(1, convert(x), name)


@tf_math("scalar_mul")
def scalar_mul(scalar: Any, x: Any, name: str | None = None) -> Tensor:
    return arithmetic.multiply(scalar, convert(x), name)


@tf_math("accumulate_n")
def accumulate_n(
    inputs: Any, shape: Any = None, tensor_dtype: Any = None, name: str | None = None
) -> Tensor:
    total = arithmetic.add_n([convert(x, tensor_dtype) for x in inputs], name)
    total.set_shape(shape)
    return total


@tf("math.polyval")
def polyval(coeffs: Any, x: Any, name: str | None = None) -> Tensor:
    x = convert(x)
    total = convert(coeffs[0], x.dtype) if coeffs else x * 0
    for coefficient in coeffs[1:]:
        total = total * x + coefficient
    return total


@tf("saturate_cast", "dtypes.saturate_cast")
def saturate_cast(value: Any, dtype: Any, name: str | None = None) -> Tensor:
    x, dtype = convert(value), dtypes.as_dtype(dtype)
    if float(x.dtype.min) < float(dtype.min):
        x = arithmetic.maximum(x, dtype.min)
    if float(x.dtype.max) > float(dtype.max):
        x = arithmetic.minimum(x, dtype.max)
    return types.cast(x, dtype, name)


@tf("clip_by_norm")
def clip_by_norm(t: Any, clip_norm: Any, axes: Any = None, name: str | None = None) -> Tensor:
    x = convert(t)
    energy = reductions.reduce_sum(x * x, axes, True)
    is_positive = arithmetic.greater(energy, 0)  # the root of zero has no finite gradient
    root = arithmetic.sqrt(arithmetic.where_v2(is_positive, energy, 1))
    length = arithmetic.where_v2(is_positive, root, energy)
    return arithmetic.truediv(x * clip_norm, arithmetic.maximum(length, clip_norm), name)


@tf("global_norm", "linalg.global_norm")
def global_norm(t_list: Any, name: str | None = None) -> Tensor:
    parts = [convert(x) for x in t_list if x is not None]
    return arithmetic.sqrt(arithmetic.add_n([reductions.reduce_sum(x * x) for x in parts]), name)


@tf("clip_by_global_norm")
def clip_by_global_norm(
    t_list: Any, clip_norm: Any, use_norm: Any = None, name: str | None = None
) -> tuple[list[Tensor | None], Tensor]:
    length = global_norm(t_list) if use_norm is None else convert(use_norm)
    # As in TensorFlow, an infinite norm turns everything into NaN.
    scale = arithmetic.minimum(arithmetic.truediv(clip_norm, length), 1) + (length - length)
    return [None if x is None else scale * x for x in t_list], length
