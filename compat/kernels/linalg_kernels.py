"""Kernels of linear algebra and Fourier transforms."""

import torch
from torch import Tensor

from torchtfutil.compat.ir.kernel import Cost, kernel
from torchtfutil.compat.ir.shapes import Sizes

_decomposition = kernel(cost=Cost.STEEP, needs_float32=True, lacking_on_mps=True)


@_decomposition
def svd(x: Tensor, full_matrices: bool) -> tuple[Tensor, Tensor, Tensor]:
    u, s, vh = torch.linalg.svd(x, full_matrices=full_matrices)
    v, rank = vh.mH.resolve_conj(), s.shape[-1]
    return s, _with_turning_rest(u, rank), _with_turning_rest(v, rank)


def _with_turning_rest(basis: Tensor, rank: int) -> Tensor:
    """torch gives the vectors beyond `rank` no gradient. They turn to stay at right angles."""
    if basis.shape[-1] == rank or not basis.requires_grad:
        return basis
    first, rest = basis[..., :rank], basis[..., rank:].detach()
    rest = rest - first @ (first.mH @ rest)
    return torch.cat([first, rest / torch.linalg.vector_norm(rest, dim=-2, keepdim=True)], -1)


@_decomposition
def qr(x: Tensor, full_matrices: bool) -> tuple[Tensor, ...]:
    return tuple(torch.linalg.qr(x, "complete" if full_matrices else "reduced"))


@_decomposition
def eigh(x: Tensor) -> tuple[Tensor, ...]:
    values, vectors = torch.linalg.eigh(x)
    return values.to(x.dtype), vectors


@_decomposition
def slogdet(x: Tensor) -> tuple[Tensor, ...]:
    return tuple(part.to(x.dtype) for part in torch.linalg.slogdet(x))


@_decomposition
def triangular_solve(matrix: Tensor, rhs: Tensor, lower: bool) -> Tensor:
    return torch.linalg.solve_triangular(matrix, rhs, upper=not lower)


@_decomposition
def pseudo_inverse(x: Tensor, cutoff: float | None) -> Tensor:
    default = 10 * max(x.shape[-2:]) * torch.finfo(x.dtype).eps
    return torch.linalg.pinv(x, rtol=default if cutoff is None else cutoff)


def band_part(x: Tensor, below: int, above: int) -> Tensor:
    x = x if below < 0 else x.triu(-below)
    return x if above < 0 else x.tril(above)


@kernel(cost=Cost.STEEP, needs_float32=True)
def fourier(x: Tensor, kind: str, lengths: Sizes) -> Tensor:
    """Over the last axes, which are first cut or padded to `lengths`."""
    return getattr(torch.fft, f"{kind}n")(x, tuple(lengths)).resolve_conj()
