"""The singular vectors that torch's spectral norms keep beside their weights."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.nn.utils.spectral_norm import SpectralNorm

_SQUARINGS = 10  # as good as 1,024 turns of the power method


@torch.no_grad()
def refit_spectral_norms(module: nn.Module) -> None:
    """After their weights were changed: vectors that suit another weight understate the norm."""
    for matrix, u, v in _spectral_norms(module):
        _fit_singular_vectors(matrix, u, v)


def _spectral_norms(module: nn.Module) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
    """The weight as a matrix, `u` and `v` of each, in both of torch's forms."""
    for layer in module.modules():
        for hook in layer._forward_pre_hooks.values():
            if isinstance(hook, SpectralNorm):
                weight, u, v = (getattr(layer, f"{hook.name}_{x}") for x in ("orig", "u", "v"))
                yield hook.reshape_weight_to_matrix(weight), u, v
        if isinstance(layer, parametrize.ParametrizationList):
            for index, step in enumerate(layer):
                if isinstance(step, parametrizations._SpectralNorm) and hasattr(step, "_u"):
                    given: Any = tuple(layer.parameters(recurse=False))
                    for earlier in list(layer)[:index]:
                        given = (earlier(*given),)
                    yield step._reshape_weight_to_matrix(*given), step._u, step._v


def _fit_singular_vectors(matrix: torch.Tensor, u: torch.Tensor, v: torch.Tensor) -> None:
    if len(u) > len(v):
        matrix, u, v = matrix.T, v, u
    with torch.autocast(matrix.device.type, enabled=False):
        matrix = matrix.to(torch.promote_types(matrix.dtype, torch.float32))
        power = matrix / matrix.norm()
        power = power @ power.T
        for _ in range(_SQUARINGS):
            power = power @ power
            power /= power.trace()
        left = F.normalize(power.index_select(0, power.diagonal().argmax()[None])[0], dim=0)
        # A weight of zeros has no such vectors, and torch would divide by their product.
        u.copy_(torch.where(matrix.any(), left, u))
        v.copy_(torch.where(matrix.any(), F.normalize(left @ matrix, dim=0), v))
