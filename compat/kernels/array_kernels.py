"""Kernels that pick, place and reorder elements."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from torchtfutil.compat.ir.blocks import Context
from torchtfutil.compat.ir.kernel import Continuity, Speller, kernel, spells
from torchtfutil.compat.ir.shapes import Sizes
from torchtfutil.compat.kernels import shape_kernels, value_kernels


def linspace(first: Tensor, last: Tensor, count: int) -> Tensor:
    if count < 1:
        raise ValueError(f"linspace needs at least one point, not {count}")
    if count == 1:
        return first[None]
    steps = torch.arange(count - 1, device=first.device).to(first.dtype)
    return torch.cat([first + (last - first) / (count - 1) * steps, last[None]])


def progression(first: Tensor, step: Tensor, count: int) -> Tensor:
    """TensorFlow 1 adds the step over and over, rounding each sum. torch's cumsum does not."""
    if count < 0:
        raise ValueError("a range's step must lead from its start towards its limit")
    terms = np.full(count, step.item(), "float64" if step.dtype == torch.float64 else "float32")
    terms[:1] = first.item()
    return torch.from_numpy(terms.cumsum()).to(first)


@spells(progression)
def _spell_progression(s: Speller, first: fx.Node, step: fx.Node, count: Any) -> str:
    return f"{s(first)} + {s(step)} * torch.arange({s(count)}, device={s(first)}.device)"


