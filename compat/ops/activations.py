"""Activation functions, biases and simple normalisation."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from torchtfutil.compat.ir import dtypes, shapes
from torchtfutil.compat.kernels import math_kernels
from torchtfutil.compat.ops import arithmetic, arrangement, reductions, types
from torchtfutil.compat.ops.registry import either, member, tf
from torchtfutil.compat.trace import Tensor, convert, convert_alike, emit_like
from torchtfutil.compat.trace.conversion import as_ints


def activation(op: str, function: Any) -> Callable[..., Tensor]:
    apply = arithmetic.unary(op, function, ints=function in (torch.relu, F.relu6))
    return lambda features, name=None: apply(features, name)


tanh = tf("tanh", "math.tanh", "nn.tanh")(arithmetic.unary("Tanh", torch.tanh))
sigmoid = tf("sigmoid", "math.sigmoid", "nn.sigmoid")(arithmetic.unary("Sigmoid", torch.sigmoid))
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
    if isinstance(alpha, Tensor) and (alpha.constant is None or alpha.static_shape != ()):
        return arithmetic.maximum(x * alpha, x, name, op="LeakyRelu")
    slope = float(alpha.number() if isinstance(alpha, Tensor) else alpha)
    return emit_like("LeakyRelu", F.leaky_relu, x, slope, name=name)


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


@tf("keras.activations.relu")
def keras_relu(x: Any, alpha: Any = 0.0, max_value: Any = None, threshold: Any = 0) -> Tensor:
    x = convert(x)
    y = arithmetic.where_v2(arithmetic.greater(x, threshold), x, (x - threshold) * alpha)
    return y if max_value is None else arithmetic.minimum(y, max_value)


@tf("keras.activations.elu")
def keras_elu(x: Any, alpha: Any = 1.0) -> Tensor:
    y = elu(x)
    return arithmetic.where_v2(arithmetic.greater(x, 0), y, y * alpha)


_SHARED_WITH_KERAS = ("relu", "elu", "selu", "tanh", "sigmoid", "softmax", "softplus", "softsign")
_BY_KERAS_NAME = {"linear": lambda x: x} | {n: member(f"nn.{n}") for n in _SHARED_WITH_KERAS}
for _name in _BY_KERAS_NAME.keys() - {"relu", "elu"}:  # in Keras, these two take more arguments
    tf(f"keras.activations.{_name}")(_BY_KERAS_NAME[_name])


@tf("keras.activations.get")
def activation_named(choice: Any) -> Callable[[Tensor], Tensor]:
    if callable(choice):
        return choice
    if (choice or "linear") not in _BY_KERAS_NAME:
        raise ValueError(f"there is no activation named {choice!r}")
    return _BY_KERAS_NAME[choice or "linear"]
