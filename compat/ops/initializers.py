"""Variable initializers. They run when variables are reset, never when a file is loaded."""

import math
from collections.abc import Callable
from typing import Any

import torch

from torchtfutil.compat.ir import dtypes
from torchtfutil.compat.ir.blocks import Context
from torchtfutil.compat.ir.kernel import Effect, kernel
from torchtfutil.compat.ops import arrangement, creation, types
from torchtfutil.compat.ops.random_draws import (
    Stream,
    random_normal,
    random_uniform,
    stream,
    truncated_normal,
)
from torchtfutil.compat.ops.registry import contrib_layers, tf
from torchtfutil.compat.trace import CONTEXT, Tensor, emit
from torchtfutil.compat.trace.conversion import as_ints
from torchtfutil.state.variables import fans

# The standard deviation of a unit normal that is cut off at plus and minus two.
_TRUNCATED_STDDEV = math.sqrt(1 - 4 * math.exp(-2) / math.sqrt(2 * math.pi) / math.erf(2**0.5))

#: Source may pass one of these without calling it, as it can TensorFlow's classes.
FACTORIES: list[Callable[..., Any]] = []
_KERAS: dict[str, Callable[..., Any]] = {}


class Initializer:
    def __init__(self, make: Callable[[list[int], Any], Tensor], dtype: Any) -> None:
        self._make, self._dtype = make, dtype

    def __call__(self, shape: Any, dtype: Any = None, partition_info: Any = None) -> Tensor:
        return self._make(as_ints(shape), dtype or self._dtype)


Factory = Callable[..., Initializer]


def initializer(factory: Factory, name: str | None = None) -> Factory:
    FACTORIES.append(factory)
    name = factory.__name__ = name or factory.__name__
    return tf(f"initializers.{name}", f"{name}_initializer")(factory)


def resolved(choice: Any) -> Any:
    """Layers also take Keras's names, such as "he_normal", and classes for their instances."""
    if isinstance(choice, str):
        if choice not in _KERAS:
            raise ValueError(f"there is no initializer named {choice!r}")
        choice = _KERAS[choice]
    return choice() if any(choice is factory for factory in FACTORIES) else choice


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


def _normal(draw: Callable[..., Tensor], spread: float) -> Factory:
    def factory(
        mean: Any = 0.0, stddev: Any = spread, seed: Any = None, dtype: Any = dtypes.float32
    ) -> Initializer:
        return Initializer(lambda shape, t: draw(shape, mean, stddev, t, seed), dtype)

    return factory


def _uniform(low: float, high: float | None) -> Factory:
    def factory(
        minval: Any = low, maxval: Any = high, seed: Any = None, dtype: Any = dtypes.float32
    ) -> Initializer:
        return Initializer(lambda shape, t: random_uniform(shape, minval, maxval, t, seed), dtype)

    return factory


initializer(_normal(random_normal, 1.0), "random_normal")
initializer(_normal(truncated_normal, 1.0), "truncated_normal")
initializer(_uniform(0, None), "random_uniform")


@initializer
def variance_scaling(
    scale: float = 1.0,
    mode: str = "fan_in",
    distribution: str = "truncated_normal",
    seed: Any = None,
    dtype: Any = dtypes.float32,
) -> Initializer:
    distribution = distribution.lower()
    if distribution not in ("normal", "truncated_normal", "untruncated_normal", "uniform"):
        raise ValueError(f"variance_scaling has no distribution {distribution!r}")

    def make(shape: list[int], dtype: Any) -> Tensor:
        fan_in, fan_out = fans(shape)
        fan = {"fan_in": fan_in, "fan_out": fan_out, "fan_avg": (fan_in + fan_out) / 2}[mode]
        stddev = math.sqrt(scale / max(fan, 1))
        if distribution == "uniform":
            return random_uniform(shape, -stddev * 3**0.5, stddev * 3**0.5, dtype, seed)
        if distribution == "untruncated_normal":
            return random_normal(shape, 0.0, stddev, dtype, seed)
        return truncated_normal(shape, 0.0, stddev / _TRUNCATED_STDDEV, dtype, seed)

    return Initializer(make, dtype)


