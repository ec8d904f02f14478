"""Kernels that give constants, sizes, casts and the values of variables."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from torchtfutil.base import host_copies
from torchtfutil.base.devices import home_of
from torchtfutil.compat.ir.blocks import Constant, Context, untracked
from torchtfutil.compat.ir.kernel import Continuity, Cost, Effect, Speller, kernel, spells
from torchtfutil.compat.ir.shapes import Sizes
from torchtfutil.compat.kernels.string_values import Strings, strings


@kernel(continuity=Continuity.REARRANGES)
def identity(x: Tensor) -> Tensor:
    return x


@kernel(cost=Cost.FREE)
def constant(context: Context, value: Constant) -> Tensor:
    return value.on(context)


@kernel(cost=Cost.FREE, differentiable=False, measures=True)
def size_of(x: Tensor, axis: int) -> int:
    return x.shape[axis]


@spells(size_of)
def _spell_size(s: Speller, x: fx.Node, axis: int) -> str:
    return f"{s(x)}.shape[{axis:d}]"


def pack_sizes(context: Context, sizes: Any, dtype: torch.dtype) -> Tensor:
    if context.device.type == "cpu":
        return torch.tensor(sizes, dtype=dtype, device=context.device)
    if not isinstance(sizes, tuple | list):  # a copy from the host would wait
        return torch.full((), sizes, dtype=dtype, device=context.device)
    parts = [pack_sizes(context, size, dtype) for size in sizes]
    return torch.stack(parts) if parts else torch.empty(0, dtype=dtype, device=context.device)


@spells(pack_sizes)
def _spell_pack(s: Speller, context: Any, sizes: Any, dtype: torch.dtype) -> str:
    listed = sizes if isinstance(sizes, tuple) else [sizes]
    # torch.tensor would fix the batch size in a traced program.
    parts = [f"torch.full((), {s(size)}, {s.made_like(dtype, listed)})" for size in listed]
    return f"torch.stack([{', '.join(parts)}])" if sizes is listed else parts[0]


@kernel(differentiable=False, reads_operand=0)
def unpack_sizes(x: Tensor) -> list[int]:
    return x.reshape(-1).tolist()


@kernel(continuity=Continuity.REARRANGES, cost=Cost.FREE)
def cast(context: Context, x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(context.compute_dtype(dtype))


@spells(cast)
def _spell_cast(s: Speller, context: Any, x: fx.Node, dtype: torch.dtype) -> str:
    return f"{s(x)}.to({s.dtype(dtype)})"


@kernel(continuity=Continuity.UNBOUNDED)
def rounded_to_half(x: Tensor) -> Tensor:
    return x.half().to(x.dtype)


def fill(context: Context, sizes: Sizes, value: Any, dtype: torch.dtype) -> Tensor:
    if dtype == Strings.dtype:  # a zero is the empty string
        return torch.broadcast_to(strings(value or b""), sizes)
    return torch.full(sizes, value, dtype=context.compute_dtype(dtype), device=context.device)


@spells(fill)
def _spell_fill(s: Speller, context: Any, sizes: Any, value: Any, dtype: torch.dtype) -> str:
    value = float(value) if dtype.is_floating_point else value
    return f"torch.full({s(sizes)}, {s(value)}, {s.made_like(dtype, sizes)})"


def arange(context: Context, start: Any, limit: Any, delta: Any, dtype: torch.dtype) -> Tensor:
    return torch.arange(start, limit, delta, device=context.device).to(context.compute_dtype(dtype))


@spells(arange)
def _spell_arange(s: Speller, context: Any, start: Any, limit: Any, step: Any, dtype: Any) -> str:
    place = s.made_like(torch.float32, [limit])
    return f"torch.arange({s.spread([start, limit, step])}, {place}).to({s.dtype(dtype)})"


@kernel(cost=Cost.FREE, uses_variables=True)
def read_variable(context: Context, path: Sequence[str], name: str) -> Tensor:
    store, reads = context.owner(path), context.reads
    if (variable := reads.stand_ins.get((store, name))) is None:
        variable = store.readable(name)
        variable = untracked(variable) if reads.are_detached else variable
    # Autograd may keep what is read, and a later assignment must not change that.
    may_be_kept = torch.is_grad_enabled() and not (variable.requires_grad or reads.are_detached)
    copy = may_be_kept or name in store.assigned_names or (store, name) in reads.copied
    dtype = context.compute_dtype(context.type_of(store, name).torch)
    return variable.to(home_of(dtype, context.device), dtype, copy=copy)


@kernel(cost=Cost.FREE, uses_variables=True, not_portable="tf.gradients")
def watched_variable(context: Context, path: Sequence[str], name: str) -> Tensor:
    """The tensor that every read of a variable comes from, in branches and components too."""
    store = context.owner(path)
    return context.reads.stand_ins.get((store, name), store.variable(name))


@kernel(effect=Effect.STATE, differentiable=False, uses_variables=True)
def assign_variable(context: Context, path: Sequence[str], name: str, value: Tensor) -> Tensor:
    variable = context.owner(path).variable(name)
    if value.shape != variable.shape:
        raise ValueError(f"cannot assign {list(value.shape)} to {name} {list(variable.shape)}")
    with torch.no_grad():
        host_copies.write(context.owner(path).writable(name), value)
    return value.detach()
