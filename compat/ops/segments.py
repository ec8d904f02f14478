"""Reductions over labelled rows, and the counts and histograms that are built on them."""

from collections.abc import Callable
from typing import Any

import torch

from torchtfutil.compat.ir import dtypes
from torchtfutil.compat.kernels import array_kernels
from torchtfutil.compat.ops import arithmetic, arrangement, creation, gathers, types
from torchtfutil.compat.ops.gathers import needed_length
from torchtfutil.compat.ops.registry import member, tf, tf_math
from torchtfutil.compat.trace import Tensor, bounded, convert, emit_like
from torchtfutil.compat.trace.conversion import as_indices, as_size, static

_TORCH_NAMES = {"sum": "sum", "prod": "prod", "max": "amax", "min": "amin"}


def _reduced(kind: str, x: Tensor, ids: Tensor, count: Any, empty: Any, name: Any) -> Tensor:
    if kind == "mean":  # torch's own rounds integers down, and ONNX lacks it
        sums, counts = (segment_sum(y, ids, count) for y in (x, creation.ones_like(x, "int32")))
        divide = member("truncatediv" if x.dtype.is_integer else "truediv")
        return divide(sums, types.cast(arithmetic.maximum(counts, 1), x.dtype), name)
    count = as_size(count)
    shape = (*static([count]), *x.dims[ids.rank :])
    args = (array_kernels.reduce_segments, x, ids, count, _TORCH_NAMES[kind], empty)
    with bounded(x.dtype, [count, *(size or 1 for size in shape[1:])]):
        return emit_like(f"Segment{kind.title()}", *args, shape=shape, name=name)


def _of_free_length(y: Tensor) -> Tensor:
    if y.constant is None:
        y.static_shape = (None, *y.dims[1:])  # TensorFlow does not look at constant ids
    return y


def _register(kind: str) -> Callable[..., Tensor]:
    @tf_math(f"segment_{kind}")
    def of_sorted(data: Any, segment_ids: Any, name: str | None = None) -> Tensor:
        ids = as_indices(segment_ids)
        empty = int(kind == "prod")
        return _of_free_length(_reduced(kind, convert(data), ids, needed_length(ids), empty, name))

    @tf_math(f"unsorted_segment_{kind}")
    def of_unsorted(
        data: Any, segment_ids: Any, num_segments: Any, name: str | None = None
    ) -> Tensor:
        x = convert(data)
        if kind == "mean" and x.dtype.is_integer:  # TensorFlow divides the sums with `/`
            x = types.cast(x, "float64" if x.dtype.size > 2 else "float32")
        empty: Any = int(kind == "prod")
        if kind in ("max", "min"):
            limits = (torch.iinfo if x.dtype.is_integer else torch.finfo)(x.dtype.torch)
            empty = limits.min if kind == "max" else limits.max
        return _reduced(kind, x, as_indices(segment_ids), num_segments, empty, name)

    return of_unsorted


segment_sum, *_ = map(_register, (*_TORCH_NAMES, "mean"))


@tf_math("unsorted_segment_sqrt_n")
def unsorted_segment_sqrt_n(
    data: Any, segment_ids: Any, num_segments: Any, name: str | None = None
) -> Tensor:
    counts = segment_sum(creation.ones_like(data), segment_ids, num_segments)
    root = arithmetic.sqrt(arithmetic.maximum(counts, 1))
    return arithmetic.truediv(segment_sum(data, segment_ids, num_segments), root, name)


def of_chosen_rows(
    kind: str, data: Any, indices: Any, segment_ids: Any, count: Any = None, name: str | None = None
) -> Tensor:
    length = needed_length(as_indices(segment_ids)) if count is None else count
    y = member(f"unsorted_segment_{kind}")(gathers.gather(data, indices), segment_ids, length, name)
    return _of_free_length(y) if count is None else y


def _register_sparse(kind: str) -> None:
    @tf(f"sparse_segment_{kind}", f"sparse.segment_{kind}")
    def apply(
        data: Any, indices: Any, segment_ids: Any, name: str | None = None, num_segments: Any = None
    ) -> Tensor:
        return of_chosen_rows(kind, data, indices, segment_ids, num_segments, name)


for _kind in ("sum", "mean", "sqrt_n"):
    _register_sparse(_kind)


@tf_math("bincount")
def bincount(
    arr: Any,
    weights: Any = None,
    minlength: Any = None,
    maxlength: Any = None,
    dtype: Any = dtypes.int32,
) -> Tensor:
    ids = convert(arr, dtypes.int32)
    length = needed_length(ids)
    length = length if minlength is None else arithmetic.maximum(length, minlength)
    length = length if maxlength is None else arithmetic.minimum(length, maxlength)
    weights = creation.ones_like(ids, dtype) if weights is None else weights
    return segment_sum(weights, arithmetic.where_v2(arithmetic.less(ids, length), ids, -1), length)


@tf("histogram_fixed_width_bins")
def histogram_fixed_width_bins(
    values: Any,
    value_range: Any,
    nbins: Any = 100,
    dtype: Any = dtypes.int32,
    name: str | None = None,
) -> Tensor:
    x = convert(values)
    low, high = convert(value_range, x.dtype)
    fraction = (x - low) / (high - low)
    count = types.cast(nbins, fraction.dtype)
    return types.cast(arithmetic.clip_by_value(fraction * count, 0, count - 1), dtypes.int32, name)


@tf("histogram_fixed_width")
def histogram_fixed_width(
    values: Any,
    value_range: Any,
    nbins: Any = 100,
    dtype: Any = dtypes.int32,
    name: str | None = None,
) -> Tensor:
    x = convert(values)
    low, high = convert(value_range, x.dtype)
    # Unlike histogram_fixed_width_bins, TensorFlow's kernel divides in float64.
    offsets, span, count = (types.cast(n, dtypes.float64) for n in (x - low, high - low, nbins))
    bins = types.cast(arithmetic.clip_by_value(offsets / (span / count), 0, count - 1), "int32")
    return segment_sum(creation.ones_like(bins, dtype), bins, nbins, name)


@tf_math("confusion_matrix")
def confusion_matrix(
    labels: Any,
    predictions: Any,
    num_classes: Any = None,
    dtype: Any = dtypes.int32,
    name: str | None = None,
    weights: Any = None,
) -> Tensor:
    columns = [arrangement.reshape(types.cast(x, "int64"), [-1]) for x in (labels, predictions)]
    pairs = arrangement.stack(columns, 1)
    count = needed_length(pairs) if num_classes is None else num_classes
    votes = creation.ones_like(columns[0]) if weights is None else weights
    return gathers.scatter_nd(pairs, types.cast(votes, dtype), [count, count], name)