def bitcast(context: Context, x: Tensor, source: torch.dtype, target: torch.dtype) -> Tensor:
    y = x.detach().to(source).contiguous().view(-1).view(target)
    if source.itemsize > target.itemsize:
        y = y.view(*x.shape, source.itemsize // target.itemsize)
    else:
        y = y.view(x.shape if source.itemsize == target.itemsize else x.shape[:-1])
    return value_kernels.cast(context, y, target)


@kernel(continuity=Continuity.UNBOUNDED)
def pad_with(x: Tensor, widths: Sequence[Sizes], value: Tensor) -> Tensor:
    inside = shape_kernels.pad(torch.ones_like(x, dtype=torch.bool), widths, False)
    return torch.where(inside, shape_kernels.pad(x, widths, 0), value)


# Picking and placing. As in TensorFlow, an index out of range (a negative one too) is an error on
# a CPU. On a GPU it reads zeros and writes nothing.


def _flat_positions(indices: Tensor, sizes: Sizes) -> Tensor:
    """Row-major positions of the coordinates in the last axis; -1 for any that is out of range."""
    flat = indices.new_zeros(indices.shape[:-1], dtype=torch.int64)
    valid = torch.ones_like(flat, dtype=torch.bool)
    for column, size in zip(indices.long().unbind(-1), sizes, strict=True):
        flat, valid = flat * size + column, valid & (column >= 0) & (column < size)
    return torch.where(valid, flat, -1)


def _with_batch_offsets(positions: Tensor, batch: int, stride: int) -> Tensor:
    positions = positions.reshape(batch, positions.numel() // max(batch, 1))
    offsets = stride * torch.arange(batch, device=positions.device)[:, None]
    return torch.where(positions < 0, -1, positions + offsets).reshape(-1)


def _select(x: Tensor, axis: int, positions: Tensor) -> Tensor:
    if x.is_cpu:
        return x.index_select(axis, positions)
    if not x.shape[axis]:
        return x.new_zeros(*x.shape[:axis], len(positions), *x.shape[axis + 1 :])
    missing = (positions < 0).reshape(-1, *[1] * (x.ndim - 1 - axis))
    return x.index_select(axis, positions.clamp(min=0)).masked_fill(missing, 0)


@kernel(continuity=Continuity.UNBOUNDED)
def gather(x: Tensor, indices: Tensor, axis: int, batch_dims: int) -> Tensor:
    shape = (*x.shape[:axis], *indices.shape[batch_dims:], *x.shape[axis + 1 :])
    positions = _flat_positions(indices[..., None], [x.shape[axis]])
    if not batch_dims:
        return _select(x, axis, positions.reshape(-1)).reshape(shape)
    _check_batches(x, indices, batch_dims)
    positions = _with_batch_offsets(positions, math.prod(x.shape[:batch_dims]), x.shape[axis])
    rows = _select(x.movedim(axis, batch_dims).flatten(0, batch_dims), 0, positions)
    picked = rows.reshape(
        *x.shape[:batch_dims], math.prod(indices.shape[batch_dims:]), *rows.shape[1:]
    )
    return picked.movedim(batch_dims, axis).reshape(shape)


@kernel(continuity=Continuity.UNBOUNDED)
def gather_nd(x: Tensor, indices: Tensor, batch_dims: int) -> Tensor:
    _check_batches(x, indices, batch_dims)
    end = batch_dims + indices.shape[-1]
    batch, sizes, rest = math.prod(x.shape[:batch_dims]), x.shape[batch_dims:end], x.shape[end:]
    positions = _with_batch_offsets(_flat_positions(indices, sizes), batch, math.prod(sizes))
    rows = _select(x.reshape(batch * math.prod(sizes), *rest), 0, positions)
    return rows.reshape((*indices.shape[:-1], *rest))


def _check_batches(x: Tensor, indices: Tensor, batch_dims: int) -> None:
    if x.shape[:batch_dims] != indices.shape[:batch_dims]:
        raise ValueError(f"the batch axes of {list(x.shape)} and {list(indices.shape)} differ")


@kernel(continuity=Continuity.UNBOUNDED)
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, adds: bool) -> Tensor:
    rows, positions, updates = _as_rows(x, indices, updates)
    return _like(x, (rows.index_add if adds else rows.index_copy)(0, positions, updates))


@kernel(lacking_on_mps=True)
def scatter_reduced(x: Tensor, indices: Tensor, updates: Tensor, kind: str) -> Tensor:
    rows, positions, updates = _as_rows(x, indices, updates)
    places = positions.reshape(-1, *[1] * (rows.ndim - 1)).expand_as(updates)
    return _like(x, rows.scatter_reduce(0, places, updates, kind))


def _as_rows(x: Tensor, indices: Tensor, updates: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    sizes, rest = x.shape[: indices.shape[-1]], x.shape[indices.shape[-1] :]
    if updates.shape != (*indices.shape[:-1], *rest):
        raise ValueError(f"updates {list(updates.shape)} do not fit indices {list(indices.shape)}")
    positions = _flat_positions(indices, sizes).reshape(-1)
    rows, updates = x.reshape(math.prod(sizes), *rest), updates.reshape(len(positions), *rest)
    if not x.is_cpu:  # a spare row takes what is out of range, since picking that out would wait
        rows, positions = torch.cat([rows.new_zeros(1, *rest), rows]), positions + 1
    return rows, positions, updates


def _like(x: Tensor, rows: Tensor) -> Tensor:
    """Undoes `_as_rows`."""
    return (rows if x.is_cpu else rows[1:]).reshape(x.shape)


def boolean_mask(x: Tensor, mask: Tensor, axis: int) -> Tensor:
    return x[(slice(None),) * axis + (mask,)]


@kernel(continuity=Continuity.UNBOUNDED, repeats=True)
def repeat(x: Tensor, repeats: Tensor | int, axis: int) -> Tensor:
    return x.repeat_interleave(repeats, axis)


def partition(x: Tensor, labels: Tensor, count: int) -> tuple[Tensor, ...]:
    if ((labels < 0) | (labels >= count)).any():
        raise IndexError(f"a partition is not in [0, {count})")
    return tuple(x[labels == label] for label in range(count))


@kernel(lacking_on_mps=True)
def stitch(indices: Sequence[Tensor], parts: Sequence[Tensor]) -> Tensor:
    """Where an index repeats, its last row wins."""
    pairs = zip(indices, parts, strict=True)
    rows = torch.cat([part.reshape(i.numel(), *part.shape[i.ndim :]) for i, part in pairs])
    positions = torch.cat([each.reshape(-1) for each in indices]).long()
    least, most = torch.stack(positions.aminmax()).tolist() if len(positions) else (0, -1)
    if least < 0:
        raise IndexError(f"rows cannot be stitched to the place {least}")
    count = most + 1
    order = torch.arange(1, len(positions) + 1, device=rows.device)
    last = order.new_zeros(count).scatter_reduce(0, positions, order, "amax")
    return torch.cat([rows.new_zeros(1, *rows.shape[1:]), rows])[last]


@kernel(lacking_on_mps=True)
def reduce_segments(x: Tensor, ids: Tensor, count: int, kind: str, empty: float) -> Tensor:
    """Rows with a negative id are dropped, and a segment without rows holds `empty`."""
    if x.shape[: ids.ndim] != ids.shape:
        raise ValueError(f"segment ids {list(ids.shape)} do not fit data {list(x.shape)}")
    rows, places = x.reshape(ids.numel(), *x.shape[ids.ndim :]), ids.reshape(-1).long().clamp(-1)
    places = places if x.is_cpu else places.masked_fill(places >= count, -1)
    places = (places + 1).reshape(-1, *[1] * (rows.ndim - 1)).expand_as(rows)
    start = rows.new_full((count + 1, *rows.shape[1:]), empty)
    if kind == "sum":
        return start.scatter_add(0, places, rows)[1:]
    # A type's lowest or highest number takes part, and so replaces an infinity.
    y = start.scatter_reduce(0, places, rows, kind, include_self=empty != 0)[1:]
    if kind in ("amax", "amin") and y.requires_grad:
        # torch would give a share of the gradient to an `empty` that ties with the result.
        hits = rows == torch.cat([start[:1], y]).gather(0, places)
        shares = torch.zeros_like(start).scatter_add(0, places, hits.to(x.dtype)).clamp(min=1)
        change = torch.where(hits & rows.isfinite(), rows - rows.detach(), 0)
        return y.detach() + (torch.zeros_like(start).scatter_add(0, places, change) / shares)[1:]
    return y


# Reordering


def sort_order(x: Tensor, axis: int, descending: bool) -> Tensor:
    return x.argsort(dim=axis, descending=descending, stable=True).int()


def sort(x: Tensor, axis: int, descending: bool) -> Tensor:
    return x.sort(dim=axis, descending=descending, stable=True).values


def search_sorted(edges: Tensor, values: Tensor, side: str) -> Tensor:
    return torch.searchsorted(edges.contiguous(), values.contiguous(), side=side)


@kernel(lacking_on_mps=True)
def unique(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Values in order of first appearance, each element's place among them, and their counts."""
    values, places, counts = x.detach().unique(return_inverse=True, return_counts=True)
    positions = torch.arange(len(x), device=x.device)
    order = torch.full_like(counts, len(x)).scatter_reduce(0, places, positions, "amin").argsort()
    return values[order], order.argsort()[places].to(dtype), counts[order].to(dtype)


def reverse_sequence(x: Tensor, lengths: Tensor, sequence_axis: int, batch_axis: int) -> Tensor:
    rows = x.movedim((batch_axis, sequence_axis), (0, 1))
    steps, ends = torch.arange(rows.shape[1], device=x.device), lengths[:, None]
    order = torch.where(steps < ends, ends - 1 - steps, steps)
    return gather(rows, order, 1, 1).movedim((0, 1), (batch_axis, sequence_axis))
