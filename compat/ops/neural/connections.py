"""Dense products, embeddings, dropout and ranking."""

from typing import Any

import torch

from torchtfutil.compat.ir import dtypes, supervisor
from torchtfutil.compat.kernels import neural_kernels
from torchtfutil.compat.ops import activations, arithmetic, arrangement, reductions, types
from torchtfutil.compat.ops.nests import named_results
from torchtfutil.compat.ops.neural.cross_entropy import class_scores
from torchtfutil.compat.ops.random_draws import random_uniform
from torchtfutil.compat.ops.registry import tf
from torchtfutil.compat.trace import Tensor, convert, emit, emit_like
from torchtfutil.compat.trace.conversion import as_size, static


@tf("nn.xw_plus_b")
def xw_plus_b(x: Any, weights: Any, biases: Any, name: str | None = None) -> Tensor:
    return activations.bias_add(arithmetic.matmul(x, weights), biases, name=name)


@tf("nn.relu_layer")
def relu_layer(x: Any, weights: Any, biases: Any, name: str | None = None) -> Tensor:
    return activations.relu(xw_plus_b(x, weights, biases), name)


@tf("nn.embedding_lookup")
def embedding_lookup(
    params: Any,
    ids: Any,
    partition_strategy: str = "mod",
    name: str | None = None,
    validate_indices: bool = True,
    max_norm: Any = None,
) -> Tensor:
    if isinstance(params, list | tuple) and len(params) != 1:
        supervisor.unsupported("an embedding in several partitions")
    table, ids = convert(params[0] if isinstance(params, list | tuple) else params), convert(ids)
    if not ids.dtype.is_integer:
        raise TypeError(f"ids must be integers, got {ids.dtype.name}")
    shape = (*ids.dims, *table.dims[1:])
    rows = emit_like("embedding_lookup", neural_kernels.rows_at, table, ids, shape=shape, name=name)
    if max_norm is None:
        return rows
    energy = reductions.reduce_sum(rows * rows, range(ids.rank, rows.rank), True)
    limit = convert(max_norm, rows.dtype)
    return rows * limit * arithmetic.rsqrt(arithmetic.maximum(energy, limit * limit))


@tf("nn.dropout")
def dropout(
    x: Any,
    keep_prob: Any = None,
    noise_shape: Any = None,
    seed: Any = None,
    name: str | None = None,
    rate: Any = None,
) -> Tensor:
    if (keep_prob is None) == (rate is None):
        raise ValueError("dropout needs one of rate and keep_prob")
    x = convert(x)
    rate = convert(1.0 - keep_prob if rate is None else rate, x.dtype)
    if rate.constant is not None and not 0 <= float(rate.constant) < 1:
        raise ValueError(f"the dropout rate must be in [0, 1), got {float(rate.constant)}")
    if rate.constant is not None and float(rate.constant) == 0:
        return x
    sizes: Any = arrangement.shape_of(x)
    if isinstance(noise_shape, list | tuple) and len(noise_shape) == x.rank:
        sizes = [sizes[i] if size is None else size for i, size in enumerate(noise_shape)]
    elif noise_shape is not None:
        sizes = noise_shape
    kept = arithmetic.greater_equal(random_uniform(sizes, dtype=x.dtype, seed=seed), rate)
    gains = types.cast(kept, x.dtype) / arithmetic.subtract(1, rate)
    return arithmetic.multiply(x, gains, name, op="dropout")


_TopK = named_results("TopK", "values indices")


@tf("nn.top_k", "math.top_k")
def top_k(input: Any, k: Any = 1, sorted: bool = True, name: str | None = None) -> Any:
    x, count = convert(input), as_size(k)
    shape = (*x.dims[:-1], *static([count]))
    indices = emit("indices", neural_kernels.top_indices, x, count, shape=shape, dtype=dtypes.int32)
    wide = types.cast(indices, dtypes.int64)
    return _TopK(emit_like("TopKV2", torch.gather, x, -1, wide, shape=shape, name=name), indices)


@tf("nn.in_top_k", "math.in_top_k")
def in_top_k(predictions: Any, targets: Any, k: Any, name: str | None = None) -> Tensor:
    x = convert(predictions)
    better = arithmetic.greater(x, class_scores(x, targets)[:, None])
    count = reductions.reduce_sum(types.cast(better, dtypes.int32), 1)
    return arithmetic.less(count, types.cast(k, dtypes.int32), name)


@tf("nn.zero_fraction", "math.zero_fraction")
def zero_fraction(value: Any, name: str | None = None) -> Tensor:
    is_zero = arithmetic.equal(value, 0)
    return reductions.reduce_mean(types.cast(is_zero, dtypes.float32), name=name)
