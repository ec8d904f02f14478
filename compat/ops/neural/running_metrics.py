"""`tf.metrics`: each gives its value so far, and an update that adds a batch to local variables."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torchtfutil.compat.ir import dtypes, shapes
from torchtfutil.compat.ops import arithmetic, arrangement, creation, tf_scopes, tf_variables, types
from torchtfutil.compat.ops.neural.collections import add_to_collections
from torchtfutil.compat.ops.neural.weighted_losses import spread_weights, without_last_axis
from torchtfutil.compat.ops.reductions import reduce_sum
from torchtfutil.compat.ops.registry import ending_in, member, provide, tf
from torchtfutil.compat.trace import Tensor, convert
from torchtfutil.state.collection_store import GraphKeys

Metric = tuple[Tensor, Tensor]
_metric = provide("tensorflow.metrics")


class _Options(NamedTuple):
    """The parameters that metrics end with."""

    weights: Any = None
    metrics_collections: Any = None
    updates_collections: Any = None
    name: Any = None


def _accumulated(name: str, term: Tensor) -> Metric:
    keys = [GraphKeys.LOCAL_VARIABLES, GraphKeys.METRIC_VARIABLES]
    zeros = partial(creation.zeros, term.shape, term.dtype)
    variable = tf_variables.create_variable(zeros, False, keys, name=name)
    return variable, tf_variables.assign_add(variable, term)


def _reported(formula: Callable[..., Tensor], sums: list[Metric], options: _Options) -> Metric:
    before, after = zip(*sums, strict=True)
    value = types.identity(formula(*before), "value")
    update = types.identity(formula(*after), "update_op")
    add_to_collections(options.metrics_collections or (), value)
    add_to_collections(options.updates_collections or (), update)
    return value, update


def _ratio(total: Tensor, count: Tensor) -> Tensor:
    return member("div_no_nan")(total, arithmetic.maximum(count, 0))


def _weighted(values: Any, weights: Any) -> tuple[Tensor, Tensor]:
    x = types.cast(values, dtypes.float32)
    w = convert(1.0 if weights is None else weights)
    if w.static_shape and x.static_shape is not None:
        w = w[..., None] if w.rank == x.rank - 1 else without_last_axis(w, x.rank)
    w = spread_weights(w, x)
    return x * w, w


def _pair(labels: Any, predictions: Any) -> tuple[Tensor, Tensor]:
    labels = without_last_axis(labels, convert(predictions).shape.rank)
    predictions = without_last_axis(predictions, labels.shape.rank)
    shapes.merge(labels.static_shape, predictions.static_shape)
    return labels, predictions


def _mean(values: Any, options: _Options, name: str | None, formula: Any = _ratio) -> Metric:
    with tf_scopes.variable_scope(options.name or name, "mean"):
        total, count = map(reduce_sum, _weighted(values, options.weights))
        sums = [_accumulated("total", total), _accumulated("count", count)]
        return _reported(formula, sums, options)


@_metric
@ending_in(_Options)
def mean(values: Any, options: _Options) -> Metric:
    return _mean(values, options, None)


@_metric
@ending_in(_Options)
def mean_tensor(values: Any, options: _Options) -> Metric:
    with tf_scopes.variable_scope(options.name, "mean"):
        total, count = _weighted(values, options.weights)
        sums = [_accumulated("total_tensor", total), _accumulated("count_tensor", count)]
        return _reported(_ratio, sums, options)


@_metric
@ending_in(_Options)
def accuracy(labels: Any, predictions: Any, options: _Options) -> Metric:
    z, y = _pair(labels, predictions)
    return _mean(arithmetic.equal(z, types.cast(y, z.dtype)), options, "accuracy")


@_metric
@ending_in(_Options)
def mean_absolute_error(labels: Any, predictions: Any, options: _Options) -> Metric:
    errors = arithmetic.absolute(arithmetic.subtract(*_pair(labels, predictions)))
    return _mean(errors, options, "mean_absolute_error")


@_metric
@ending_in(_Options)
def mean_squared_error(labels: Any, predictions: Any, options: _Options) -> Metric:
    errors = arithmetic.squared_difference(*_pair(labels, predictions))
    return _mean(errors, options, "mean_squared_error")


@_metric
@ending_in(_Options)
def root_mean_squared_error(labels: Any, predictions: Any, options: _Options) -> Metric:
    errors = arithmetic.squared_difference(*_pair(labels, predictions))
    name = "root_mean_squared_error"
    return _mean(errors, options, name, lambda *sums: arithmetic.sqrt(_ratio(*sums)))


# The label and the prediction that each count is of.
_OUTCOMES = {
    "true_positives": (True, True),
    "false_positives": (False, True),
    "true_negatives": (False, False),
    "false_negatives": (True, False),
}


def _count(outcome: str, labels: Any, predictions: Any, options: _Options) -> Metric:
    pairs = zip(_pair(labels, predictions), _OUTCOMES[outcome], strict=True)
    with tf_scopes.variable_scope(options.name, outcome):
        hits = arithmetic.logical_and(
            *(arithmetic.equal(types.cast(x, "bool"), y) for x, y in pairs)
        )
        count = _accumulated("count", reduce_sum(_weighted(hits, options.weights)[0]))
        return _reported(convert, [count], options)


def _offer_count(outcome: str) -> None:
    @tf(f"metrics.{outcome}")
    @ending_in(_Options)
    def count(labels: Any, predictions: Any, options: _Options) -> Metric:
        return _count(outcome, labels, predictions, options)


def _offer_share(name: str, mistakes: str) -> None:
    @tf(f"metrics.{name}")
    @ending_in(_Options)
    def share(labels: Any, predictions: Any, options: _Options) -> Metric:
        with tf_scopes.variable_scope(options.name, name):
            given = (labels, predictions, _Options(options.weights))
            sums = [_count(outcome, *given) for outcome in ("true_positives", mistakes)]
            return _reported(lambda right, wrong: _ratio(right, right + wrong), sums, options)


for _outcome in _OUTCOMES:
    _offer_count(_outcome)
_offer_share("precision", "false_positives")
_offer_share("recall", "false_negatives")


@_metric
@ending_in(_Options)
def mean_iou(labels: Any, predictions: Any, num_classes: Any, options: _Options) -> Metric:
    """Its update gives the confusion matrix."""
    shapes.merge(convert(labels).static_shape, convert(predictions).static_shape)
    with tf_scopes.variable_scope(options.name, "mean_iou"):
        weights = None if options.weights is None else arrangement.reshape(options.weights, [-1])
        batch = member("confusion_matrix")(
            labels, predictions, num_classes, "float64", None, weights
        )
        total, update = _accumulated("total_confusion_matrix", batch)
        matrix = types.cast(total, dtypes.float32)
        overlaps = member("diag_part")(matrix)
        unions = reduce_sum(matrix, 0) + reduce_sum(matrix, 1) - overlaps
        classes = member("count_nonzero")(unions, dtype=dtypes.float32)
        value = types.identity(_ratio(reduce_sum(_ratio(overlaps, unions)), classes), "mean_iou")
    add_to_collections(options.metrics_collections or (), value)
    add_to_collections(options.updates_collections or (), update)
    return value, update
