"""Which changes of type a stored value may go through."""

import torch


def survives_cast(value: torch.Tensor, dtype: torch.dtype) -> bool:
    """A float may be rounded, but not overflow. An integer must stay as it is."""
    if value.dtype == dtype:
        return True
    cast = value.to(dtype)
    if value.is_floating_point() or value.is_complex():
        return torch.equal(cast.isfinite(), value.isfinite())
    return torch.equal(cast.real.double(), value.double())
