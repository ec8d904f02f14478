"""TensorFlow 1's and dnnlib's operations, under their own names and with their own defaults."""

from torchtfutil.compat.ops import (  # noqa: F401  (importing registers the operations)
    activations,
    arithmetic,
    arrangement,
    assertions,
    branches,
    convolution,
    creation,
    decompositions,
    dnnlib,
    elementwise,
    gathers,
    gradients,
    initializers,
    linalg,
    loops,
    neural,
    operators,
    permutations,
    random_draws,
    reductions,
    segments,
    spectral,
    subscripts,
    tf_scopes,
    tf_variables,
    types,
)
from torchtfutil.compat.ops.registry import MEMBERS

__all__ = ["MEMBERS"]
