"""tf.contrib.framework's argument scopes and model variables, and the regularizers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torchtfutil.compat.ops import arithmetic, reductions, tf_scopes
from torchtfutil.compat.ops.neural.collections import MODEL, add_to_collections, get_collection
from torchtfutil.compat.ops.registry import contrib_layers, provide, relay, tf
from torchtfutil.compat.ops.tf_variables import GLOBAL, get_variable
from torchtfutil.compat.trace import Tensor, convert

framework = partial(provide, "tensorflow.contrib.framework tensorflow.contrib.slim")


@framework("arg_scope")
@contextmanager
def arg_scope(list_ops_or_scope: Any, **kwargs: Any) -> Iterator[dict[Any, Any]]:
    ledger = tf_scopes.ledger()
    before = ledger.argument_defaults
    if isinstance(list_ops_or_scope, dict):
        ledger.argument_defaults = dict(list_ops_or_scope)
    else:
        ops = (getattr(op, "__wrapped__", op) for op in list_ops_or_scope)  # as a program has them
        changed = {op: before.get(op, {}) | kwargs for op in ops}
        ledger.argument_defaults = before | changed
    try:
        yield dict(ledger.argument_defaults)
    finally:
        ledger.argument_defaults = before


@framework("add_arg_scope")
def add_arg_scope(func: Callable[..., Any]) -> Callable[..., Any]:
    def apply(*args: Any, **kwargs: Any) -> Any:
        return relay(func, *args, **tf_scopes.ledger().argument_defaults.get(apply, {}) | kwargs)

    apply.__name__ = func.__name__  # `repeat` names scopes after it
    return apply


def slim_layer(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return lambda function: contrib_layers(function.__name__, *names)(add_arg_scope(function))


def model_collections(chosen: Any, name: str) -> list[Any]:
    """`chosen` is a list of keys, or a dict of them by variable name."""
    chosen = chosen.get(name) if isinstance(chosen, dict) else chosen
    return [*(chosen or ()), GLOBAL, MODEL]


def finished(y: Tensor, activation_fn: Any, outputs_collections: Any) -> Tensor:
    y = y if activation_fn is None else relay(activation_fn, y)
    add_to_collections(outputs_collections or (), y)
    return y


@framework("model_variable")
@add_arg_scope
def model_variable(
    name: Any,
    shape: Any = None,
    dtype: Any = "float32",
    initializer: Any = None,
    regularizer: Any = None,
    trainable: Any = True,
    collections: Any = None,
    caching_device: Any = None,
    device: Any = None,
    **options: Any,
) -> Any:
    args = (shape, dtype, initializer, regularizer, trainable, model_collections(collections, name))
    return relay(get_variable, name, *args, **options)


@framework("add_model_variable")
def add_model_variable(var: Any) -> None:
    if not any(var is each for each in get_collection(MODEL)):
        add_to_collections([MODEL], var)


@framework("get_variables")
def get_variables(scope: Any = None, suffix: Any = None, collection: Any = GLOBAL) -> list[Any]:
    scope = scope.name if isinstance(scope, tf_scopes.ScopeHandle) else scope
    if suffix is not None:
        scope = f"{scope or ''}.*{suffix}{'' if ':' in suffix else ':'}"
    return get_collection(collection, scope)


@framework("get_model_variables")
def get_model_variables(scope: Any = None, suffix: Any = None) -> list[Any]:
    return get_variables(scope, suffix, MODEL)


@tf("keras.regularizers.l1_l2")
def l1_l2(l1: Any = 0.01, l2: Any = 0.01) -> Callable[[Any], Tensor]:
    def penalty(weights: Any) -> Tensor:
        w = convert(weights)
        return reductions.reduce_sum(arithmetic.absolute(w) * l1 + w * w * l2)

    return penalty


@contrib_layers("l1_l2_regularizer")
def l1_l2_regularizer(scale_l1: Any = 1.0, scale_l2: Any = 1.0, scope: Any = None) -> Any:
    if all(not isinstance(scale, Tensor) and scale == 0 for scale in (scale_l1, scale_l2)):
        return lambda weights: None
    return l1_l2(scale_l1, scale_l2 / 2)


tf("keras.regularizers.l1")(lambda l=0.01: l1_l2(l, 0.0))  # noqa: E741
tf("keras.regularizers.l2")(lambda l=0.01: l1_l2(0.0, l))  # noqa: E741
contrib_layers("l1_regularizer")(lambda scale, scope=None: l1_l2_regularizer(scale, 0.0))
contrib_layers("l2_regularizer")(lambda scale, scope=None: l1_l2_regularizer(0.0, scale))
