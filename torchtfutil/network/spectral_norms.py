"""The singular vectors that torch's spectral norms keep beside their weights."""

import torch
import torch.nn.functional as F
from torch import nn

from torchtfutil.base.torch_internals import spectral_norms

_SQUARINGS = 10  # as good as 1,024 turns of the power method


@torch.no_grad()
def refit_spectral_norms(module: nn.Module) -> None:
    """Call it after weights were changed. The old weight's vectors would understate the norm."""
    for matrix, u, v in spectral_norms(module):
        _fit_singular_vectors(matrix, u, v)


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
