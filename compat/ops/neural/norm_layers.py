"""Batch and layer normalisation as layers."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torchtfutil.compat.ir import supervisor
from torchtfutil.compat.ops import arrangement, branches, creation, types
from torchtfutil.compat.ops.neural import normalization
from torchtfutil.compat.ops.neural.layer_base import BaseLayer, offer_in_keras, offer_in_layers
from torchtfutil.compat.ops.neural.updates import assign_moving_average
from torchtfutil.compat.ops.registry import relay, tf
from torchtfutil.compat.trace import Tensor, tracer
from torchtfutil.compat.trace.conversion import as_axes


@tf("contrib.framework.smart_cond", "python.framework.smart_cond.smart_cond")
def smart_cond(
    pred: Any, true_fn: Callable[[], Any], false_fn: Callable[[], Any], name: str | None = None
) -> Any:
    """Traces only one branch, if it is known which."""
    if isinstance(pred, Tensor) and (known := tracer.static_value(pred)) is None:
        return branches.cond(pred, true_fn, false_fn, name=name)
    return relay(true_fn if (known if isinstance(pred, Tensor) else pred) else false_fn)


def spread(values: Any, x: Tensor, axes: list[int]) -> Any:
    """Parameters of these axes, shaped to broadcast against `x`."""
    shape = [size if axis in axes else 1 for axis, size in enumerate(x.dims)]
    return None if values is None else arrangement.reshape(values, shape)


def standardized(x: Tensor, over: Any, along: Any, epsilon: Any, gamma: Any, beta: Any) -> Tensor:
    """The moments are taken `over` some axes, and `gamma` and `beta` vary `along` some."""
    mean, variance = normalization.moments(x, over, keepdims=True)
    beta, gamma = (spread(each, x, along) for each in (beta, gamma))
    return normalization.batch_normalization(x, mean, variance, beta, gamma, epsilon)


def normalized_batch(
    x: Tensor,
    axes: list[int],
    affine: tuple[Any, Any],
    moving: tuple[Any, Any],
    epsilon: Any,
    decay: Any,
    training: Any,
    fused: bool,
    zero_debias: bool = False,
) -> tuple[Tensor, list[Tensor]]:
    """The result, and the updates of the moving statistics, if `training` can be true."""
    others = [axis for axis in range(x.rank) if axis not in axes]

    def apply_fused(statistics: Any) -> Any:
        gamma, beta = affine
        gamma = creation.ones_like(moving[0]) if gamma is None else gamma
        beta = creation.zeros_like(moving[0]) if beta is None else beta
        images = x[:, :, None, None] if x.rank == 2 else x
        layout = "NCHW" if axes == [1] else "NHWC"
        mean, variance = statistics or (None, None)
        args = (mean, variance, epsilon, layout, statistics is None)
        y, *found = normalization.fused_batch_norm(images, gamma, beta, *args)
        return y[:, :, 0, 0] if x.rank == 2 else y, *found

    def apply_plain(statistics: Any) -> Any:
        statistics = statistics or normalization.moments(normalization.widened(x), others)
        gamma, beta, mean, variance = (spread(each, x, axes) for each in (*affine, *statistics))
        y = normalization.batch_normalization(x, mean, variance, beta, gamma, epsilon)
        reported = (arrangement.reshape(each, moving[0].dims) for each in statistics)
        return y, *(types.cast(each, moving[0].dtype) for each in reported)

    apply = apply_fused if fused else apply_plain
    y, mean, variance = smart_cond(training, lambda: apply(None), lambda: apply(moving))
    if not isinstance(training, Tensor) and not training:
        return y, []

    def update(variable: Any, value: Tensor, debiased: bool) -> Tensor:
        """Each has a branch of its own, so that it can be run without the other."""
        change = partial(assign_moving_average, variable, value, decay, debiased)
        return smart_cond(training, change, lambda: types.identity(variable))

    return y, [update(moving[0], mean, zero_debias), update(moving[1], variance, False)]


def _parameter(layer: Any, name: str, shape: Any, dtype: Any) -> Any:
    """Its options are the layer's fields that start with `name`. Moving ones are not trained."""
    options = getattr(layer, f"{name}_initializer"), getattr(layer, f"{name}_regularizer", None)
    return layer.weight(name, shape, *options, not name.startswith("moving"), dtype)


def _affine(layer: Any, shape: Any, dtype: Any) -> tuple[Any, Any]:
    gamma = _parameter(layer, "gamma", shape, dtype) if layer.scale else None
    return gamma, _parameter(layer, "beta", shape, dtype) if layer.center else None


@dataclass(eq=False)
class BatchNormalization(BaseLayer):
    axis: Any = -1
    momentum: Any = 0.99
    epsilon: Any = 0.001
    center: Any = True
    scale: Any = True
    beta_initializer: Any = "zeros"
    gamma_initializer: Any = "ones"
    moving_mean_initializer: Any = "zeros"
    moving_variance_initializer: Any = "ones"
    beta_regularizer: Any = None
    gamma_regularizer: Any = None
    beta_constraint: Any = None
    gamma_constraint: Any = None
    renorm: Any = False
    renorm_clipping: Any = None
    renorm_momentum: Any = 0.99
    fused: Any = None
    trainable: Any = True
    virtual_batch_size: Any = None
    adjustment: Any = None
    name: Any = None

    def call(self, x: Tensor, training: Any) -> Tensor:
        if self.renorm or self.virtual_batch_size or self.adjustment:
            supervisor.unsupported("batch normalisation with renorm, virtual batches or adjustment")
        axes = as_axes(self.axis, x.rank)
        shape = [n if i in axes else 1 for i, n in enumerate(x.dims) if i in axes or len(axes) > 1]
        dtype = normalization.widened(x).dtype
        affine = _affine(self, shape, dtype)
        mean = _parameter(self, "moving_mean", shape, dtype)
        moving = mean, _parameter(self, "moving_variance", shape, dtype)
        fused = self.fused in (None, True) and x.rank == 4 and axes in ([1], [3])
        args = (affine, moving, self.epsilon, self.momentum, training, fused)
        y, updates = normalized_batch(x, axes, *args)
        self.updates = updates if self.trainable else []
        return y


@dataclass(eq=False)
class LayerNormalization(BaseLayer):
    axis: Any = -1
    epsilon: Any = 0.001
    center: Any = True
    scale: Any = True
    beta_initializer: Any = "zeros"
    gamma_initializer: Any = "ones"
    beta_regularizer: Any = None
    gamma_regularizer: Any = None
    beta_constraint: Any = None
    gamma_constraint: Any = None
    trainable: Any = True
    name: Any = None

    def call(self, x: Tensor, training: Any) -> Tensor:
        axes = as_axes(self.axis, x.rank)
        affine = _affine(self, [x.dims[axis] for axis in axes], x.dtype)
        return standardized(x, axes, axes, self.epsilon, *affine)


offer_in_keras(LayerNormalization, "LayerNormalization")
offer_in_keras(BatchNormalization, "BatchNormalization")
_batch_layer = offer_in_layers(BatchNormalization, "BatchNormalization")
_LEADING = 13  # parameters that the function and the class take in the same places


@tf("layers.batch_normalization")
def batch_normalization(inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
    later = zip(("training", "trainable", "name", "reuse"), args[_LEADING:], strict=False)
    kwargs = dict(later, **kwargs)
    training, reuse = kwargs.pop("training", False), kwargs.pop("reuse", None)
    layer = _batch_layer(*args[:_LEADING], _scope=kwargs.get("name"), _reuse=reuse, **kwargs)
    return layer(inputs, training)
