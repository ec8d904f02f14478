"""Small helpers for tensors. Numbers and NumPy arrays are taken too."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from torchtfutil.base.arrays import as_tensor, as_torch_dtype


def is_tf_expression(x: Any) -> bool:
    """Whether `x` is what takes the place of a TensorFlow expression here: a torch tensor."""
    return isinstance(x, torch.Tensor)


def shape_to_list(shape: Iterable[int | None]) -> list[int | None]:
    """A shape as a list of integers, with `None` for each unknown size."""
    return [None if size is None else int(size) for size in shape]


def flatten(x: Any) -> torch.Tensor:
    """All the elements of `x`, as a vector."""
    return as_tensor(x, "x").reshape(-1)


def log2(x: Any) -> torch.Tensor:
    """The logarithm to base 2 of each element, as a tensor."""
    return torch.log2(as_tensor(x, "x"))


def exp2(x: Any) -> torch.Tensor:
    """2 to the power of each element, as a tensor."""
    return torch.exp2(as_tensor(x, "x"))


def lerp(a: Any, b: Any, t: Any) -> Any:
    """`a` at t = 0 and `b` at t = 1. The result is a tensor if any argument is."""
    a, b, t = _alike(a, b, t)
    return (b - a) * t + a


def lerp_clip(a: Any, b: Any, t: Any) -> Any:
    """`lerp`, with `t` held within [0, 1]."""
    return lerp(a, b, t.clamp(0, 1) if isinstance(t, torch.Tensor) else np.clip(t, 0.0, 1.0))


def saturate_cast(x: torch.Tensor, dtype: Any) -> torch.Tensor:
    """Cast, with values outside the new type's range moved to its ends. Fractions are cut off."""
    dtype = as_torch_dtype(dtype)
    if dtype in (x.dtype, torch.bool) or x.dtype == torch.bool or dtype.is_complex:
        return x.to(dtype)
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    own = torch.finfo(x.dtype) if x.is_floating_point() else torch.iinfo(x.dtype)
    low, high = max(limits.min, own.min), min(limits.max, own.max)
    if dtype.is_floating_point:
        return (x.clamp(low, high) if limits.max < own.max else x).to(dtype)
    if x.is_floating_point() and high * own.eps > 1:  # type: ignore[union-attr]
        # The limit itself rounds up in x's type, and would overflow in the cast.
        inside = x.clamp(low, high).to(dtype)
        return torch.where(x >= float(high), torch.tensor(int(high), dtype=dtype), inside)
    return x.clamp(low, high).to(dtype)


def survives_cast(value: torch.Tensor, dtype: torch.dtype) -> bool:
    """A float may be rounded, but not overflow. An integer must stay as it is."""
    if value.dtype == dtype:
        return True
    cast = value.to(dtype)
    if value.is_floating_point() or value.is_complex():
        return torch.equal(cast.isfinite(), value.isfinite())
    return torch.equal(cast.real.double(), value.double())


def _alike(*values: Any) -> list[Any]:
    """As in TensorFlow, arrays take the type of the tensor that they meet."""
    like = next((value for value in values if isinstance(value, torch.Tensor)), None)
    if like is None:
        return list(values)
    dtype = like.dtype if like.is_floating_point() else None
    return [
        value
        if isinstance(value, torch.Tensor | int | float)
        else as_tensor(value, "An argument").to(like.device, dtype)
        for value in values
    ]
