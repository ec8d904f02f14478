"""State that the forward pass updates: moving averages, and rows of a variable."""

from collections.abc import Callable
from typing import Any

from torchtfutil.compat.kernels import neural_kernels
from torchtfutil.compat.ops import arithmetic, initializers, tf_scopes, tf_variables, types
from torchtfutil.compat.ops.registry import tf
from torchtfutil.compat.trace import Tensor, convert, emit_like


@tf("python.training.moving_averages.assign_moving_average")
def assign_moving_average(
    variable: Any, value: Any, decay: Any, zero_debias: bool = True, name: str | None = None
) -> Tensor:
    rate = types.cast(1.0 - decay, variable.dtype)
    with tf_scopes.name_scope(name, "AssignMovingAvg"):
        if not zero_debias:
            return tf_variables.assign_sub(variable, (variable - value) * rate)
        with tf_scopes.variable_scope(variable.name.removesuffix(":0")) as scope:
            known, ending = tf_scopes.ledger().variables, ""
            for count in range(1, 0 if scope.reuse else len(known) + 1):
                if f"{scope.name}/biased{ending}" not in known:
                    break
                ending = f"_{count}"  # each call has sums of its own
            options = (variable.dtype, initializers.zeros, None, False)
            biased = tf_variables.get_variable(f"biased{ending}", variable.dims, *options)
            steps = tf_variables.get_variable(f"local_step{ending}", (), *options)
        total = tf_variables.assign_sub(biased, (biased - value) * rate)
        unseen = arithmetic.power(arithmetic.subtract(1, rate), tf_variables.assign_add(steps, 1))
        return tf_variables.assign(variable, total / arithmetic.subtract(1, unseen))


def _scatter(sign: int) -> Callable[..., Tensor]:
    """A scatter op that adds rows (sign 1), subtracts them (-1) or replaces them (0)."""

    def apply(
        ref: Any, indices: Any, updates: Any, use_locking: bool = False, name: str | None = None
    ) -> Tensor:
        rows = convert(updates, ref.dtype)
        args = (
            tf_variables.updated(ref),
            convert(indices),
            rows * sign if sign else rows,
            bool(sign),
        )
        changed = emit_like("Scatter", neural_kernels.with_rows, *args)
        return tf_variables.assign(ref, changed, name=name)

    return apply


for _name, _sign in {"update": 0, "add": 1, "sub": -1}.items():
    tf(f"scatter_{_name}")(_scatter(_sign))


@tf("contrib.nccl.ops.gen_nccl_ops.nccl_all_reduce")
@tf("python.ops.nccl_ops.gen_nccl_ops.nccl_all_reduce", "python.ops.gen_nccl_ops.nccl_all_reduce")
def nccl_all_reduce(
    input: Any, reduction: str, num_devices: Any, shared_name: str, name: str | None = None
) -> Tensor:
    """The network sees the whole batch, so each of the devices would hold this same value."""
    x = convert(input)
    if reduction not in ("sum", "prod", "min", "max"):
        raise ValueError(f"{reduction!r} is not a reduction")
    if reduction in ("min", "max"):
        return types.identity(x, name)
    return (arithmetic.multiply if reduction == "sum" else arithmetic.power)(x, num_devices, name)
