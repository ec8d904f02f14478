"""Random draws, each with its kernel.

In a program, an op with a seed of its own or of its graph has a generator of its own in each
session. Any other op draws from torch's global one, and so do all ops of a network.
"""

from typing import Any, NamedTuple

import torch

from torchtfutil.base.draws import seeded
from torchtfutil.compat.ir import dtypes, supervisor
from torchtfutil.compat.ir.blocks import Context
from torchtfutil.compat.ir.kernel import Effect, Speller, kernel, spells
from torchtfutil.compat.ir.shapes import Sizes
from torchtfutil.compat.ops import arithmetic, arrangement, creation, subscripts, types
from torchtfutil.compat.ops.registry import REQUIRED, ending_in, graph_op, same, tf
from torchtfutil.compat.trace import CONTEXT, Tensor, bounded, convert, emit, emit_like, tracer
from torchtfutil.compat.trace.conversion import as_int, as_size, as_sizes, convert_alike, static

Stream = torch.Generator | None


@tf("set_random_seed", "random.set_random_seed")
def set_random_seed(seed: Any) -> None:
    """A network has no say in its caller's random numbers."""


@kernel(effect=Effect.RANDOM, differentiable=False)
def generator(context: Context, seeds: tuple[int, ...], number: int) -> Stream:
    return context.owner(()).generator(seeds, number, context.device)


def stream(seed: Any) -> tuple[Any, ...]:
    """The last argument of a random kernel, if it needs one."""
    trace = tracer.current()
    if (graph := trace.ledger.graph) is None or (seed is None and graph.seed is None):
        return ()
    number = graph.count_stream()
    own = (0, number) if seed is None else (1, as_int(seed))
    return (trace.call(generator, CONTEXT, (int(graph.seed or 0), *own), number),)


@kernel(effect=Effect.RANDOM)
def _draws(
    context: Context, kind: str, sizes: Sizes, dtype: torch.dtype, stream: Stream = None
) -> torch.Tensor:
    options: Any = {"dtype": context.compute_dtype(dtype), "device": context.device}
    if kind == "normal":
        return torch.randn(tuple(sizes), generator=stream, **options)
    x = torch.empty(sizes, **options)
    if kind == "truncated_normal":
        # Within two standard deviations, as in TensorFlow.
        return torch.nn.init.trunc_normal_(x, generator=stream)
    return x.uniform_(generator=stream).clamp_max_(_largest_draw(x.dtype))


def _largest_draw(dtype: torch.dtype) -> float:
    """TensorFlow's. torch has one more, for which a dropout's `floor(1 + draw)` would be 2."""
    return 1 - torch.finfo(dtype).eps


@spells(_draws)
def _spell_draws(s: Speller, context: Any, kind: str, sizes: Any, dtype: torch.dtype) -> str:
    arguments = f"{s(sizes)}, {s.made_like(dtype, sizes)}"
    if kind == "truncated_normal":
        return f"torch.nn.init.trunc_normal_(torch.empty({arguments}))"
    if kind == "normal":
        return f"torch.randn({arguments})"
    return f"torch.rand({arguments}).clamp(max={_largest_draw(s.dtype(dtype))})"


class _Draw(NamedTuple):
    """The parameters that most draws end with."""

    dtype: Any = dtypes.float32
    seed: Any = None
    name: str | None = None


def _random(kind: str, shape: Any, scale: Any, offset: Any, draw: _Draw) -> Tensor:
    sizes, dtype, name = as_sizes(shape), dtypes.as_dtype(draw.dtype), draw.name
    if not dtype.is_floating:
        supervisor.unsupported(f"{kind} random numbers of type {dtype.name}")
    args = (CONTEXT, kind, sizes, dtype.torch, *stream(draw.seed))
    with bounded(dtype, sizes):
        x = emit(kind, _draws, *args, shape=static(sizes), dtype=dtype)
    if all(isinstance(each, int | float) for each in (scale, offset)) and (scale, offset) == (1, 0):
        return types.identity(x, name) if name else x
    return arithmetic.add(x * scale, offset, name)


@tf("random_normal", "random.normal")
@ending_in(_Draw)
def random_normal(shape: Any, mean: Any = 0.0, stddev: Any = 1.0, *, draw: _Draw) -> Tensor:
    return _random("normal", shape, stddev, mean, draw)


@tf("truncated_normal", "random.truncated_normal")
@ending_in(_Draw)
def truncated_normal(shape: Any, mean: Any = 0.0, stddev: Any = 1.0, *, draw: _Draw) -> Tensor:
    return _random("truncated_normal", shape, stddev, mean, draw)


@kernel(op="RandomUniformInt", effect=Effect.RANDOM)
def _integers(
    sizes: Sizes, low: torch.Tensor, high: torch.Tensor, stream: Stream = None
) -> torch.Tensor:
    draws = torch.randint(2**62, tuple(sizes), device=low.device, generator=stream)
    return (draws % (high.long() - low.long()) + low).to(low.dtype)


@tf("random_uniform", "random.uniform")
@ending_in(_Draw)
def random_uniform(shape: Any, minval: Any = 0, maxval: Any = None, *, draw: _Draw) -> Tensor:
    dtype = dtypes.as_dtype(draw.dtype)
    if dtype.is_integer and maxval is None:
        raise ValueError("random integers need maxval")
    low, high = convert_alike(minval, 1 if maxval is None else maxval, dtype=dtype)
    if not dtype.is_integer:
        return _random("uniform", shape, high - low, low, draw)
    sizes = as_sizes(shape)
    args = (sizes, low, high, *stream(draw.seed))
    with bounded(dtypes.int64, sizes):
        return emit("uniform", _integers, *args, shape=static(sizes), dtype=dtype, name=draw.name)


