"""Reductions and `ExpandDims`, whose axes may be computed: their number already tells the rank."""

import math
from functools import partial

import torch

from torchtfutil.compat.ops import arrangement
from torchtfutil.compat.ops.registry import graph_op, member, same
from torchtfutil.compat.trace import Size, Tensor, conversion, emit_like
from torchtfutil.compat.trace.conversion import as_sizes


def _listed(axes: Tensor) -> list[Size]:
    """TensorFlow takes them in any shape."""
    return as_sizes(arrangement.reshape(axes, [-1]) if axes.rank > 1 else axes)


def _are_known(axes: list[Size]) -> bool:
    return all(isinstance(axis, int) for axis in axes)


def _reduced(kind: str, x: Tensor, given: Tensor, keep_dims: bool) -> Tensor:
    axes, reduce = _listed(given), member(f"reduce_{kind}")
    if _are_known(axes):
        return reduce(x, axes, keep_dims)
    if len(axes) > x.rank:
        raise ValueError(f"{x.shape} does not have {len(axes)} axes")
    rest = x.rank - len(axes)
    y = emit_like("Transpose", _moved_last, x, axes, keep_dims, shape=(None,) * (x.rank + 1))
    y = reduce(y, -1)
    return y if keep_dims else arrangement.squeeze(y, range(rest, x.rank))


def _moved_last(x: torch.Tensor, axes: list[int], keeps: bool) -> torch.Tensor:
    """With a new last axis that holds `axes`. They stay with size 1, in place or after the rest."""
    y = x.movedim(tuple(axes), tuple(range(-len(axes), 0)))
    rest, moved = y.shape[: -len(axes)], y.shape[-len(axes) :]
    y = y.reshape(*rest, *[1] * len(axes), math.prod(moved))
    places = tuple(axis % x.ndim for axis in axes)
    return y.movedim(tuple(range(len(rest), x.ndim)), places) if keeps else y


for _op in ("Sum", "Mean", "Max", "Min", "All", "Any"):
    same(_op, partial(_reduced, _op.lower()), keep_dims=False)


@graph_op("Prod")
def product(x: Tensor, axes: Tensor, *, keep_dims: bool = False) -> Tensor:
    if x.sizes is not None and x.rank == 1 and _listed(axes) in ([0], [-1]):
        return conversion.from_sizes([conversion.product(x.sizes)], x.dtype, not keep_dims)
    return _reduced("prod", x, axes, keep_dims)


@graph_op("ExpandDims")
def expand_dims(x: Tensor, axis: Tensor) -> Tensor:
    if len(axes := _listed(axis)) != 1:
        raise ValueError(f"it needs one axis, not {len(axes)}")
    if _are_known(axes):
        return arrangement.expand_dims(x, axes[0])
    return emit_like("ExpandDims", _expanded, x, axes[0], shape=(None,) * (x.rank + 1))


def _expanded(x: torch.Tensor, axis: int) -> torch.Tensor:
    """Not torch's own function, whose axis the passes take for a number."""
    return x.unsqueeze(axis)
