"""`TensorSpec`, which stands where TensorFlow had a placeholder."""

import numbers
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torchtfutil.base.arrays import as_tensor, as_torch_dtype, as_type, fits
from torchtfutil.base.errors import Error
from torchtfutil.base.transfers import upload
from torchtfutil.network.body import Template
from torchtfutil.state.session import get_default_session


@dataclass(frozen=True, init=False)
class TensorSpec:
    """The name, shape and type of an input. `None` is a free axis, or a shape of any rank."""

    shape: tuple[int | None, ...] | None
    dtype: torch.dtype
    name: str | None

    def __init__(
        self, shape: Iterable[Any] | None, dtype: Any = torch.float32, name: str | None = None
    ) -> None:
        if not isinstance(name, str | None):
            raise Error(f"The name of a TensorSpec must be text, not {name!r}.")
        vars(self).update(shape=_sizes(shape), dtype=as_torch_dtype(dtype), name=name)

    def is_compatible_with(self, tensor: torch.Tensor) -> bool:
        """Whether the tensor has this type and a shape that fits."""
        return tensor.dtype == self.dtype and has_shape(self, tensor.shape)


def _sizes(shape: Any) -> tuple[int | None, ...] | None:
    if shape is None:
        return None
    sizes = list(shape) if isinstance(shape, Iterable) else None
    if sizes is None or not all(n is None or isinstance(n, numbers.Integral) for n in sizes):
        raise Error(f"shape must list sizes, with None for a free one; got {shape!r}.")
    return tuple(None if n is None or n < 0 else int(n) for n in sizes)


def as_spec(value: Any, what: str) -> TensorSpec:
    if isinstance(value, Template):
        return TensorSpec(value.shape, value.dtype, value.name)
    if not isinstance(value, TensorSpec):
        raise Error(f"{what} must be a TensorSpec(shape, dtype, name), not {type(value).__name__}.")
    return value


def has_shape(spec: TensorSpec, shape: Sequence[int]) -> bool:
    return spec.shape is None or fits(spec.shape, shape)


def check_shape(spec: TensorSpec, shape: Sequence[int], what: str) -> None:
    if not has_shape(spec, shape):
        raise Error(f"{what} must have shape {list(spec.shape or ())}, but has {list(shape)}.")


def fed(spec: TensorSpec, value: Any, what: str) -> torch.Tensor:
    """A copy of `value` as a placeholder would hold it: of its type, on the session's device."""
    tensor = as_tensor(value, what)
    check_shape(spec, tensor.shape, what)
    return upload(as_type(tensor, spec.dtype, what), get_default_session().device, copy=True)