@graph_op("RandomUniformInt", ignores="Tout")
def random_integers_node(shape: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return random_uniform(shape, low, high, low.dtype)


same("RandomStandardNormal", "random_normal", dtype=REQUIRED)
same("RandomUniform", "random_uniform", dtype=REQUIRED)
same("TruncatedNormal", "truncated_normal", dtype=REQUIRED)


@kernel(effect=Effect.RANDOM)
def _shuffled(x: torch.Tensor, stream: Stream = None) -> torch.Tensor:
    return x[torch.randperm(len(x), device=x.device, generator=stream)] if x.ndim else x


@tf("random_shuffle", "random.shuffle")
def shuffle(value: Any, seed: Any = None, name: str | None = None) -> Tensor:
    x = convert(value)
    return emit_like("RandomShuffle", _shuffled, x, *stream(seed), shape=x.dims, name=name)


same("RandomShuffle", "random_shuffle")


@kernel(effect=Effect.RANDOM, lacking_on_mps=True)
def _classes(logits: torch.Tensor, count: int, stream: Stream = None) -> torch.Tensor:
    chances = logits.detach().double().softmax(-1)
    if not logits.is_cpu and chances.isnan().any():  # the GPU's own check would end the process
        raise ValueError("logits must not be NaN or infinity, nor all be minus infinity")
    return torch.multinomial(chances, count, replacement=True, generator=stream)


@tf("random.categorical")
def categorical(
    logits: Any, num_samples: Any, dtype: Any = None, seed: Any = None, name: str | None = None
) -> Tensor:
    x, count = convert(logits), as_size(num_samples)
    x.set_shape([None, None])
    shape, args = (x.dims[0], *static([count])), (x, count, *stream(seed))
    with bounded(dtypes.int64, [x.dims[0] or 1, count]):
        drawn = emit("Multinomial", _classes, *args, shape=shape, dtype=dtypes.int64, name=name)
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


@graph_op("Multinomial")
def multinomial_node(logits: Tensor, count: Tensor, *, output_dtype: Any = dtypes.int64) -> Tensor:
    return categorical(logits, count, output_dtype)


def _for_each(op: str, function: Any, parameter: Tensor, shape: Any, seed: Any) -> Tensor:
    sizes = as_sizes(shape)
    dims = (*static(sizes), *parameter.dims)
    with bounded(parameter.dtype, sizes, copies_of=parameter):
        return emit_like(op, function, parameter, sizes, *stream(seed), shape=dims)


@kernel(effect=Effect.RANDOM, lacking_on_mps=True)
def _gamma(alpha: torch.Tensor, sizes: Sizes, stream: Stream = None) -> torch.Tensor:
    distribution = torch.distributions.Gamma(alpha, torch.ones_like(alpha), validate_args=False)
    if stream is None:
        return distribution.rsample(torch.Size(sizes))
    seed = int(torch.randint(2**62, (), device=alpha.device, generator=stream))
    with seeded(seed, alpha.device):  # a distribution takes no generator
        return distribution.rsample(torch.Size(sizes))


@spells(_gamma)
def _spell_gamma(s: Speller, alpha: Any, sizes: Any) -> str:
    distribution = f"torch.distributions.Gamma({s(alpha)}, 1.0, validate_args=False)"
    return f"{distribution}.rsample(torch.Size({s(sizes)}))"


@graph_op("RandomGamma")
def standard_gamma(shape: Any, alpha: Tensor, seed: Any = None) -> Tensor:
    return _for_each("RandomGamma", _gamma, alpha, shape, seed)


@tf("random_gamma", "random.gamma")
@ending_in(_Draw)
def gamma(shape: Any, alpha: Any, beta: Any = None, *, draw: _Draw) -> Tensor:
    rate = convert(1 if beta is None else beta, draw.dtype)
    alpha = convert(alpha, draw.dtype) + creation.zeros_like(rate)
    return arithmetic.truediv(standard_gamma(shape, alpha, draw.seed), rate, draw.name)


@kernel(effect=Effect.RANDOM)
def _poisson(rate: torch.Tensor, sizes: Sizes, stream: Stream = None) -> torch.Tensor:
    if not rate.is_cpu and not (rate >= 0).all():  # the GPU's own check would end the process
        raise ValueError("the rate of a Poisson distribution must not be negative")
    return torch.poisson(rate.detach().expand((*sizes, *rate.shape)), stream)


@tf("random_poisson", "random.poisson")
@ending_in(_Draw)
def poisson(lam: Any, shape: Any, draw: _Draw) -> Tensor:
    rate = types.cast(lam, dtypes.float64)
    counts = _for_each("RandomPoisson", _poisson, rate, shape, draw.seed)
    return types.cast(counts, draw.dtype, draw.name)


@tf("random_crop", "image.random_crop")
def random_crop(value: Any, size: Any, seed: Any = None, name: str | None = None) -> Tensor:
    x = convert(value)
    choices = arrangement.shape_of(x) - convert(size, dtypes.int32) + 1
    draws = random_uniform([x.rank], 0, dtypes.int32.max, dtypes.int32, seed)
    return subscripts.slice_(x, arithmetic.mod(draws, choices), size, name)
