"""`tf.losses`: losses that are weighted, reduced and put into a collection."""

from typing import Any, NamedTuple

from torchtfutil.compat.ir import dtypes, shapes
from torchtfutil.compat.ops import activations, arithmetic, arrangement, creation, tf_scopes, types
from torchtfutil.compat.ops.arithmetic import log, subtract
from torchtfutil.compat.ops.neural import cross_entropy
from torchtfutil.compat.ops.neural.collections import add_to_collection, get_collection
from torchtfutil.compat.ops.reductions import reduce_sum
from torchtfutil.compat.ops.registry import either, ending_in, member, provide, tf
from torchtfutil.compat.trace import Tensor, convert
from torchtfutil.state.collection_store import GraphKeys

_loss = provide("tensorflow.losses")
_REDUCTIONS = {
    "NONE": "none",
    "SUM": "weighted_sum",
    "MEAN": "weighted_mean",
    "SUM_OVER_BATCH_SIZE": "weighted_sum_over_batch_size",
    "SUM_BY_NONZERO_WEIGHTS": "weighted_sum_by_nonzero_weights",
    "SUM_OVER_NONZERO_WEIGHTS": "weighted_sum_by_nonzero_weights",
}
for _name, _value in _REDUCTIONS.items():
    tf(f"losses.Reduction.{_name}")(_value)


class _Total(NamedTuple):
    """The parameters that losses end with."""

    scope: Any = None
    loss_collection: Any = GraphKeys.LOSSES
    reduction: str = _REDUCTIONS["SUM_BY_NONZERO_WEIGHTS"]


def spread_weights(weights: Any, values: Tensor) -> Tensor:
    """TensorFlow broadcasts weights only if they are a scalar, or have all the axes."""
    w = types.cast(weights, dtypes.float32)
    if w.static_shape and values.static_shape is not None:
        pairs = zip(w.dims, values.dims, strict=False)
        if w.rank != values.rank or any(a not in (1, None, b or a) for a, b in pairs):
            raise ValueError(f"weights of shape {w.shape} do not fit values of {values.shape}")
    ones = creation.ones_like(values, dtypes.float32)
    spread = ones * w
    spread.set_shape(ones.shape)
    return spread


def without_last_axis(x: Any, rank: int | None) -> Tensor:
    """Drops a last axis of size 1, if there is one more than `rank`."""
    x = convert(x)
    return arrangement.squeeze(x, [-1]) if rank is not None and x.shape.rank == rank + 1 else x


def _total(losses: Any, weights: Any, total: _Total, default_scope: str) -> Tensor:
    if total.reduction not in _REDUCTIONS.values():
        raise ValueError(f"{total.reduction!r} is none of tf.losses.Reduction")
    with tf_scopes.name_scope(total.scope, default_scope):
        x = convert(losses)
        w = spread_weights(weights, x)
        y = types.cast(x, dtypes.float32) * w
        if total.reduction != "none":
            y = reduce_sum(y)
        if total.reduction not in ("none", "weighted_sum"):
            if total.reduction == _REDUCTIONS["SUM_OVER_BATCH_SIZE"]:
                w = creation.ones_like(w)
            elif total.reduction != _REDUCTIONS["MEAN"]:
                w = types.cast(arithmetic.not_equal(w, 0), dtypes.float32)
            y = member("div_no_nan")(y, reduce_sum(w), "value")
        y = types.cast(y, x.dtype)
    add_loss(y, total.loss_collection)
    return y


def _pair(labels: Any, predictions: Any, dtype: Any = dtypes.float32) -> tuple[Tensor, Tensor]:
    labels, predictions = types.cast(labels, dtype), types.cast(predictions, dtype)
    shapes.merge(labels.static_shape, predictions.static_shape)
    return labels, predictions


@_loss
@ending_in(_Total)
def compute_weighted_loss(losses: Any, weights: Any = 1.0, *, total: _Total) -> Tensor:
    return _total(losses, weights, total, "weighted_loss")


@_loss
@ending_in(_Total)
def absolute_difference(labels: Any, predictions: Any, weights: Any = 1.0, *, total: _Total) -> Any:
    errors = arithmetic.absolute(subtract(*_pair(labels, predictions)))
    return _total(errors, weights, total, "absolute_difference")


@_loss
@ending_in(_Total)
def mean_squared_error(labels: Any, predictions: Any, weights: Any = 1.0, *, total: _Total) -> Any:
    errors = arithmetic.squared_difference(*_pair(labels, predictions))
    return _total(errors, weights, total, "mean_squared_error")


