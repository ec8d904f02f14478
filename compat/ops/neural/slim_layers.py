"""tf.contrib.layers and slim: layers with a normaliser and an activation built in."""

from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

from torchtfutil.compat.ir import supervisor
from torchtfutil.compat.ops import activations, convolution, creation, initializers, tf_scopes
from torchtfutil.compat.ops.neural import plain_layers
from torchtfutil.compat.ops.neural.layer_base import ScopedNaming
from torchtfutil.compat.ops.neural.slim_scopes import finished, model_collections, slim_layer
from torchtfutil.compat.ops.neural.weighted_layers import Conv, ConvTranspose, Dense, SeparableConv
from torchtfutil.compat.ops.registry import contrib_layers, ending_in, named, relay
from torchtfutil.compat.ops.tf_variables import get_variable
from torchtfutil.compat.trace import Tensor, convert

_XAVIER = initializers.xavier()
_NAMES = {
    "kernel": "weights",
    "bias": "biases",
    "depthwise_kernel": "depthwise_weights",
    "pointwise_kernel": "pointwise_weights",
}


def _format(data_format: str | None) -> str:
    return "channels_first" if (data_format or "").startswith("NC") else "channels_last"


@dataclass
class _Options:
    """The parameters that every layer with weights ends with, in slim's order."""

    activation_fn: Any = activations.relu
    normalizer_fn: Any = None
    normalizer_params: Any = None
    weights_initializer: Any = _XAVIER
    weights_regularizer: Any = None
    biases_initializer: Any = "zeros"
    biases_regularizer: Any = None
    reuse: Any = None
    variables_collections: Any = None
    outputs_collections: Any = None
    trainable: Any = True
    scope: Any = None


def _run(layer: Any, default_name: str, inputs: Any, options: _Options) -> Tensor:
    layer.kernel_initializer = options.weights_initializer
    layer.kernel_regularizer = options.weights_regularizer
    layer.bias_initializer = options.biases_initializer
    layer.bias_regularizer = options.biases_regularizer
    layer.use_bias = not options.normalizer_fn and options.biases_initializer is not None
    layer.trainable, collections = options.trainable, options.variables_collections
    naming = ScopedNaming(nullcontext, _NAMES, partial(model_collections, collections))
    with tf_scopes.variable_scope(options.scope, default_name, reuse=options.reuse):
        y = layer.attach(naming)(inputs)
        if options.normalizer_fn is not None:
            y = relay(options.normalizer_fn, y, **(options.normalizer_params or {}))
        return finished(y, options.activation_fn, options.outputs_collections)


@slim_layer()
@ending_in(_Options)
def fully_connected(inputs: Any, num_outputs: Any, *, options: _Options) -> Tensor:
    return _run(Dense(num_outputs), "fully_connected", inputs, options)


@ending_in(_Options)
def _convolution(
    inputs: Any,
    num_outputs: Any,
    kernel_size: Any,
    stride: Any = 1,
    padding: Any = "SAME",
    data_format: Any = None,
    rate: Any = 1,
    *,
    options: _Options,
) -> Tensor:
    rank = convert(inputs).rank - 2
    layer = Conv(num_outputs, kernel_size, stride, padding, _format(data_format), rate, rank=rank)
    return _run(layer, "Conv", inputs, options)


@ending_in(_Options)
def _transposed(
    inputs: Any,
    num_outputs: Any,
    kernel_size: Any,
    stride: Any = 1,
    padding: Any = "SAME",
    data_format: Any = None,
    *,
    options: _Options,
) -> Tensor:
    rank, layout = convert(inputs).rank - 2, _format(data_format)
    layer = ConvTranspose(num_outputs, kernel_size, stride, padding, layout, rank=rank)
    return _run(layer, f"Conv{rank}d_transpose", inputs, options)


# Each is a function of its own, so that an argument scope can choose among them.
slim_layer()(named("convolution", _convolution))
for _kind in ("1d", "2d", "3d", "2d_transpose", "3d_transpose"):
    _function = _transposed if "transpose" in _kind else _convolution
    slim_layer(f"conv{_kind}")(named(f"convolution{_kind}", _function))


