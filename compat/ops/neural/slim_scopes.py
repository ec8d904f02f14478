"""tf.contrib.framework's argument scopes and model variables, and the regularizers."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torchtfutil.compat.ops import arithmetic, reductions, tf_scopes, types
from torchtfutil.compat.ops.neural.collections import (
    MODEL,
    add_to_collections,
    get_collection,
    get_collection_ref,
)
from torchtfutil.compat.ops.registry import contrib_layers, provide, relay, tf
from torchtfutil.compat.ops.tf_variables import GLOBAL, LOCAL, TRAINABLE, get_variable
from torchtfutil.compat.trace import Tensor, convert, tracer
from torchtfutil.state.collection_store import GraphKeys

framework = partial(provide, "tensorflow.contrib.framework tensorflow.contrib.slim")
utils = partial(
    provide, "tensorflow.contrib.layers.python.layers.utils tensorflow.contrib.slim.utils"
)


# A program's argument scopes hold in all its graphs.
_OF_PROGRAM = tracer.Ledger()


def _holder() -> tracer.Ledger:
    return _OF_PROGRAM if tracer.in_program() else tf_scopes.ledger()


@framework("arg_scope")
@contextmanager
def arg_scope(list_ops_or_scope: Any, **kwargs: Any) -> Iterator[dict[Any, Any]]:
    ledger = _holder()
    before = ledger.argument_defaults
    if isinstance(list_ops_or_scope, dict):
        ledger.argument_defaults = dict(list_ops_or_scope)
    else:
        ops = list(list_ops_or_scope)
        if tracer.in_program():  # stored source must not get at what a wrapper hides
            ops = [getattr(op, "__wrapped__", op) for op in ops]
        changed = {op: before.get(op, {}) | kwargs for op in ops}
        ledger.argument_defaults = before | changed
    try:
        yield dict(ledger.argument_defaults)
    finally:
        ledger.argument_defaults = before


@framework("add_arg_scope")
def add_arg_scope(func: Callable[..., Any]) -> Callable[..., Any]:
    def apply(*args: Any, **kwargs: Any) -> Any:
        return relay(func, *args, **_holder().argument_defaults.get(apply, {}) | kwargs)

    apply.__name__ = func.__name__  # `repeat` names scopes after it
    return apply


def slim_layer(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return lambda function: contrib_layers(function.__name__, *names)(add_arg_scope(function))


def model_collections(chosen: Any, name: str) -> list[Any]:
    """`chosen` is a list of keys, or a dict of them by variable name."""
    return [*(get_variable_collections(chosen, name) or ()), GLOBAL, MODEL]


@utils("get_variable_collections")
def get_variable_collections(variables_collections: Any, name: str) -> Any:
    is_by_name = isinstance(variables_collections, dict)
    return variables_collections.get(name) if is_by_name else variables_collections


def finished(y: Tensor, activation_fn: Any, collections: Any, alias: str | None = None) -> Tensor:
    y = y if activation_fn is None else relay(activation_fn, y)
    return collect_named_outputs(collections, alias or tf_scopes.get_variable_scope().name, y)


@utils("collect_named_outputs")
def collect_named_outputs(collections: Any, alias: str, outputs: Any) -> Any:
    if collections:
        if isinstance(outputs, Tensor):
            outputs.aliases = (*outputs.aliases, f"{alias}".removesuffix("/"))
        add_to_collections(collections, outputs)
    return outputs


@utils("convert_collection_to_dict")
def convert_collection_to_dict(collection: Any, clear_collection: bool = False) -> dict[str, Any]:
    tensors = (x for x in get_collection(collection) if isinstance(x, Tensor))
    named = OrderedDict((name, x) for x in tensors for name in x.aliases or [x.op.name])
    if clear_collection:
        get_collection_ref(collection).clear()
    return named


def _variable_maker(keys: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    @add_arg_scope
    def variable(
        name: Any,
        shape: Any = None,
        dtype: Any = None,
        initializer: Any = None,
        regularizer: Any = None,
        trainable: Any = True,
        collections: Any = None,
        caching_device: Any = None,
        device: Any = None,
        **options: Any,
    ) -> Any:
        args = (shape, dtype, initializer, regularizer, trainable, keys(collections, name))
        return relay(get_variable, name, *args, **options)

    return variable


framework("variable")(_variable_maker(get_variable_collections))
framework("model_variable")(_variable_maker(model_collections))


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


def _variables_in(key: str) -> Callable[..., list[Any]]:
    return lambda scope=None, suffix=None: get_variables(scope, suffix, key)


for _name, _key in {"model": MODEL, "trainable": TRAINABLE, "local": LOCAL}.items():
    framework(f"get_{_name}_variables")(_variables_in(_key))


@framework("get_variables_by_suffix")
def get_variables_by_suffix(suffix: str, scope: Any = None) -> list[Any]:
    return get_variables(scope, suffix)


@framework("get_variables_by_name")
def get_variables_by_name(given_name: str, scope: Any = None) -> list[Any]:
    return get_variables(scope, f"/{given_name}:|^{given_name}:")


@framework("get_unique_variable")
def get_unique_variable(var_op_name: str) -> Any:
    for variable in get_variables(var_op_name):
        if variable.name == f"{var_op_name}:0":
            return variable
    raise ValueError(f"there is no variable named {var_op_name}")


@framework("get_variables_to_restore")
def get_variables_to_restore(include: Any = None, exclude: Any = None) -> list[Any]:
    if isinstance(include, str) or isinstance(exclude, str):
        raise TypeError("include and exclude must be lists of scopes")
    left_out = {x for scope in exclude or () for x in get_variables(scope)}
    found = (x for scope in ([None] if include is None else include) for x in get_variables(scope))
    return [x for x in found if x not in left_out]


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


tf("no_regularizer")(lambda weights: None)
tf("keras.regularizers.l1")(lambda l=0.01: l1_l2(l, 0.0))  # noqa: E741
tf("keras.regularizers.l2")(lambda l=0.01: l1_l2(0.0, l))  # noqa: E741
contrib_layers("l1_regularizer")(lambda scale, scope=None: l1_l2_regularizer(scale, 0.0))
contrib_layers("l2_regularizer")(lambda scale, scope=None: l1_l2_regularizer(0.0, scale))


@contrib_layers("sum_regularizer")
def sum_regularizer(regularizer_list: Any, scope: Any = None) -> Any:
    def penalty(weights: Any) -> Tensor | None:
        terms = [y for each in chosen if (y := relay(each, weights)) is not None]
        return arithmetic.add_n(terms) if terms else None

    chosen = [each for each in regularizer_list if each is not None]
    return penalty if chosen else None


@contrib_layers("apply_regularization")
def apply_regularization(regularizer: Any, weights_list: Any = None) -> Tensor:
    if not (weights := weights_list or get_collection(GraphKeys.WEIGHTS)):
        raise ValueError("there are no weights to regularize")
    with tf_scopes.name_scope("get_regularization_penalty"):
        terms = (relay(regularizer, each) for each in weights)
        total = types.identity(arithmetic.add_n([0.0 if y is None else y for y in terms]))
    add_to_collections(GraphKeys.REGULARIZATION_LOSSES, total)
    return total
