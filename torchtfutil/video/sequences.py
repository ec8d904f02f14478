"""Rearranging batches of sequences."""

import math
from collections.abc import Callable
from typing import Any

import torch

from torchtfutil.base.arrays import as_tensor
from torchtfutil.base.errors import Error, whole_number
from torchtfutil.base.structures import leaves, map_leaves


def with_flat_batch(flat_batch_fn: Callable[..., Any], ndims: int = 4) -> Callable[..., Any]:
    """Let a function of a batch with `ndims` axes take any number of leading axes."""
    ndims = whole_number(ndims, "ndims", 1)

    def fn(x: Any, *args: Any, **kwargs: Any) -> Any:
        x = as_tensor(x, "x")
        if (split := x.ndim - ndims + 1) < 0:
            raise Error(f"x must have at least {ndims - 1} axes, but has shape {list(x.shape)}.")
        leading, rows = x.shape[:split], math.prod(x.shape[:split])

        def restored(y: Any) -> torch.Tensor:
            if not isinstance(y, torch.Tensor) or y.shape[:1] != (rows,):
                found = f"shape {list(y.shape)}" if torch.is_tensor(y) else type(y).__name__
                raise Error(f"flat_batch_fn must return tensors of {rows} rows, not {found}.")
            return y.reshape(leading + y.shape[1:])

        flat = x.reshape(rows, *x.shape[split:])
        return map_leaves(restored, flat_batch_fn(flat, *args, **kwargs))

    return fn


def transpose_batch_time(x: Any) -> Any:
    """Swap the first two axes of a tensor. Anything without them comes back as it is."""
    return x.transpose(0, 1) if isinstance(x, torch.Tensor) and x.ndim >= 2 else x


def dimension(inputs: Any, axis: int = 0) -> int | None:
    """The size along `axis` that all the nested tensors share, or `None` if none has one."""
    sizes = set()
    for each in leaves(inputs):
        if not hasattr(each, "shape"):
            raise Error(f"inputs must hold only tensors, but holds a {type(each).__name__}.")
        if each.shape is not None:
            if not -len(each.shape) <= axis < len(each.shape):
                shape = list(each.shape)
                raise Error(f"inputs must all have an axis {axis}, but one has shape {shape}.")
            sizes.add(each.shape[axis])
    sizes.discard(None)
    if len(sizes) > 1:
        raise Error(f"inputs must agree on axis {axis}, but have the sizes {sorted(sizes)}.")
    return next(iter(sizes), None)


def maybe_pad_or_slice(tensor: Any, desired_length: int) -> torch.Tensor:
    """Cut the first axis to this length, or fill it up with zeros."""
    tensor = as_tensor(tensor, "tensor")
    if tensor.ndim == 0:
        raise Error("tensor must have at least 1 axis, but is a scalar.")
    missing = whole_number(desired_length, "desired_length", 0) - len(tensor)
    if missing > 0:
        return torch.cat([tensor, tensor.new_zeros(missing, *tensor.shape[1:])])
    return tensor[:desired_length] if missing else tensor
