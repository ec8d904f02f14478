"""TensorFlow 1's and dnnlib's operations, under their own names and with their own defaults."""

from torchtfutil.compat.ops import (  # noqa: F401  (importing registers the operations)
    activations,
    arithmetic,
    arrangement,
    control,
    convolution,
    creation,
    dnnlib,
    elementwise,
    gathering,
    initializers,
    operators,
    reductions,
    reordering,
    scopes,
    segments,
    slicing,
    types,
    variables,
)
from torchtfutil.compat.ops.registry import MEMBERS

__all__ = ["MEMBERS"]