@_loss
@ending_in(_Total)
def hinge_loss(labels: Any, logits: Any, weights: Any = 1.0, *, total: _Total) -> Tensor:
    z, x = _pair(labels, logits)
    return _total(activations.relu(subtract(1, (z * 2 - 1) * x)), weights, total, "hinge_loss")


@_loss
@ending_in(_Total)
def huber_loss(
    labels: Any, predictions: Any, weights: Any = 1.0, delta: Any = 1.0, *, total: _Total
) -> Tensor:
    errors = arithmetic.absolute(subtract(*_pair(labels, predictions)))
    near = arithmetic.minimum(errors, delta)
    return _total(near * near * 0.5 + (errors - near) * delta, weights, total, "huber_loss")


@_loss
@ending_in(_Total)
def log_loss(
    labels: Any, predictions: Any, weights: Any = 1.0, epsilon: Any = 1e-7, *, total: _Total
) -> Tensor:
    z, p = _pair(labels, predictions)
    errors = (z - 1) * log(subtract(1, p) + epsilon) - z * log(p + epsilon)
    return _total(errors, weights, total, "log_loss")


@_loss
def cosine_distance(
    labels: Any,
    predictions: Any,
    axis: Any = None,
    weights: Any = 1.0,
    scope: Any = None,
    loss_collection: Any = GraphKeys.LOSSES,
    reduction: str = _Total().reduction,
    dim: Any = None,
) -> Tensor:
    if (axis := either(axis, dim)) is None:
        raise ValueError("cosine_distance needs an axis")
    errors = subtract(1, reduce_sum(arithmetic.multiply(*_pair(labels, predictions)), axis, True))
    total = _Total(scope, loss_collection, reduction)
    return _total(errors, weights, total, "cosine_distance_loss")


@_loss
@ending_in(_Total)
def sigmoid_cross_entropy(
    multi_class_labels: Any,
    logits: Any,
    weights: Any = 1.0,
    label_smoothing: Any = 0,
    *,
    total: _Total,
) -> Tensor:
    z, x = _pair(multi_class_labels, logits, convert(logits).dtype)
    if label_smoothing > 0:
        z = z * (1 - label_smoothing) + 0.5 * label_smoothing
    errors = cross_entropy.sigmoid_cross_entropy(labels=z, logits=x)
    return _total(errors, weights, total, "sigmoid_cross_entropy_loss")


@_loss
@ending_in(_Total)
def softmax_cross_entropy(
    onehot_labels: Any, logits: Any, weights: Any = 1.0, label_smoothing: Any = 0, *, total: _Total
) -> Tensor:
    z, x = _pair(onehot_labels, logits, convert(logits).dtype)
    if label_smoothing > 0:
        classes = types.cast(arrangement.shape_of(x)[-1], x.dtype)
        z = z * (1 - label_smoothing) + arithmetic.truediv(label_smoothing, classes)
    errors = cross_entropy.softmax_cross_entropy(labels=z, logits=x)
    return _total(errors, weights, total, "softmax_cross_entropy_loss")


@_loss
@ending_in(_Total)
def sparse_softmax_cross_entropy(
    labels: Any, logits: Any, weights: Any = 1.0, *, total: _Total
) -> Tensor:
    x = convert(logits)
    labels, weights = (without_last_axis(each, x.rank - 1) for each in (labels, weights))
    errors = cross_entropy.sparse_softmax_cross_entropy(labels=labels, logits=x)
    return _total(errors, weights, total, "sparse_softmax_cross_entropy_loss")


@_loss
def add_loss(loss: Any, loss_collection: Any = GraphKeys.LOSSES) -> None:
    if loss_collection:
        add_to_collection(loss_collection, loss)


@_loss
def get_losses(scope: Any = None, loss_collection: Any = GraphKeys.LOSSES) -> list[Any]:
    return get_collection(loss_collection, scope)


@_loss
def get_regularization_losses(scope: Any = None) -> list[Any]:
    return get_collection(GraphKeys.REGULARIZATION_LOSSES, scope)


@_loss
def get_regularization_loss(scope: Any = None, name: str = "total_regularization_loss") -> Tensor:
    return types.identity(arithmetic.add_n(get_regularization_losses(scope) or [0.0]), name)


@_loss
def get_total_loss(
    add_regularization_losses: bool = True, name: str = "total_loss", scope: Any = None
) -> Tensor:
    penalties = get_regularization_losses(scope) if add_regularization_losses else []
    if not (losses := get_losses(scope) + penalties):
        raise ValueError("there are no losses to add up")
    return types.identity(arithmetic.add_n(losses), name)
