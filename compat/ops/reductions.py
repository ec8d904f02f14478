"""Operations that reduce axes."""

from collections.abc import Callable
from typing import Any

import torch

from torchtfutil.compat.ops import types
from torchtfutil.compat.ops.registry import either, tf_math
from torchtfutil.compat.trace import dtypes, kernels, shapes
from torchtfutil.compat.trace.conversion import as_ints, convert
from torchtfutil.compat.trace.graph import emit
from torchtfutil.compat.trace.tensor import Tensor


def reduction(op: str, function: Any) -> Callable[..., Tensor]:
    def apply(
        input_tensor: Any,
        axis: Any = None,
        keepdims: Any = None,
        name: str | None = None,
        reduction_indices: Any = None,
        keep_dims: Any = None,
    ) -> Tensor:
        x, axis = convert(input_tensor), either(axis, reduction_indices)
        keep = bool(either(keepdims, keep_dims))
        chosen = range(x.rank) if axis is None else as_ints(axis)
        axes = sorted({shapes.positive_axis(each, x.rank) for each in chosen})
        if not axes:  # torch would read an empty list as all axes
            return types.identity(x, name)
        sizes = enumerate(x.dims)
        shape = tuple(1 if i in axes else size for i, size in sizes if keep or i not in axes)
        result = emit(op, function, x, axes, keep, shape=shape, dtype=x.dtype, name=name)
        # torch widens integer sums to 64 bits.
        return types.retyped(result, x.dtype) if x.dtype.is_integer else result

    return apply


reduce_sum = tf_math("reduce_sum")(reduction("Sum", torch.sum))
reduce_mean = tf_math("reduce_mean")(reduction("Mean", kernels.mean))
tf_math("reduce_prod")(reduction("Prod", kernels.product))
tf_math("reduce_max")(reduction("Max", torch.amax))
tf_math("reduce_min")(reduction("Min", torch.amin))
tf_math("reduce_all")(reduction("All", torch.all))
tf_math("reduce_any")(reduction("Any", torch.any))


@tf_math("argmax")
def argmax(
    input: Any,
    axis: Any = None,
    name: str | None = None,
    dimension: Any = None,
    output_type: Any = dtypes.int64,
) -> Tensor:
    x, axis = convert(input), either(axis, dimension)
    axis = 0 if axis is None else shapes.positive_axis(as_ints(axis)[0], x.rank)
    shape = x.dims[:axis] + x.dims[axis + 1 :]
    found = emit("ArgMax", torch.argmax, x, axis, shape=shape, dtype=dtypes.int64, name=name)
    return types.cast(found, output_type)
