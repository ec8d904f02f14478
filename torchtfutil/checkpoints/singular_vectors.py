"""The `u` of a spectral norm, between TensorFlow's way to use it and torch's.

TensorFlow's code does its turns of the power method from the stored `u` in every call. torch does
them only in training, and otherwise divides by `u @ W @ v`. So `v` is given the length that makes
this product TensorFlow's estimate, and `u` keeps the stored values.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from torchtfutil.base.errors import warn
from torchtfutil.base.torch_internals import spectral_norm_of
from torchtfutil.checkpoints.axes import Shape
from torchtfutil.checkpoints.torch_layers import Destination, Values

_MOST_POWER = 64.0  # of the singular values, by which a search for `u` weights their vectors
_BISECTIONS = 50
_TURNS = 15  # as many as torch starts with


@dataclass(eq=False, kw_only=True)
class SingularVector(Destination):
    """`norm` is torch's hook or parametrization on `kernel`, and `variable` is its `u`."""

    kernel: Destination
    v: Destination
    norm: Any

    @property
    def tensors(self) -> Values:
        return {self.name: self.variable, self.v.name: self.v.variable}

    @property
    def role(self) -> str:
        return "u"

    @property
    def shapes(self) -> list[Shape]:
        """Usually it lies along the stored kernel's last axis, but it may lie along the others."""
        last = self.kernel.shape[self._last_axis]
        rest = self.kernel.variable.numel() // last
        return list(dict.fromkeys([(1, last), (last,), (rest, 1), (1, rest)]))

    @property
    def has_same_matrix(self) -> bool:
        """Whether torch flattens the kernel as TensorFlow does, and so trains to the same norm."""
        return len(self.kernel.shape) == 2 or self._own_axis == self._last_axis

    @property
    def _last_axis(self) -> int:
        """The axis of torch's kernel that is the last in TensorFlow."""
        return 1 if self.kernel.is_table else 0

    @property
    def _own_axis(self) -> int:
        return self.norm.dim % len(self.kernel.shape)

    def to_torch(self, value: torch.Tensor, earlier: Values | None = None) -> Values:
        kernel = _precise((earlier or {}).get(self.kernel.name, self.kernel.variable))
        shape, own = tuple(value.shape), self._own_matrix(kernel)
        estimate = self._estimate(self._stored_matrix(kernel, shape), _precise(value).flatten())
        if not estimate > 0:  # a kernel or a `u` of zeros, with which TensorFlow gives NaN
            return {}
        u = _precise(value).flatten() if self._is_own_u(shape) else _leading_vector(own)
        v = u @ own
        return {self.name: u, self.v.name: v * (estimate / v.dot(v))}

    def from_torch(self, like: torch.Tensor | None = None) -> torch.Tensor:
        """A `u` from which TensorFlow comes to the norm that the layer uses in `eval()`."""
        shape = self.shapes[0] if like is None else tuple(like.shape)
        kernel, u, v = map(_precise, (self.kernel.variable, self.variable, self.v.variable))
        matrix, wanted = self._stored_matrix(kernel, shape), float(u @ self._own_matrix(kernel) @ v)
        if not self._is_own_u(shape):
            u = _leading_vector(matrix) if like is None else _precise(like).flatten()
        rounding = 4 * torch.finfo(self.variable.dtype).eps + 1e-6
        if abs(self._estimate(matrix, u) - wanted) > rounding * abs(wanted):
            u = self._search(matrix, u, wanted)
        if abs((found := self._estimate(matrix, u)) - wanted) > rounding * abs(wanted):
            warn(
                f"TensorFlow will divide {self.kernel.name} by {found:.6g}, where the module "
                f"divides by {wanted:.6g}: no u gives that. "
                + ("Call it once in train() first." if self.has_same_matrix else self.advice)
            )
        return u.reshape(shape).to(self.variable.dtype)

    @property
    def advice(self) -> str:
        return f"Give its spectral_norm dim={self._last_axis}, which flattens as TensorFlow does."

    def _is_along_last(self, shape: Shape) -> bool:
        return shape in self.shapes[:2]

    def _is_own_u(self, shape: Shape) -> bool:
        is_same_side = self._is_along_last(shape) == (self._own_axis == self._last_axis)
        return is_same_side and self.has_same_matrix

    def _own_matrix(self, kernel: torch.Tensor) -> torch.Tensor:
        return kernel.movedim(self._own_axis, 0).flatten(1)

    def _stored_matrix(self, kernel: torch.Tensor, shape: Shape) -> torch.Tensor:
        """The kernel as TensorFlow flattens it, with a row for each element of such a `u`."""
        conversion = self.kernel.conversion
        matrix = conversion.undo(kernel, conversion.shapes[-1]).flatten(0, -2)
        return matrix.T if self._is_along_last(shape) else matrix

    def _estimate(self, matrix: torch.Tensor, u: torch.Tensor) -> float:
        for _ in range(self.norm.n_power_iterations):
            u = matrix @ F.normalize(u @ matrix, dim=0)
        return float(u.norm())

    def _search(self, matrix: torch.Tensor, start: torch.Tensor, wanted: float) -> torch.Tensor:
        """Moves `start` on or back by a fraction of turns, with which the estimate only grows."""
        vectors, values, _ = torch.linalg.svd(matrix, full_matrices=False)
        kept = values > 1e-6 * values[0]
        vectors, values = vectors[:, kept], values[kept]
        shares, low, high = start @ vectors, -_MOST_POWER, _MOST_POWER
        for _ in range(_BISECTIONS):
            power = (low + high) / 2
            weights = (shares.abs().log() + power * values.log()).softmax(0)
            u = F.normalize(vectors @ weights.copysign(shares), dim=0)
            low, high = (power, high) if self._estimate(matrix, u) < wanted else (low, power)
        return u


def _leading_vector(matrix: torch.Tensor) -> torch.Tensor:
    u = matrix[:, matrix.norm(dim=0).argmax()]
    for _ in range(_TURNS):
        u = F.normalize(matrix @ (u @ matrix), dim=0)
    return u


def _precise(value: torch.Tensor) -> torch.Tensor:
    return value.detach().to("cpu", torch.float64)


def spectral_forms(kernel: Destination, by_id: dict[int, Destination]) -> list[list[Destination]]:
    """The way to store the vectors of this kernel's spectral norm, if it has one."""
    is_weight = kernel.is_kernel or kernel.is_table
    if not (is_weight and kernel.layer is not None and (found := spectral_norm_of(kernel.layer))):
        return []
    norm, u, v = found
    if id(u) not in by_id or id(v) not in by_id:
        return []
    place = (by_id[id(u)].name, u, kernel.layer, kernel.scope, "u")
    return [[SingularVector(*place, form="u", kernel=kernel, v=by_id[id(v)], norm=norm)]]
