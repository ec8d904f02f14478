"""Variable initializers. They run when variables are reset, never when a file is loaded."""

import math
from collections.abc import Callable
from typing import Any

from torchtfutil.compat.ops import arrangement, creation, types
from torchtfutil.compat.ops.registry import tf
from torchtfutil.compat.trace import dtypes, kernels
from torchtfutil.compat.trace.conversion import as_ints
from torchtfutil.compat.trace.graph import CONTEXT, emit
from torchtfutil.compat.trace.tensor import Tensor
from torchtfutil.variables import fans

# The standard deviation of a unit normal that is cut off at plus and minus two.
_TRUNCATED_STDDEV = math.sqrt(1 - 4 * math.exp(-2) / math.sqrt(2 * math.pi) / math.erf(2**0.5))

#: Source may pass one of these without calling it, as it can TensorFlow's classes.
FACTORIES: list[Callable[..., Any]] = []


class Initializer:
    def __init__(self, make: Callable[[list[int], Any], Tensor], dtype: Any) -> None:
        self._make, self._dtype = make, dtype

    def __call__(self, shape: Any, dtype: Any = None, partition_info: Any = None) -> Tensor:
        return self._make(as_ints(shape), dtype or self._dtype)


def initializer(factory: Callable[..., Initializer]) -> Callable[..., Initializer]:
    FACTORIES.append(factory)
    return tf(f"initializers.{factory.__name__}", f"{factory.__name__}_initializer")(factory)


@initializer
def zeros(dtype: Any = dtypes.float32) -> Initializer:
    return Initializer(creation.zeros, dtype)


@initializer
def ones(dtype: Any = dtypes.float32) -> Initializer:
    return Initializer(creation.ones, dtype)


@initializer
def constant(
    value: Any = 0, dtype: Any = dtypes.float32, verify_shape: bool = False
) -> Initializer:
    return Initializer(
        lambda shape, t: creation.constant(value, t, shape, None, verify_shape), dtype
    )


@initializer
def random_normal(
    mean: Any = 0.0, stddev: Any = 1.0, seed: Any = None, dtype: Any = dtypes.float32
) -> Initializer:
    return Initializer(lambda shape, t: creation.random_normal(shape, mean, stddev, t), dtype)


@initializer
def truncated_normal(
    mean: Any = 0.0, stddev: Any = 1.0, seed: Any = None, dtype: Any = dtypes.float32
) -> Initializer:
    return Initializer(lambda shape, t: creation.truncated_normal(shape, mean, stddev, t), dtype)


@initializer
def random_uniform(
    minval: Any = 0, maxval: Any = None, seed: Any = None, dtype: Any = dtypes.float32
) -> Initializer:
    return Initializer(lambda shape, t: creation.random_uniform(shape, minval, maxval, t), dtype)


@initializer
def variance_scaling(
    scale: float = 1.0,
    mode: str = "fan_in",
    distribution: str = "truncated_normal",
    seed: Any = None,
    dtype: Any = dtypes.float32,
) -> Initializer:
    def make(shape: list[int], dtype: Any) -> Tensor:
        fan_in, fan_out = fans(shape)
        fan = {"fan_in": fan_in, "fan_out": fan_out, "fan_avg": (fan_in + fan_out) / 2}[mode]
        stddev = math.sqrt(scale / max(fan, 1))
        if distribution == "uniform":
            return creation.random_uniform(shape, -stddev * 3**0.5, stddev * 3**0.5, dtype)
        if distribution == "untruncated_normal":
            return creation.random_normal(shape, 0.0, stddev, dtype)
        return creation.truncated_normal(shape, 0.0, stddev / _TRUNCATED_STDDEV, dtype)

    return Initializer(make, dtype)


@initializer
def glorot_uniform(seed: Any = None, dtype: Any = dtypes.float32) -> Initializer:
    return variance_scaling(1.0, "fan_avg", "uniform", dtype=dtype)


@initializer
def glorot_normal(seed: Any = None, dtype: Any = dtypes.float32) -> Initializer:
    return variance_scaling(1.0, "fan_avg", dtype=dtype)


@initializer
def orthogonal(gain: float = 1.0, seed: Any = None, dtype: Any = dtypes.float32) -> Initializer:
    def make(shape: list[int], dtype: Any) -> Tensor:
        flat = (math.prod(shape[:-1]), shape[-1])
        args = (kernels.orthogonal, CONTEXT, *flat)
        matrix = emit("orthogonal", *args, shape=flat, dtype=dtypes.float32, stateful=True)
        return types.cast(arrangement.reshape(matrix * gain, shape), dtype)

    return Initializer(make, dtype)
