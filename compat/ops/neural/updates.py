"""State that the forward pass updates: moving averages, and parts of a variable."""

from collections.abc import Callable
from typing import Any

from torchtfutil.compat.kernels import neural_kernels
from torchtfutil.compat.ops import (
    arithmetic,
    arrangement,
    creation,
    gathers,
    initializers,
    tf_scopes,
    tf_variables,
    types,
)
from torchtfutil.compat.ops.registry import tf
from torchtfutil.compat.trace import Tensor, convert, emit_like
from torchtfutil.compat.trace.conversion import as_indices, from_sizes, sizes_of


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


def with_rows(kind: str, x: Tensor, indices: Any, updates: Any) -> Tensor:
    """`gathers.scattered` for whole rows. A scalar stands for all of them."""
    rows, indices = convert(updates, x.dtype), as_indices(indices)
    if kind in ("update", "add", "sub"):
        args = (x, indices, arithmetic.negative(rows) if kind == "sub" else rows, kind != "update")
        return emit_like("Scatter", neural_kernels.with_rows, *args)
    rows = arrangement.broadcast_to(rows, from_sizes(sizes_of(indices) + sizes_of(x)[1:]))
    return gathers.scattered(kind, x, indices[..., None], rows)


def with_part(x: Tensor, choose: Callable[[Tensor], Tensor], value: Any) -> Tensor:
    """`x`, with `value` in the slice that `choose` cuts from a tensor of its shape."""
    shape = arrangement.shape_of(x)
    chosen = choose(arrangement.reshape(creation.range_(arrangement.size_of(x)), shape))
    new = arrangement.broadcast_to(convert(value, x.dtype), arrangement.shape_of(chosen))
    flat = arrangement.reshape(x, [-1])
    return arrangement.reshape(gathers.scatter_update(flat, chosen[..., None], new), shape)


def assign_part(
    ref: Any, choose: Callable[[Tensor], Tensor], value: Any, name: str | None = None
) -> Tensor:
    return tf_variables.assign(ref, with_part(tf_variables.updated(ref), choose, value), name=name)


def _scatter(change: Callable[..., Tensor], kind: str, op: str) -> Callable[..., Tensor]:
    def apply(
        ref: Any, indices: Any, updates: Any, use_locking: bool = False, name: str | None = None
    ) -> Tensor:
        changed = change(kind, tf_variables.updated(ref), indices, updates)
        return tf_variables.assign(ref, changed, name=name or f"{op}{kind.title()}")

    return apply


def element_scatter(kind: str) -> Callable[..., Tensor]:
    return _scatter(gathers.scattered, kind, "ScatterNd")


for _kind in ("update", "add", "sub", "mul", "div", "min", "max"):
    tf(f"scatter_{_kind}")(_scatter(with_rows, _kind, "Scatter"))
for _kind in ("update", "add", "sub"):
    tf(f"scatter_nd_{_kind}")(element_scatter(_kind))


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
