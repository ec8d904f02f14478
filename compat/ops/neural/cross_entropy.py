"""tf.nn's losses, which give one value for each example or element."""

import math
from typing import Any

from torchtfutil.compat.ir import shapes
from torchtfutil.compat.kernels import neural_kernels
from torchtfutil.compat.ops import arithmetic, reductions, types
from torchtfutil.compat.ops.activations import log_softmax, softplus
from torchtfutil.compat.ops.arithmetic import exp, log
from torchtfutil.compat.ops.registry import either, tf
from torchtfutil.compat.trace import Tensor, convert, convert_alike, emit_like


def paired(logits: Any, labels: Any) -> list[Tensor]:
    logits, labels = convert_alike(logits, labels)
    shapes.merge(logits.static_shape, labels.static_shape)
    return [logits, labels]


@tf("nn.l2_loss")
def l2_loss(t: Any, name: str | None = None) -> Tensor:
    x = convert(t)
    return arithmetic.multiply(reductions.reduce_sum(x * x), 0.5, name, op="L2Loss")


@tf("nn.sigmoid_cross_entropy_with_logits")
def sigmoid_cross_entropy(*, labels: Any, logits: Any, name: str | None = None) -> Tensor:
    return weighted_cross_entropy(labels, logits, 1.0, name)


@tf("nn.weighted_cross_entropy_with_logits")
def weighted_cross_entropy(
    labels: Any = None,
    logits: Any = None,
    pos_weight: Any = None,
    name: str | None = None,
    targets: Any = None,
) -> Tensor:
    x, z = paired(logits, either(labels, targets))
    if_true, if_false = softplus(arithmetic.negative(x)) * pos_weight, softplus(x)
    return arithmetic.add(if_true * z, if_false * arithmetic.subtract(1, z), name)


@tf("nn.softmax_cross_entropy_with_logits_v2")
def softmax_cross_entropy_v2(
    labels: Any, logits: Any, axis: Any = None, name: str | None = None, dim: Any = None
) -> Tensor:
    x, axis = convert(logits), either(axis, dim)
    axis = -1 if axis is None else axis
    labels, scores = types.cast(labels, x.dtype), log_softmax(x, axis)
    loss = arithmetic.negative(reductions.reduce_sum(labels * scores, axis), name)
    # TensorFlow's gradient is softmax - labels, even if the labels do not add up to one.
    normalizer = reductions.reduce_mean(x - scores, axis)
    missing = types.stop_gradient(arithmetic.subtract(1, reductions.reduce_sum(labels, axis)))
    return loss + missing * (normalizer - types.stop_gradient(normalizer))


@tf("nn.softmax_cross_entropy_with_logits")
def softmax_cross_entropy(
    *, labels: Any, logits: Any, dim: Any = -1, name: str | None = None, axis: Any = None
) -> Tensor:
    axis = dim if axis is None else axis
    return softmax_cross_entropy_v2(types.stop_gradient(labels), logits, axis, name)


@tf("nn.sparse_softmax_cross_entropy_with_logits")
def sparse_softmax_cross_entropy(*, labels: Any, logits: Any, name: str | None = None) -> Tensor:
    return arithmetic.negative(class_scores(log_softmax(logits), labels), name)


def class_scores(scores: Tensor, labels: Any) -> Tensor:
    labels = convert(labels)
    if not labels.dtype.is_integer:
        raise TypeError(f"labels must be integers, got {labels.dtype.name}")
    shape = shapes.merge(scores.dims[:-1], labels.static_shape)
    return emit_like("scores", neural_kernels.class_scores, scores, labels, shape=shape)


@tf("nn.log_poisson_loss")
def log_poisson_loss(
    targets: Any, log_input: Any, compute_full_loss: bool = False, name: str | None = None
) -> Tensor:
    x, counts = paired(log_input, targets)
    loss = exp(x) - x * counts
    if not compute_full_loss:
        return loss
    stirling = counts * log(counts) - counts + log(counts * (2 * math.pi)) * 0.5
    is_small = arithmetic.logical_and(
        arithmetic.greater_equal(counts, 0), arithmetic.less_equal(counts, 1)
    )
    return loss + arithmetic.where_v2(is_small, 0.0, stirling)
