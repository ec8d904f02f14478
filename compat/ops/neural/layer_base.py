"""What tf.layers, Keras and slim have in common, and how each of them names its variables."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torchtfutil.compat.ir import supervisor
from torchtfutil.compat.ir.exposed import Exposed, names
from torchtfutil.compat.ops import arrangement, initializers, tf_scopes, tf_variables, types
from torchtfutil.compat.ops.activations import activation_named
from torchtfutil.compat.ops.neural.collections import GLOBAL, UPDATE_OPS, add_to_collection
from torchtfutil.compat.ops.registry import relay, tf
from torchtfutil.compat.trace import Tensor, convert, tracer

_WEIGHTS = names(
    "kernel bias depthwise_kernel pointwise_kernel gamma beta embeddings "
    "moving_mean moving_variance"
)


class ScopedNaming:
    """tf.layers and slim: `get_variable`, in a variable scope of the layer's own."""

    collects_updates = True

    def __init__(
        self, home: Any, renames: dict[str, str] | None = None, collections: Any = None
    ) -> None:
        self.entered, self._renames, self._collections = home, renames or {}, collections

    def variable(self, name: str, *args: Any, constraint: Any) -> Any:
        name = self._renames.get(name, name)
        keys = [GLOBAL] if self._collections is None else self._collections(name)
        return relay(tf_variables.get_variable, name, *args, keys, constraint=constraint)


class KerasNaming:
    """Variables are named by the name scope, and layers are counted across all scopes."""

    collects_updates = False

    def __init__(self, name: Any, default_name: str) -> None:
        self._name, self._default_name = name, default_name
        self._paths: dict[str, str] = {}
        if not supervisor.current().importing:
            self._choose_name()

    def _choose_name(self) -> str:
        self._name = self._name or tf_scopes.ledger().layer_names.take(self._default_name)
        return self._name

    @contextmanager
    def entered(self) -> Iterator[None]:
        with tf_scopes.name_scope(self._choose_name()):
            yield

    def variable(self, name: str, *args: Any, constraint: Any) -> Any:
        """`args` are the shape, type, initializer, regularizer, and whether it is trained."""
        if name not in self._paths:
            self._paths[name] = tf_scopes.split_name(tf_variables.in_name_scope(name))[1]
        path = tracer.current().store.qualified(self._paths[name])
        options = (*args[:-1], None, args[-1])
        return relay(tf_variables.declare, path, *options, constraint=constraint, is_shared=False)


class BaseLayer(Exposed):
    """Subclasses are dataclasses with TensorFlow's parameters."""

    EXPOSED = _WEIGHTS | names(
        "name apply trainable weights variables trainable_weights trainable_variables updates "
        "non_trainable_weights non_trainable_variables built"
    )
    trainable, dtype = True, None
    name: Any = None
    activation: Any = None
    activity_regularizer: Any = None

    def attach(self, naming: ScopedNaming | KerasNaming, dtype: Any = None) -> "BaseLayer":
        self._naming, self.dtype = naming, dtype
        self._weights: dict[str, Any] = {}
        self.updates: list[Tensor] = []
        return self

    def call(self, x: Tensor, training: Any) -> Tensor:
        raise NotImplementedError

    def __call__(self, inputs: Any, training: Any = None) -> Tensor:
        with self._naming.entered():
            x, earlier, self.updates = convert(inputs), self.updates, []
            self._input_dtype = x.dtype
            activation = activation_named(self.activation)
            y = relay(activation, self.call(x, False if training is None else training))
        for update in self.updates if self._naming.collects_updates else ():
            add_to_collection(UPDATE_OPS, update)
        if tracer.in_program():  # a network's earlier calls may belong to other traces
            self.updates = earlier + self.updates
        if (regularizer := self.activity_regularizer) is not None:
            rows = types.cast(arrangement.shape_of(y)[0], y.dtype)
            tf_variables.add_penalty(lambda z: relay(regularizer, z) / rows, y)
        return y

    apply = __call__

    def weight(
        self,
        name: str,
        shape: Any,
        initializer: Any,
        regularizer: Any = None,
        trainable: bool = True,
        dtype: Any = None,
    ) -> Any:
        dtype = dtype or self.dtype or self._input_dtype
        initializer = initializers.resolved(initializer)
        args = (list(shape), dtype, initializer, regularizer, bool(trainable and self.trainable))
        constraint = getattr(self, f"{name.removesuffix('_kernel')}_constraint", None)
        self._weights[name] = self._naming.variable(name, *args, constraint=constraint)
        return self._weights[name]

    @property
    def weights(self) -> list[Any]:
        return list(self._weights.values())

    @property
    def trainable_weights(self) -> list[Any]:
        return [each for each in self.weights if getattr(each, "trainable", False)]

    @property
    def non_trainable_weights(self) -> list[Any]:
        return [each for each in self.weights if not getattr(each, "trainable", False)]

    @property
    def built(self) -> bool:
        return hasattr(self, "_input_dtype")

    variables, trainable_variables = weights, trainable_weights
    non_trainable_variables = non_trainable_weights


for _name in _WEIGHTS:
    setattr(BaseLayer, _name, property(lambda self, name=_name: self._weights.get(name)))  # type: ignore[misc]


def snake_case(class_name: str) -> str:
    return re.sub(r"(?<=.)(?=[A-Z][a-z0-9])|(?<=[a-z])(?=[A-Z])", "_", class_name).lower()


def offer_in_keras(make: Callable[..., BaseLayer], class_name: str, *aliases: str) -> None:
    def construct(
        *args: Any, dtype: Any = None, input_shape: Any = None, **kwargs: Any
    ) -> BaseLayer:
        name, trainable = kwargs.pop("name", None), kwargs.pop("trainable", True)
        layer = relay(make, *args, **kwargs)
        layer.name, layer.trainable = name or layer.name, trainable and layer.trainable
        return layer.attach(KerasNaming(layer.name, snake_case(class_name)), dtype)

    tf(*(f"keras.layers.{name}" for name in (class_name, *aliases)))(construct)


def offer_in_layers(make: Callable[..., BaseLayer], class_name: str) -> Callable[..., BaseLayer]:
    def construct(
        *args: Any, dtype: Any = None, _scope: Any = None, _reuse: Any = None, **kwargs: Any
    ) -> BaseLayer:
        layer = relay(make, *args, **kwargs)
        base = layer.name or snake_case(class_name)
        home = tf_scopes.OwnScope(_scope or (base if _reuse else None), base, reuse=_reuse)
        return layer.attach(ScopedNaming(partial(home.entered, keeps_names=True)), dtype)

    return tf(f"layers.{class_name}")(construct)
