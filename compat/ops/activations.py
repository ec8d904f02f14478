"""Activation functions, biases and simple normalisation."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from torchtfutil.compat.ir import dtypes, shapes
from torchtfutil.compat.kernels import math_kernels
from torchtfutil.compat.ops import arithmetic, arrangement, reductions, types
from torchtfutil.compat.ops.arithmetic import unary
from torchtfutil.compat.ops.registry import either, tf
from torchtfutil.compat.ops.types import emit_like
from torchtfutil.compat.trace.conversion import as_ints, as_number, convert, convert_alike
from torchtfutil.compat.trace.tensor import Tensor


def activation(op: str, function: Any) -> Callable[..., Tensor]:
    apply = unary(op, function, ints=function in (torch.relu, F.relu6))
    return lambda features, name=None: apply(features, name)


tanh = tf("tanh", "math.tanh", "nn.tanh")(unary("Tanh", torch.tanh))
sigmoid = tf("sigmoid", "math.sigmoid", "nn.sigmoid")(unary("Sigmoid", torch.sigmoid))
relu = tf("nn.relu")(activation("Relu", torch.relu))
elu = tf("nn.elu")(activation("Elu", math_kernels.elu))
selu = tf("nn.selu")(activation("Selu", math_kernels.selu))
swish = tf("nn.swish")(activation("swish", F.silu))
softplus = tf("nn.softplus", "math.softplus")(activation("Softplus", F.softplus))
softsign = tf("nn.softsign", "math.softsign")(activation("Softsign", F.softsign))
relu6 = tf("nn.relu6")(activation("Relu6", F.relu6))


@tf("nn.leaky_relu")
def leaky_relu(features: Any, alpha: Any = 0.2, name: str | None = None) -> Tensor:
    x = convert(features)
    x = types.cast(x, dtypes.float32) if x.dtype.is_integer else x
    if isinstance(alpha, Tensor) and (alpha.value is None or alpha.static_shape != ()):
        return arithmetic.maximum(x * alpha, x, name, op="LeakyRelu")
    return emit_like("LeakyRelu", F.leaky_relu, x, as_number(alpha), name=name)


@tf("nn.crelu")
def crelu(features: Any, name: str | None = None, axis: Any = -1) -> Tensor:
    x = convert(features)
    return relu(arrangement.concat([x, arithmetic.negative(x)], axis), name)


def over_classes(op: str, function: Any) -> Callable[..., Tensor]:
    def apply(logits: Any, axis: Any = None, name: str | None = None, dim: Any = None) -> Tensor:
        x, axis = convert(logits), either(axis, dim)
        axis = shapes.positive_axis(-1 if axis is None else as_ints(axis)[0], x.rank)
        return emit_like(op, function, x, axis, name=name)

    return apply


softmax = tf("nn.softmax", "math.softmax")(over_classes("Softmax", torch.softmax))
log_softmax = over_classes("LogSoftmax", torch.log_softmax)
tf("nn.log_softmax", "math.log_softmax")(log_softmax)


@tf("nn.bias_add")
def bias_add(value: Any, bias: Any, data_format: Any = None, name: str | None = None) -> Tensor:
    x, b = convert_alike(value, bias)
    channels_first = (data_format or "").startswith("NC")
    return add_along(x, b, 1 if channels_first else x.rank - 1, name)


def add_along(x: Tensor, bias: Tensor, axis: int, name: str | None = None) -> Tensor:
    shapes.merge(bias.dims, (x.dims[axis],))
    column = bias[(slice(None),) + (None,) * (x.rank - 1 - axis)]
    return arithmetic.add(x, column, name, op="BiasAdd")


@tf("nn.l2_normalize", "math.l2_normalize", "linalg.l2_normalize")
def l2_normalize(
    x: Any, axis: Any = None, epsilon: Any = 1e-12, name: str | None = None, dim: Any = None
) -> Tensor:
    x = convert(x)
    energy = reductions.reduce_sum(x * x, either(axis, dim), keepdims=True)
    scale = arithmetic.rsqrt(arithmetic.maximum(energy, epsilon))
    return arithmetic.multiply(x, scale, name, op="l2_normalize")
