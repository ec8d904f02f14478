"""dnnlib's and tfutil's helpers and `fused_bias_act`, which pickles import but do not hold."""

import math
from collections.abc import Callable
from typing import Any

from torchtfutil.base.easydict import EasyDict
from torchtfutil.compat.ir import shapes
from torchtfutil.compat.ops import activations, arithmetic, arrangement, tf_scopes
from torchtfutil.compat.ops.registry import Member, provide
from torchtfutil.compat.trace.conversion import convert
from torchtfutil.compat.trace.tensor import Tensor

provide("dnnlib", "EasyDict", "util.EasyDict")(EasyDict)


def tflib_name(*names: str) -> Callable[[Member], Member]:
    def register(member: Member) -> Member:
        for home in ("dnnlib.tflib", "dnnlib.tflib.tfutil", "tfutil"):
            provide(home, *names)(member)
        return member

    return register


def helper(function: Member) -> Member:
    return tflib_name(function.__name__)(function)  # type: ignore[attr-defined]


@helper
def is_tf_expression(x: Any) -> bool:
    return isinstance(x, Tensor)


@helper
def shape_to_list(shape: Any) -> list[int | None]:
    return shapes.TensorShape(shape).as_list()


@helper
def flatten(x: Any) -> Tensor:
    return arrangement.reshape(x, [-1])


@helper
def log2(x: Any) -> Tensor:
    return arithmetic.log(x) / math.log(2)


@helper
def exp2(x: Any) -> Tensor:
    return arithmetic.exp(convert(x) * math.log(2))


@helper
def lerp(a: Any, b: Any, t: Any) -> Any:
    with tf_scopes.name_scope("Lerp"):
        return (b - a) * t + a


@helper
def lerp_clip(a: Any, b: Any, t: Any) -> Any:
    with tf_scopes.name_scope("LerpClip"):
        return (b - a) * arithmetic.clip_by_value(t, 0.0, 1.0) + a


_ROOT_2 = math.sqrt(2)
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor] | None, float]] = {  # function, default gain
    "linear": (None, 1),
    "relu": (activations.relu, _ROOT_2),
    "lrelu": (activations.leaky_relu, _ROOT_2),
    "tanh": (activations.tanh, 1),
    "sigmoid": (activations.sigmoid, 1),
    "elu": (activations.elu, 1),
    "selu": (activations.selu, 1),
    "softplus": (activations.softplus, 1),
    "swish": (activations.swish, _ROOT_2),
}


@provide("dnnlib.tflib.ops.fused_bias_act", "fused_bias_act")
def fused_bias_act(
    x: Any,
    b: Any = None,
    axis: int = 1,
    act: str = "linear",
    alpha: Any = None,
    gain: Any = None,
    clamp: Any = None,
    impl: str = "cuda",
) -> Tensor:
    if isinstance(clamp, str):  # StyleGAN2's version has no clamp, and takes impl in its place
        clamp = None
    if act not in _ACTIVATIONS:
        raise ValueError(f"fused_bias_act has no activation {act!r}")
    (function, default_gain), y = _ACTIVATIONS[act], convert(x)
    if b is not None and (bias := convert(b, y.dtype)).dims != (0,):
        y = activations.add_along(y, bias, shapes.positive_axis(axis, y.rank))
    if function is not None:
        y = function(y, alpha) if act == "lrelu" and alpha is not None else function(y)
    gain = default_gain if gain is None else gain
    y = y * gain if isinstance(gain, Tensor) or gain != 1 else y
    return y if clamp is None else arithmetic.clip_by_value(y, -clamp, clamp)
