"""contrib's ways from a loss to a tensor that trains: `create_train_op` and `optimize_loss`."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from torchtfutil.compat.ops import tf_scopes, tf_variables, types
from torchtfutil.compat.ops.neural.collections import add_to_collection, get_collection
from torchtfutil.compat.ops.registry import member
from torchtfutil.compat.scripts.graph.entry_points import entry_point
from torchtfutil.compat.scripts.program_names import offer, program
from torchtfutil.compat.scripts.train import (
    global_steps,
    rule_optimizers,
    sparse_gradients,
    summary_ops,
)
from torchtfutil.compat.scripts.train.optimizer_base import Optimizer
from torchtfutil.compat.scripts.train.sparse_gradients import global_norm, in_form_of, values_of
from torchtfutil.compat.trace import Tensor, convert
from torchtfutil.state.collection_store import GraphKeys

_training_and_slim = partial(offer, "tensorflow.contrib.training tensorflow.contrib.slim.learning")
_layers = partial(offer, "tensorflow.contrib.layers tensorflow.contrib.slim")
_OWN_STEP = 0  # as `global_step`: the graph's, which is made if need be

_CLASSES = _layers("OPTIMIZER_CLS_NAMES")(
    {
        "Adagrad": rule_optimizers.AdagradOptimizer,
        "Adam": rule_optimizers.AdamOptimizer,
        "Ftrl": rule_optimizers.FtrlOptimizer,
        "Momentum": partial(rule_optimizers.MomentumOptimizer, momentum=0.9),
        "RMSProp": rule_optimizers.RMSPropOptimizer,
        "SGD": rule_optimizers.GradientDescentOptimizer,
    }
)
_SUMMARIES = _layers("OPTIMIZER_SUMMARIES")(
    ["learning_rate", "loss", "gradients", "gradient_norm", "global_gradient_norm"]
)


def _after(operations: Any, x: Any) -> Tensor:
    with tf_scopes.control_dependencies(operations):
        return types.identity(x, "control_dependency")


def _after_updates(update_ops: Any, loss: Any) -> Tensor:
    updates = get_collection(GraphKeys.UPDATE_OPS) if update_ops is None else [*update_ops]
    return _after(updates, loss) if updates else loss


@_training_and_slim()
def clip_gradient_norms(gradients_to_variables: Any, max_norm: Any) -> list[Any]:
    clip = sparse_gradients.clip_by_norm
    return [(g if g is None else clip(g, max_norm), x) for g, x in gradients_to_variables]


@program("contrib.training.clip_gradient_norms_fn")
def clip_gradient_norms_fn(max_norm: Any) -> Any:
    return partial(clip_gradient_norms, max_norm=max_norm)


@_training_and_slim()
def multiply_gradients(grads_and_vars: Any, gradient_multipliers: Mapping[Any, Any]) -> list[Any]:
    """A key is a variable, or its name."""

    def multiplied(g: Any, x: Any) -> Any:
        keys = [key for key in (x, x.op.name, x.name) if key in gradient_multipliers]
        if g is None or not keys:
            return g
        return in_form_of(g, values_of(g) * types.cast(gradient_multipliers[keys[0]], g.dtype))

    return [(multiplied(g, x), x) for g, x in grads_and_vars]


@_training_and_slim()
def add_gradients_summaries(grads_and_vars: Any) -> list[Tensor]:
    found = []
    for g, x in (pair for pair in grads_and_vars if pair[0] is not None):
        found.append(summary_ops.histogram(f"{x.op.name}_gradient", values_of(g)))
        found.append(summary_ops.scalar(f"{x.op.name}_gradient_norm", global_norm([g])))
    return found


@program("contrib.training.create_train_op")
@entry_point
def create_train_op(
    total_loss: Any,
    optimizer: Optimizer,
    global_step: Any = _OWN_STEP,
    update_ops: Any = None,
    variables_to_train: Any = None,
    transform_grads_fn: Any = None,
    summarize_gradients: bool = False,
    gate_gradients: int = Optimizer.GATE_OP,
    aggregation_method: Any = None,
    colocate_gradients_with_ops: bool = False,
    check_numerics: bool = True,
) -> Tensor:
    if global_step == _OWN_STEP:
        global_step = global_steps.get_or_create_global_step()
    loss = _after_updates(update_ops, total_loss)
    pairs = optimizer.compute_gradients(loss, variables_to_train, gate_gradients=gate_gradients)
    pairs = transform_grads_fn(pairs) if transform_grads_fn else pairs
    if summarize_gradients:
        with tf_scopes.name_scope("summarize_grads"):
            add_gradients_summaries(pairs)
    step = optimizer.apply_gradients(pairs, global_step=global_step)
    with tf_scopes.name_scope("train_op"):
        loss = member("check_numerics")(loss, "The loss is not finite") if check_numerics else loss
        add_to_collection(GraphKeys.TRAIN_OP, loss := _after([step], loss))
    return loss


@program("contrib.slim.learning.create_train_op")
def create_slim_train_op(
    total_loss: Any,
    optimizer: Optimizer,
    global_step: Any = _OWN_STEP,
    update_ops: Any = None,
    variables_to_train: Any = None,
    clip_gradient_norm: Any = 0,
    summarize_gradients: bool = False,
    gate_gradients: int = Optimizer.GATE_OP,
    aggregation_method: Any = None,
    colocate_gradients_with_ops: bool = False,
    gradient_multipliers: Any = None,
    check_numerics: bool = True,
) -> Tensor:
    def transform(pairs: Any) -> Any:
        pairs = multiply_gradients(pairs, gradient_multipliers or {})
        return clip_gradient_norms(pairs, clip_gradient_norm) if clip_gradient_norm > 0 else pairs

    leading = (total_loss, optimizer, global_step, update_ops, variables_to_train, transform)
    return create_train_op(*leading, summarize_gradients, check_numerics=check_numerics)


@_layers()
@entry_point
def optimize_loss(
    loss: Any,
    global_step: Any,
    learning_rate: Any,
    optimizer: Any,
    gradient_noise_scale: Any = None,
    gradient_multipliers: Any = None,
    clip_gradients: Any = None,
    learning_rate_decay_fn: Any = None,
    update_ops: Any = None,
    variables: Any = None,
    name: str | None = None,
    summaries: Any = None,
    colocate_gradients_with_ops: bool = False,
    increment_global_step: bool = True,
) -> Tensor:
    step = global_steps.get_global_step() if global_step is None else global_step
    wanted = (
        {"loss", "learning_rate", "global_gradient_norm"} if summaries is None else {*summaries}
    )
    if not wanted.issubset(_SUMMARIES):
        raise ValueError(f"summaries must be among {_SUMMARIES}, not {summaries}.")
    with tf_scopes.variable_scope(name, "OptimizeLoss"):
        loss, rate = _after_updates(update_ops, convert(loss)), learning_rate
        if isinstance(rate, float):
            start = member("constant_initializer")(rate)
            rate = tf_variables.get_variable("learning_rate", (), None, start, trainable=False)
        if rate is not None and learning_rate_decay_fn is not None:
            rate = learning_rate_decay_fn(rate, step)
            if "learning_rate" in wanted:
                summary_ops.scalar("learning_rate", rate)
        optimizer = _optimizer_from(optimizer, rate)
        pairs = optimizer.compute_gradients(loss, variables)
        if gradient_noise_scale is not None:
            noise = partial(member("truncated_normal"), stddev=gradient_noise_scale)
            pairs = [(g if g is None else g + noise(x.dims), x) for g, x in pairs]
        pairs = _clipped(
            multiply_gradients(pairs, gradient_multipliers or {}), clip_gradients, wanted
        )
        if "loss" in wanted:
            summary_ops.scalar("loss", loss)
        update = optimizer.apply_gradients(pairs, step if increment_global_step else None, "train")
        return _after([update], loss)


def _optimizer_from(optimizer: Any, rate: Any) -> Optimizer:
    if isinstance(optimizer, str):
        if optimizer not in _CLASSES or rate is None:
            raise ValueError(
                f"{optimizer!r} must be among {[*_CLASSES]}, and needs a learning rate."
            )
        optimizer = _CLASSES[optimizer]
    if isinstance(optimizer, type):
        return optimizer(learning_rate=rate)
    if isinstance(optimizer, Optimizer):
        return optimizer
    return optimizer() if rate is None else optimizer(rate)


def _clipped(pairs: Any, clip: Any, wanted: set[str]) -> Any:
    """Also adds the `wanted` summaries of the gradients."""

    def report(label: str) -> None:
        if wanted & {"global_gradient_norm", "gradient_norm"}:
            summary_ops.scalar(f"global_norm/{label}", global_norm([g for g, _ in pairs]))

    report("gradient_norm")
    if callable(clip):
        pairs = clip(pairs)
    elif clip is not None:
        clipped, _ = sparse_gradients.clip_by_global_norm([g for g, _ in pairs], clip)
        pairs = [(g, x) for g, (_, x) in zip(clipped, pairs, strict=True)]
    for g, x in (pair for pair in pairs if pair[0] is not None):
        label = x.name.replace(":", "_")
        if "gradients" in wanted:
            summary_ops.histogram(f"gradients/{label}", values_of(g))
        if "gradient_norm" in wanted:
            summary_ops.scalar(f"gradient_norm/{label}", global_norm([g]))
    if clip is not None:
        report("clipped_gradient_norm")
    return pairs
