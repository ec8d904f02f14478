"""Random draws beyond the normal and the uniform. Seeds are ignored: torch's generator decides."""

from typing import Any

from torchtfutil.compat.ir import dtypes
from torchtfutil.compat.kernels import random_kernels
from torchtfutil.compat.ops import arithmetic, arrangement, creation, subscripts, types
from torchtfutil.compat.ops.registry import tf
from torchtfutil.compat.trace.allocation import bounded
from torchtfutil.compat.trace.conversion import as_size, as_sizes, convert, static
from torchtfutil.compat.trace.tensor import Tensor
from torchtfutil.compat.trace.tracer import emit


@tf("set_random_seed", "random.set_random_seed")
def set_random_seed(seed: Any) -> None:
    """A network has no say in its caller's random numbers."""


@tf("random_shuffle", "random.shuffle")
def shuffle(value: Any, seed: Any = None, name: str | None = None) -> Tensor:
    x = convert(value)
    args = (random_kernels.shuffle, x)
    return emit("RandomShuffle", *args, shape=x.dims, dtype=x.dtype, name=name, stateful=True)


@tf("random.categorical")
def categorical(
    logits: Any, num_samples: Any, dtype: Any = None, seed: Any = None, name: str | None = None
) -> Tensor:
    x, count = convert(logits), as_size(num_samples)
    x.set_shape([None, None])
    shape, args = (x.dims[0], *static([count])), (random_kernels.categorical, x, count)
    with bounded(dtypes.int64, [x.dims[0] or 1, count]):
        drawn = emit(
            "Multinomial", *args, shape=shape, dtype=dtypes.int64, name=name, stateful=True
        )
    return types.cast(drawn, dtype or dtypes.int64)


@tf("multinomial", "random.multinomial")
def multinomial(
    logits: Any,
    num_samples: Any,
    seed: Any = None,
    name: str | None = None,
    output_dtype: Any = None,
) -> Tensor:
    return categorical(logits, num_samples, output_dtype, seed, name)


def _for_each(op: str, function: Any, parameter: Tensor, shape: Any) -> Tensor:
    sizes = as_sizes(shape)
    dims = (*static(sizes), *parameter.dims)
    with bounded(parameter.dtype, sizes, copies_of=parameter):
        return emit(
            op, function, parameter, sizes, shape=dims, dtype=parameter.dtype, stateful=True
        )


@tf("random_gamma", "random.gamma")
def gamma(
    shape: Any,
    alpha: Any,
    beta: Any = None,
    dtype: Any = dtypes.float32,
    seed: Any = None,
    name: str | None = None,
) -> Tensor:
    rate = convert(1 if beta is None else beta, dtype)
    alpha = convert(alpha, dtype) + creation.zeros_like(rate)
    drawn = _for_each("RandomGamma", random_kernels.gamma, alpha, shape)
    return arithmetic.truediv(drawn, rate, name)


@tf("random_poisson", "random.poisson")
def poisson(
    lam: Any, shape: Any, dtype: Any = dtypes.float32, seed: Any = None, name: str | None = None
) -> Tensor:
    rate = types.cast(lam, dtypes.float64)
    return types.cast(_for_each("RandomPoisson", random_kernels.poisson, rate, shape), dtype, name)


@tf("random_crop", "image.random_crop")
def random_crop(value: Any, size: Any, seed: Any = None, name: str | None = None) -> Tensor:
    x = convert(value)
    choices = arrangement.shape_of(x) - convert(size, dtypes.int32) + 1
    draws = creation.random_uniform([x.rank], 0, dtypes.int32.max, dtypes.int32)
    return subscripts.slice_(x, arithmetic.mod(draws, choices), size, name)