@slim_layer("separable_conv2d")
@ending_in(_Options)
def separable_convolution2d(
    inputs: Any,
    num_outputs: Any,
    kernel_size: Any,
    depth_multiplier: Any = 1,
    stride: Any = 1,
    padding: Any = "SAME",
    data_format: Any = "NHWC",
    rate: Any = 1,
    activation_fn: Any = activations.relu,
    normalizer_fn: Any = None,
    normalizer_params: Any = None,
    weights_initializer: Any = _XAVIER,
    pointwise_initializer: Any = None,  # slim puts it among the shared parameters
    *,
    options: _Options,
) -> Tensor:
    layer = SeparableConv(
        num_outputs, kernel_size, stride, padding, _format(data_format), rate, depth_multiplier
    )
    layer.depthwise_initializer = weights_initializer
    layer.pointwise_initializer = pointwise_initializer or weights_initializer
    layer.depthwise_regularizer = layer.pointwise_regularizer = options.weights_regularizer
    return _run(layer, "SeparableConv2d", inputs, options)


contrib_layers("linear")(partial(fully_connected, activation_fn=None))


def _pooling(kind: str, rank: int) -> Any:
    def apply(
        inputs: Any,
        kernel_size: Any,
        stride: Any = 2,
        padding: Any = "VALID",
        data_format: Any = None,
        outputs_collections: Any = None,
        scope: Any = None,
    ) -> Tensor:
        layout = convolution.Layout(data_format, rank)
        with tf_scopes.name_scope(scope, f"{kind.title()}Pool{rank}D") as path:
            y = convolution.pool(layout, inputs, kind, kernel_size, stride, padding.upper())
        return finished(y, None, outputs_collections, path)

    apply.__name__ = f"{kind}_pool{rank}d"
    return apply


for _kind in ("avg", "max"):
    for _rank in (2, 3):
        slim_layer()(_pooling(_kind, _rank))


@slim_layer()
def dropout(
    inputs: Any,
    keep_prob: Any = 0.5,
    noise_shape: Any = None,
    is_training: Any = True,
    outputs_collections: Any = None,
    scope: Any = None,
    seed: Any = None,
) -> Tensor:
    with tf_scopes.variable_scope(scope, "Dropout"):
        y = plain_layers.dropout(inputs, 1 - keep_prob, noise_shape, seed, is_training)
        return finished(y, None, outputs_collections)


@slim_layer()
def flatten(inputs: Any, outputs_collections: Any = None, scope: Any = None) -> Tensor:
    with tf_scopes.name_scope(scope, "Flatten") as path:
        return finished(plain_layers.flatten(inputs), None, outputs_collections, path)


@slim_layer()
def one_hot_encoding(
    labels: Any,
    num_classes: Any,
    on_value: Any = 1.0,
    off_value: Any = 0.0,
    outputs_collections: Any = None,
    scope: Any = None,
) -> Tensor:
    with tf_scopes.name_scope(scope, "OneHotEncoding") as path:
        y = creation.one_hot(labels, num_classes, on_value, off_value)
    return finished(y, None, outputs_collections, path)


@slim_layer()
def bias_add(
    inputs: Any,
    activation_fn: Any = None,
    initializer: Any = initializers.zeros,
    regularizer: Any = None,
    reuse: Any = None,
    variables_collections: Any = None,
    outputs_collections: Any = None,
    trainable: Any = True,
    data_format: Any = "NHWC",
    scope: Any = None,
) -> Tensor:
    x, keys = convert(inputs), model_collections(variables_collections, "biases")
    axis = 1 if data_format == "NCHW" else x.rank - 1
    with tf_scopes.variable_scope(scope, "BiasAdd", reuse=reuse):
        options = (x.dtype, initializer, regularizer, trainable, keys)
        y = activations.add_along(x, get_variable("biases", [x.dims[axis]], *options), axis)
        return finished(y, activation_fn, outputs_collections)


@slim_layer()
def softmax(logits: Any, scope: Any = None) -> Tensor:
    return activations.softmax(logits)


@contrib_layers("repeat")
def repeat(inputs: Any, repetitions: int, layer: Any, *args: Any, **kwargs: Any) -> Any:
    return _in_turn("Repeat", inputs, layer, (args for _ in range(repetitions)), **kwargs)


@contrib_layers("stack")
def stack(inputs: Any, layer: Any, stack_args: Any, **kwargs: Any) -> Any:
    turns = (each if isinstance(each, list | tuple) else [each] for each in stack_args)
    return _in_turn("Stack", inputs, layer, turns, **kwargs)


def _in_turn(
    default_name: str, x: Any, layer: Any, turns: Any, /, scope: Any = None, **kwargs: Any
) -> Any:
    function = layer.func if isinstance(layer, partial) else layer
    stem = scope or getattr(function, "__name__", default_name.lower())
    with tf_scopes.variable_scope(scope, default_name):
        for number, args in enumerate(turns, 1):
            supervisor.spend(supervisor.STEPS)
            x = relay(layer, x, *args, scope=f"{stem}_{number}", **kwargs)
    return x
