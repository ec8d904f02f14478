"""dnnlib's and tfutil's helpers and `fused_bias_act`, which pickles import but do not hold."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from torchtfutil.base.easydict import EasyDict
from torchtfutil.compat.ir import dtypes, shapes
from torchtfutil.compat.ops import activations, arithmetic, arrangement, tf_scopes, types
from torchtfutil.compat.ops.convolution import Layout, pool
from torchtfutil.compat.ops.registry import provide, relay
from torchtfutil.compat.ops.tf_variables import create_variable
from torchtfutil.compat.trace import Tensor, convert

provide("dnnlib", "EasyDict", "util.EasyDict")(EasyDict)
helper = partial(provide, "dnnlib.tflib dnnlib.tflib.tfutil tfutil")
helper("erfinv")(arithmetic.unary("erfinv", torch.erfinv))
helper("create_var_with_large_initial_value")(create_variable)


@helper()
def is_tf_expression(x: Any) -> bool:
    return isinstance(x, Tensor)


@helper()
def shape_to_list(shape: Any) -> list[int | None]:
    return shapes.TensorShape(shape).as_list()


@helper()
def flatten(x: Any) -> Tensor:
    return arrangement.reshape(x, [-1])


@helper()
def log2(x: Any) -> Tensor:
    return arithmetic.log(x) / math.log(2)


@helper()
def exp2(x: Any) -> Tensor:
    return arithmetic.exp(convert(x) * math.log(2))


@helper()
def lerp(a: Any, b: Any, t: Any) -> Any:
    with tf_scopes.name_scope("Lerp"):
        return (b - a) * t + a


@helper()
def lerp_clip(a: Any, b: Any, t: Any) -> Any:
    with tf_scopes.name_scope("LerpClip"):
        return (b - a) * arithmetic.clip_by_value(t, 0.0, 1.0) + a


@helper()
def absolute_name_scope(scope: str) -> Any:
    return tf_scopes.name_scope(f"{scope}/")


@helper()
def absolute_variable_scope(scope: str, **kwargs: Any) -> Any:
    target = relay(tf_scopes.absolute_scope, name=scope, **kwargs)
    return tf_scopes.variable_scope(target, auxiliary_name_scope=False)


@helper("convert_images_from_uint8", "convert_3d_images_from_uint8")
def convert_images_from_uint8(
    images: Any, drange: Any = (-1, 1), nhwc_to_nchw: bool = False, *, nhwdc_to_nchwd: bool = False
) -> Tensor:
    x, (low, high) = types.cast(images, dtypes.float32), drange
    x = Layout(None, x.rank - 2).enter(x) if nhwc_to_nchw or nhwdc_to_nchwd else x
    return x * ((high - low) / 255) + low


@helper("convert_images_to_uint8", "convert_3d_images_to_uint8")
def convert_images_to_uint8(
    images: Any,
    drange: Any = (-1, 1),
    nchw_to_nhwc: bool = False,
    shrink: int = 1,
    uint8_cast: bool = True,
    *,
    nchwd_to_nhwdc: bool = False,
) -> Tensor:
    x, (low, high) = types.cast(images, dtypes.float32), drange
    if shrink > 1:
        layout = Layout.of(x.rank - 2, channels_first=True)
        x = pool(layout, x, "avg", shrink, shrink, "VALID")
    if nchw_to_nhwc or nchwd_to_nhwdc:
        x = arrangement.transpose(x, [0, *range(2, x.rank), 1])
    gain = 255 / (high - low)
    x = x * gain + (0.5 - low * gain)
    return types.cast(arithmetic.clip_by_value(x, 0, 255), "uint8") if uint8_cast else x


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
