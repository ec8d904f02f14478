"""tf.contrib.layers' normalisation."""

from typing import Any

from torchtfutil.compat.ir import dtypes, shapes, supervisor
from torchtfutil.compat.ops import arithmetic, arrangement, reductions, tf_scopes, types
from torchtfutil.compat.ops.initializers import resolved
from torchtfutil.compat.ops.neural import normalization
from torchtfutil.compat.ops.neural.collections import UPDATE_OPS, add_to_collections
from torchtfutil.compat.ops.neural.norm_layers import normalized_batch, standardized
from torchtfutil.compat.ops.neural.slim_scopes import finished, model_collections, slim_layer
from torchtfutil.compat.ops.tf_variables import get_variable
from torchtfutil.compat.trace import Tensor, convert
from torchtfutil.compat.trace.conversion import as_axes

_STARTS = {"beta": "zeros", "gamma": "ones", "moving_mean": "zeros", "moving_variance": "ones"}


def _parameters(
    wanted: dict[str, Any],
    shape: Any,
    dtype: Any,
    trainable: Any,
    collections: Any,
    starts: Any = None,
    regularizers: Any = None,
) -> dict[str, Any]:
    """The variables, created in the order of `wanted`, with `None` for each unwanted one."""
    made: dict[str, Any] = dict.fromkeys(wanted)
    for name in filter(wanted.get, wanted):
        start, regularizer = (starts or {}).get(name, _STARTS[name]), (regularizers or {}).get(name)
        options = (trainable and "moving" not in name, model_collections(collections, name))
        made[name] = get_variable(name, shape, dtype, resolved(start), regularizer, *options)
    return made


def _channel_axis(x: Tensor, data_format: str) -> int:
    if data_format not in ("NHWC", "NCHW"):
        raise ValueError(f"data_format must be NHWC or NCHW, got {data_format!r}")
    return 1 if data_format == "NCHW" else x.rank - 1


@slim_layer()
def batch_norm(
    inputs: Any,
    decay: Any = 0.999,
    center: Any = True,
    scale: Any = False,
    epsilon: Any = 0.001,
    activation_fn: Any = None,
    param_initializers: Any = None,
    param_regularizers: Any = None,
    updates_collections: Any = UPDATE_OPS,
    is_training: Any = True,
    reuse: Any = None,
    variables_collections: Any = None,
    outputs_collections: Any = None,
    trainable: Any = True,
    batch_weights: Any = None,
    fused: Any = None,
    data_format: Any = "NHWC",
    zero_debias_moving_mean: Any = False,
    scope: Any = None,
    renorm: Any = False,
    renorm_clipping: Any = None,
    renorm_decay: Any = 0.99,
    adjustment: Any = None,
) -> Tensor:
    if renorm or adjustment or batch_weights is not None:
        supervisor.unsupported("batch normalisation with renorm, batch weights or adjustment")
    x = convert(inputs)
    axis, fused = _channel_axis(x, data_format), fused in (None, True) and x.rank in (2, 4)
    # In this case TensorFlow hands over to tf.layers, which makes gamma first.
    is_layer = updates_collections == UPDATE_OPS and not zero_debias_moving_mean
    is_layer = is_layer and not (fused and x.rank == 2)
    wanted = {"gamma": scale, "beta": center} if is_layer else {"beta": center, "gamma": scale}
    wanted |= {"moving_mean": True, "moving_variance": True}
    with tf_scopes.variable_scope(scope, "BatchNorm", reuse=reuse):
        dtype = normalization.widened(x).dtype if is_layer or fused else x.dtype
        options = (trainable, variables_collections, param_initializers, param_regularizers)
        made = _parameters(wanted, [x.dims[axis]], dtype, *options)
        pairs = (made["gamma"], made["beta"]), (made["moving_mean"], made["moving_variance"])
        how = (epsilon, decay, is_training, fused, zero_debias_moving_mean)
        y, updates = normalized_batch(x, [axis], *pairs, *how)
        if updates_collections is None:
            with tf_scopes.control_dependencies(updates):
                y = types.identity(y)
        elif trainable or not is_layer:
            for update in updates:
                add_to_collections(updates_collections, update)
        return finished(y, activation_fn, outputs_collections)