@initializer
def glorot_uniform(seed: Any = None, dtype: Any = dtypes.float32) -> Initializer:
    return variance_scaling(1.0, "fan_avg", "uniform", seed, dtype)


@initializer
def glorot_normal(seed: Any = None, dtype: Any = dtypes.float32) -> Initializer:
    return variance_scaling(1.0, "fan_avg", seed=seed, dtype=dtype)


@kernel(effect=Effect.RANDOM, lacking_on_mps=True)
def _orthogonal(context: Context, rows: int, columns: int, stream: Stream = None) -> torch.Tensor:
    matrix = torch.empty(rows, columns, device=context.device)
    return torch.nn.init.orthogonal_(matrix, generator=stream)


@initializer
def orthogonal(gain: float = 1.0, seed: Any = None, dtype: Any = dtypes.float32) -> Initializer:
    def make(shape: list[int], dtype: Any) -> Tensor:
        flat = (math.prod(shape[:-1]), shape[-1])
        args = (CONTEXT, *flat, *stream(seed))
        matrix = emit("orthogonal", _orthogonal, *args, shape=flat, dtype=dtypes.float32)
        return types.cast(arrangement.reshape(matrix * gain, shape), dtype)

    return Initializer(make, dtype)


@initializer
def uniform_unit_scaling(
    factor: float = 1.0, seed: Any = None, dtype: Any = dtypes.float32
) -> Initializer:
    def make(shape: list[int], dtype: Any) -> Tensor:
        limit = factor * math.sqrt(3 / max(math.prod(shape[:-1]), 1))
        return random_uniform(shape, -limit, limit, dtype, seed)

    return Initializer(make, dtype)


@tf("initializers.identity")
def identity(gain: float = 1.0, dtype: Any = dtypes.float32) -> Initializer:
    def make(shape: list[int], dtype: Any) -> Tensor:
        rows, columns = shape
        return creation.one_hot(creation.range_(rows), columns, dtype=dtype) * gain

    return Initializer(make, dtype)


def _by_fan_in(scale: float, distribution: str) -> Factory:
    return lambda seed=None: variance_scaling(scale, "fan_in", distribution, seed)


for _author, _scale in {"he": 2.0, "lecun": 1.0}.items():
    for _distribution in ("normal", "uniform"):
        _name = f"{_author}_{_distribution}"
        _KERAS[_name] = tf(f"initializers.{_name}")(_by_fan_in(_scale, _distribution))
for _factory in (zeros, ones, constant, orthogonal, identity):
    _KERAS[_factory.__name__] = _KERAS[_factory.__name__.title()] = _factory
_KERAS |= {"glorot_normal": glorot_normal, "glorot_uniform": glorot_uniform}
_KERAS["VarianceScaling"] = variance_scaling
# Keras's random initializers have a smaller default spread.
for _names, _factory in {
    "RandomNormal random_normal normal": _normal(random_normal, 0.05),
    "TruncatedNormal truncated_normal": _normal(truncated_normal, 0.05),
    "RandomUniform random_uniform uniform": _uniform(-0.05, 0.05),
}.items():
    _KERAS |= dict.fromkeys(_names.split(), _factory)
tf("keras.initializers.get")(resolved)
for _name, _factory in _KERAS.items():
    FACTORIES.append(tf(f"keras.initializers.{_name}")(_factory))


@contrib_layers("xavier_initializer", "xavier_initializer_conv2d")
def xavier(uniform: bool = True, seed: Any = None, dtype: Any = dtypes.float32) -> Initializer:
    return contrib_variance_scaling(1.0, "FAN_AVG", uniform, seed, dtype)


@contrib_layers("variance_scaling_initializer")
def contrib_variance_scaling(
    factor: float = 2.0,
    mode: str = "FAN_IN",
    uniform: bool = False,
    seed: Any = None,
    dtype: Any = dtypes.float32,
) -> Initializer:
    if uniform:
        return variance_scaling(factor, mode.lower(), "uniform", seed, dtype)
    # tf.contrib corrects the variance for the truncation with 1.3, not with the exact factor.
    scale = factor * 1.3 * _TRUNCATED_STDDEV**2
    return variance_scaling(scale, mode.lower(), seed=seed, dtype=dtype)
