"""`tf.layers.Layer`, from which programs and stored source derive layers of their own."""

import inspect
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from torchtfutil.compat.ir import dtypes
from torchtfutil.compat.ir.exposed import Extensible, names
from torchtfutil.compat.ops import initializers, tf_scopes, tf_variables
from torchtfutil.compat.ops.nests import flatten, map_structure
from torchtfutil.compat.ops.neural.collections import UPDATE_OPS, add_to_collection
from torchtfutil.compat.ops.neural.layer_base import snake_case
from torchtfutil.compat.ops.registry import relay, tf
from torchtfutil.compat.trace import Tensor, convert
from torchtfutil.state.collection_store import GraphKeys


@tf("layers.Layer")
class Layer(Extensible):
    """Subclasses read and set `_reuse`, and old ones never call `__init__`."""

    EXPOSED = names(
        "name dtype trainable built scope_name build call apply add_weight add_variable weights "
        "variables trainable_weights trainable_variables non_trainable_weights "
        "non_trainable_variables"
    )
    trainable, built = True, False
    dtype: str | None = None
    _name: Any = None
    _reuse: Any = None
    _home: tf_scopes.OwnScope | None = None
    _variables: tuple[Any, ...] = ()

    def __init__(
        self,
        trainable: bool = True,
        name: Any = None,
        dtype: Any = None,
        *,
        _scope: Any = None,
        _reuse: Any = None,
    ) -> None:
        self.trainable, self._name, self._reuse = trainable, name, _reuse
        self.dtype = None if dtype is None else dtypes.as_dtype(dtype).name
        if _scope:
            with self._entered(_scope):
                pass

    @property
    def name(self) -> str:
        return self._name or snake_case(type(self).__name__)

    @property
    def scope_name(self) -> str:
        if self._home is None or self._home.scope is None:
            raise ValueError(f"the layer {self.name} has no scope until it is first used")
        return self._home.scope.name

    def _entered(self, scope: Any = None) -> AbstractContextManager[Any]:
        if self._home is None:
            name = self.name if scope is None and self._reuse else scope
            self._home = tf_scopes.OwnScope(name, self.name, self._reuse)
        return self._home.entered(self.built, keeps_names=True)

    def build(self, input_shape: Any) -> None:
        self.built = True

    def call(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        return inputs

    def __call__(self, inputs: Any, *args: Any, scope: Any = None, **kwargs: Any) -> Any:
        inputs = map_structure(lambda x: convert(x) if isinstance(x, np.ndarray) else x, inputs)
        with self._entered(scope) as handle:
            if not self.built:
                tensors = [x for x in flatten(inputs) if isinstance(x, Tensor)]
                self.dtype = self.dtype or (tensors[0].dtype.name if tensors else None)
                shapes = map_structure(lambda x: x.shape if isinstance(x, Tensor) else None, inputs)
                relay(self.build, shapes)
                self.built = True
            if inspect.ismethod(self.call) and "scope" in inspect.signature(self.call).parameters:
                kwargs["scope"] = handle
            return relay(self.call, inputs, *args, **kwargs)

    def apply(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        return relay(self, inputs, *args, **kwargs)

    def add_weight(
        self,
        name: str,
        shape: Any,
        dtype: Any = None,
        initializer: Any = None,
        regularizer: Any = None,
        trainable: Any = None,
        constraint: Any = None,
        use_resource: Any = None,
        **options: Any,
    ) -> Any:
        is_trained = bool(self.trainable and (trainable is None or trainable))
        args = (dtype or self.dtype or "float32", initializers.resolved(initializer), regularizer)
        options |= {"trainable": is_trained, "constraint": constraint}
        with self._entered():
            return self._noted(relay(tf_variables.get_variable, name, shape, *args, **options))

    add_variable = add_weight

    def _noted(self, variable: Any) -> Any:
        if not any(variable is each for each in self._variables):
            self._variables = (*self._variables, variable)
        return variable

    def add_update(self, updates: Any, inputs: Any = None) -> None:
        for update in flatten(updates):
            add_to_collection(UPDATE_OPS, relay(update) if callable(update) else update)

    def add_loss(self, losses: Any, inputs: Any = None) -> None:
        for loss in flatten(losses):
            value = relay(loss) if callable(loss) else loss
            add_to_collection(GraphKeys.REGULARIZATION_LOSSES, value)

    @property
    def trainable_weights(self) -> list[Any]:
        return [each for each in self._variables if getattr(each, "trainable", False)]

    @property
    def non_trainable_weights(self) -> list[Any]:
        return [each for each in self._variables if not getattr(each, "trainable", False)]

    @property
    def weights(self) -> list[Any]:
        return self.trainable_weights + self.non_trainable_weights

    variables, trainable_variables = weights, trainable_weights
    non_trainable_variables = non_trainable_weights
