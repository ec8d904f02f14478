"""The two CUDA ops of StyleGAN2 and StyleGAN2-ADA, which any graph saved on a GPU has."""

from typing import Any

from torchtfutil.compat.graphs.gradient_ops import SELU_DEPTH, SELU_SLOPE
from torchtfutil.compat.ops import activations, arithmetic, creation, dnnlib, upfirdn
from torchtfutil.compat.ops.arithmetic import where_v2
from torchtfutil.compat.ops.arrangement import reshape, shape_of
from torchtfutil.compat.ops.convolution import IMAGES
from torchtfutil.compat.ops.registry import graph_op
from torchtfutil.compat.trace import Tensor, convert

#: By a node's `act`. The default, 0, is no activation.
ACTIVATIONS = "linear linear relu lrelu tanh sigmoid elu selu softplus swish".split()  # noqa: SIM905
# The slope above zero, and the depth of the floor below it.
_EXPONENTIAL = {"elu": (1.0, 1.0), "selu": (SELU_SLOPE, SELU_DEPTH)}


@graph_op("UpFirDn2D")
def resample(
    x: Tensor,
    k: Tensor,
    *,
    upx: int = 1,
    upy: int = 1,
    downx: int = 1,
    downy: int = 1,
    padx0: int = 0,
    padx1: int = 0,
    pady0: int = 0,
    pady1: int = 0,
) -> Tensor:
    widths = [[pady0, pady1], [padx0, padx1]]
    return upfirdn.resample_2d(IMAGES, x, k, [upy, upx], [downy, downx], widths)


@graph_op("FusedBiasAct")
def bias_and_activate(
    x: Tensor,
    b: Tensor,
    *references: Tensor,
    grad: int = 0,
    axis: int = 1,
    act: int = 0,
    alpha: float = 0.0,
    gain: float = 1.0,
    clamp: float = -1.0,
) -> Tensor:
    """With `grad`, it multiplies by that derivative of the activation, at an earlier node.

    ADA's `references` are that node's input and its result. StyleGAN2 has only the one it needs.
    """
    if len(references) not in (1, 2):
        raise ValueError(f"it takes 3 or 4 inputs, not {2 + len(references)}")
    if not (0 <= act < len(ACTIVATIONS) and 0 <= grad <= (2 if act else 1)):
        raise ValueError(f"there is no activation {act} with grad={grad}")
    name, limit = ACTIVATIONS[act], clamp if clamp >= 0 else None
    if not grad:
        return dnnlib.fused_bias_act(x, b, axis, name, alpha, gain, limit)
    at = references[0 if name == "swish" else -1]
    at = creation.zeros_like(x) if at.dims == (0,) else reshape(at, shape_of(x))
    if name == "swish":
        result, slopes = activations.swish(at) * gain, _swish_derivatives(at)
    else:
        result, slopes = at, _derivatives(name, at / (gain or 1.0), alpha)
    y = dnnlib.fused_bias_act(x, b, axis, gain=gain) * slopes[grad - 1]
    if limit is None:
        return y
    return where_v2(arithmetic.less(arithmetic.absolute(result), limit), y, 0)


def _derivatives(name: str, y: Tensor, alpha: float) -> tuple[Any, Any]:
    """The first and the second, where the activation has the value `y`."""
    if name in ("relu", "lrelu"):
        below = convert(alpha if name == "lrelu" else 0.0, y.dtype)
        return where_v2(arithmetic.greater(y, 0), 1, below), 0
    if name in _EXPONENTIAL:
        (slope, depth), is_below = _EXPONENTIAL[name], arithmetic.less(y, 0)
        return where_v2(is_below, y + depth, slope), where_v2(is_below, y + depth, 0)
    if name == "tanh":
        first = arithmetic.subtract(1, y * y)
        return first, first * y * -2
    if name == "linear":
        return 1, 0
    if name == "sigmoid":
        first = y - y * y
        return first, first - first * y * 2
    first = arithmetic.subtract(1, arithmetic.exp(y * -1))  # softplus
    return first, first - first * first


def _swish_derivatives(x: Tensor) -> tuple[Tensor, Tensor]:
    gate = activations.sigmoid(x)
    first, second = _derivatives("sigmoid", gate, 0.0)
    return gate + x * first, first * 2 + x * second
