"""Layers without variables: pooling, resampling, dropout and activations."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torchtfutil.compat.ir import shapes
from torchtfutil.compat.ops import activations, arrangement, reductions, types
from torchtfutil.compat.ops.convolution import Layout, pool
from torchtfutil.compat.ops.neural import connections, resizes
from torchtfutil.compat.ops.neural.layer_base import BaseLayer, offer_in_keras, offer_in_layers
from torchtfutil.compat.ops.neural.norm_layers import smart_cond
from torchtfutil.compat.ops.registry import tf
from torchtfutil.compat.trace import Tensor
from torchtfutil.compat.trace.conversion import as_ints


class Plain(BaseLayer):
    def __init__(
        self, function: Callable[[Tensor], Tensor], name: Any = None, only_in_training: bool = False
    ) -> None:
        self._function, self.name, self._only_in_training = function, name, only_in_training

    def call(self, x: Tensor, training: Any) -> Tensor:
        is_on = training if self._only_in_training else True
        return smart_cond(is_on, lambda: self._function(x), lambda: types.identity(x))


def _pooling(
    kind: str,
    rank: int,
    pool_size: Any = 2,
    strides: Any = None,
    padding: str = "valid",
    data_format: Any = None,
    name: Any = None,
) -> Plain:
    layout, strides = Layout.named(data_format, rank), pool_size if strides is None else strides
    return Plain(lambda x: pool(layout, x, kind, pool_size, strides, padding.upper()), name)


def _spatial_axes(data_format: Any, rank: int) -> list[int]:
    return Layout.named(data_format, rank).reorder(range(rank + 2))[2:]


def _global_pooling(reduce: Any, rank: int, data_format: Any = None) -> Plain:
    return Plain(partial(reduce, axis=_spatial_axes(data_format, rank)))


def _upsampling(
    rank: int, size: Any = 2, data_format: Any = None, interpolation: str = "nearest"
) -> Plain:
    layout, axes = Layout.named(data_format, rank), _spatial_axes(data_format, rank)
    factors = layout.spatial(size)
    if interpolation not in ("nearest", "bilinear"):
        raise ValueError(f"interpolation must be nearest or bilinear, got {interpolation!r}")

    def apply(x: Tensor) -> Tensor:
        if rank != 2:
            return arrangement.repeat_samples(x, axes, factors)
        sizes = [arrangement.shape_of(x)[axis] * n for axis, n in zip(axes, factors, strict=True)]
        return resizes.resized(layout, interpolation, x, sizes, half_pixel_centers=True)

    return Plain(apply)


def _pairs(amounts: Any, rank: int) -> list[list[int]]:
    if rank == 1 or not isinstance(amounts, list | tuple):
        amounts = [amounts] * rank
    return [(as_ints(each) * 2)[:2] for each in amounts]


def _zero_padding(rank: int, padding: Any = 1, data_format: Any = None) -> Plain:
    widths = Layout.named(data_format, rank).arrange([0, 0], [0, 0], _pairs(padding, rank))
    return Plain(lambda x: arrangement.pad(x, widths))


def _cropping(rank: int, cropping: Any = None, data_format: Any = None) -> Plain:
    pairs = _pairs(int(rank != 2) if cropping is None else cropping, rank)
    kept = [slice(before, -after or None) for before, after in pairs]
    index = Layout.named(data_format, rank).arrange(slice(None), slice(None), kept)
    return Plain(lambda x: x[tuple(index)])


def _flatten_layer(data_format: Any = None, name: Any = None) -> Plain:
    def apply(x: Tensor) -> Tensor:
        if data_format == "channels_first" and x.rank > 2:
            x = arrangement.transpose(x, [0, *range(2, x.rank), 1])
        count = shapes.element_count(x.dims[1:])
        return arrangement.reshape(x, [arrangement.shape_of(x)[0], -1 if count is None else count])

    return Plain(apply, name)


def _dropout_layer(
    rate: Any = 0.5, noise_shape: Any = None, seed: Any = None, name: Any = None
) -> Plain:
    drop = partial(connections.dropout, noise_shape=noise_shape, seed=seed, rate=rate)
    return Plain(drop, name, only_in_training=True)


def _reshape(target_shape: Any) -> Plain:
    def apply(x: Tensor) -> Tensor:
        sizes, count = as_ints(target_shape), shapes.element_count(x.dims[1:])
        if -1 in sizes and count is not None:
            sizes[sizes.index(-1)] = count // -(shapes.element_count(tuple(sizes)) or -1)
        return arrangement.reshape(x, [arrangement.shape_of(x)[0], *sizes])

    return Plain(apply)


def _as_function(construct: Callable[..., BaseLayer]) -> Callable[..., Tensor]:
    return lambda inputs, *args, **kwargs: construct(*args, **kwargs)(inputs)


for _n in (1, 2, 3):
    for _short, _long, _reduce in (
        ("Avg", "Average", reductions.reduce_mean),
        ("Max", "Max", reductions.reduce_max),
    ):
        _make = partial(_pooling, _short.lower(), _n)
        _class_name, _alias = f"{_long}Pooling{_n}D", f"{_short}Pool{_n}D"
        _construct = offer_in_layers(_make, _class_name)
        tf(f"layers.{_long.lower()}_pooling{_n}d")(_as_function(_construct))
        offer_in_keras(_make, _class_name, _alias)
        _make = partial(_global_pooling, _reduce, _n)
        offer_in_keras(_make, f"Global{_class_name}", f"Global{_alias}")
    offer_in_keras(partial(_upsampling, _n), f"UpSampling{_n}D")
    offer_in_keras(partial(_zero_padding, _n), f"ZeroPadding{_n}D")
    offer_in_keras(partial(_cropping, _n), f"Cropping{_n}D")

_KERAS: dict[str, Callable[..., Plain]] = {
    "Flatten": _flatten_layer,
    "Dropout": _dropout_layer,
    "Reshape": _reshape,
    "Permute": lambda dims: Plain(lambda x: arrangement.transpose(x, [0, *dims])),
    "Activation": lambda activation: Plain(activations.activation_named(activation)),
    "Softmax": lambda axis=-1: Plain(partial(activations.softmax, axis=axis)),
    "LeakyReLU": lambda alpha=0.3: Plain(partial(activations.leaky_relu, alpha=alpha)),
    "ELU": lambda alpha=1.0: Plain(partial(activations.keras_elu, alpha=alpha)),
    "ReLU": lambda max_value=None, negative_slope=0, threshold=0: Plain(
        lambda x: activations.keras_relu(x, negative_slope, max_value, threshold)
    ),
}
for _class_name, _construct in _KERAS.items():
    offer_in_keras(_construct, _class_name)
_flattening = offer_in_layers(_flatten_layer, "Flatten")
_dropping = offer_in_layers(_dropout_layer, "Dropout")


@tf("layers.flatten")
def flatten(inputs: Any, name: Any = None, data_format: str = "channels_last") -> Tensor:
    return _flattening(data_format, name)(inputs)


@tf("layers.dropout")
def dropout(
    inputs: Any,
    rate: Any = 0.5,
    noise_shape: Any = None,
    seed: Any = None,
    training: Any = False,
    name: Any = None,
) -> Tensor:
    return _dropping(rate, noise_shape, seed, name)(inputs, training)