@slim_layer()
def layer_norm(
    inputs: Any,
    center: Any = True,
    scale: Any = True,
    activation_fn: Any = None,
    reuse: Any = None,
    variables_collections: Any = None,
    outputs_collections: Any = None,
    trainable: Any = True,
    begin_norm_axis: Any = 1,
    begin_params_axis: Any = -1,
    scope: Any = None,
) -> Tensor:
    x = convert(inputs)
    over, along = (
        list(range(shapes.positive_axis(first, x.rank), x.rank))
        for first in (begin_norm_axis, begin_params_axis)
    )
    with tf_scopes.variable_scope(scope, "LayerNorm", reuse=reuse):
        wanted, shape = {"beta": center, "gamma": scale}, x.dims[along[0] :]
        made = _parameters(wanted, shape, x.dtype, trainable, variables_collections)
        y = standardized(x, over, along, 1e-3 if x.dtype is dtypes.float16 else 1e-12, **made)
        return finished(y, activation_fn, outputs_collections)


@slim_layer()
def instance_norm(
    inputs: Any,
    center: Any = True,
    scale: Any = True,
    epsilon: Any = 1e-6,
    activation_fn: Any = None,
    param_initializers: Any = None,
    reuse: Any = None,
    variables_collections: Any = None,
    outputs_collections: Any = None,
    trainable: Any = True,
    data_format: Any = "NHWC",
    scope: Any = None,
) -> Tensor:
    x = convert(inputs)
    axis = _channel_axis(x, data_format)
    with tf_scopes.variable_scope(scope, "InstanceNorm", reuse=reuse):
        options = (trainable, variables_collections, param_initializers)
        made = _parameters({"beta": center, "gamma": scale}, [x.dims[axis]], x.dtype, *options)
        y = standardized(x, [i for i in range(1, x.rank) if i != axis], [axis], epsilon, **made)
        return finished(y, activation_fn, outputs_collections)


@slim_layer()
def group_norm(
    inputs: Any,
    groups: Any = 32,
    channels_axis: Any = -1,
    reduction_axes: Any = (-3, -2),
    center: Any = True,
    scale: Any = True,
    epsilon: Any = 1e-6,
    activation_fn: Any = None,
    param_initializers: Any = None,
    reuse: Any = None,
    variables_collections: Any = None,
    outputs_collections: Any = None,
    trainable: Any = True,
    scope: Any = None,
    mean_close_to_zero: Any = False,
) -> Tensor:
    x = convert(inputs)
    axis, *over = as_axes([channels_axis, *reduction_axes], x.rank)
    channels, sizes = x.dims[axis], list(arrangement.shape_of(x))
    if channels is None or channels % groups or axis in over:
        raise ValueError(f"axis {axis} of {x.shape} cannot be normalised in {groups} groups")
    split = arrangement.reshape(x, [*sizes[:axis], groups, channels // groups, *sizes[axis + 1 :]])
    with tf_scopes.variable_scope(scope, "GroupNorm", reuse=reuse):
        options = (trainable, variables_collections, param_initializers)
        made = _parameters({"beta": center, "gamma": scale}, [channels], x.dtype, *options)
        over = [axis + 1, *(i + (i > axis) for i in over)]
        y = standardized(split, over, [axis, axis + 1], epsilon, **made)
        return finished(arrangement.reshape(y, sizes), activation_fn, outputs_collections)


@slim_layer()
def unit_norm(inputs: Any, dim: Any, epsilon: Any = 1e-7, scope: Any = None) -> Tensor:
    x = convert(inputs)
    return x * arithmetic.rsqrt(reductions.reduce_sum(x * x, dim, True) + epsilon)
