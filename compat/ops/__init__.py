"""TensorFlow 1's and dnnlib's operations, under their own names and with their own defaults."""

from torchtfutil.compat.ops import (  # noqa: F401  (importing registers the operations)
    activations,
    arithmetic,
    arrangement,
    control,
    convolution,
    creation,
    debugging,
    decompositions,
    dnnlib,
    elementwise,
    gathering,
    gradients,
    initializers,
    linalg,
    loops,
    neural,
    operators,
    reductions,
    reordering,
    sampling,
    scopes,
    segments,
    slicing,
    spectral,
    types,
    variables,
)
from torchtfutil.compat.ops.registry import MEMBERS

__all__ = ["MEMBERS"]
