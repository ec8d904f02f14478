"""The ops that place and reduce by index: scatters, segments, partitions, counts and labels."""

from functools import partial
from typing import Any

import torch

from torchtfutil.compat.graphs.array_ops import SLICE_MASKS
from torchtfutil.compat.ir import dtypes, shapes
from torchtfutil.compat.ops import arithmetic, arrangement, creation, gathers, segments, types
from torchtfutil.compat.ops.neural import updates
from torchtfutil.compat.ops.registry import REQUIRED, graph_op, member, same
from torchtfutil.compat.trace import Tensor, emit_many

same("ReverseSequence", "reverse_sequence", seq_dim=REQUIRED, batch_dim=0)
same("DynamicPartition", "dynamic_partition", num_partitions=REQUIRED)
same("ScatterNd", "scatter_nd")
same("ScatterNdNonAliasingAdd", "tensor_scatter_add")
same("SegmentMean", "segment_mean")
for _op in ("Sum", "Prod", "Max", "Min"):
    same(f"Segment{_op}", f"segment_{_op.lower()}")
    same(f"UnsortedSegment{_op} Segment{_op}V2", f"unsorted_segment_{_op.lower()}")
for _op in ("Update", "Add", "Sub", "Mul", "Div", "Min", "Max"):
    same(f"Scatter{_op} ResourceScatter{_op}", f"scatter_{_op.lower()}", ignores="dtype")
for _op in ("Update", "Add", "Sub", "Min", "Max"):
    same(f"TensorScatter{_op}", partial(gathers.scattered, _op.lower()))
    same(f"ScatterNd{_op} ResourceScatterNd{_op}", updates.element_scatter(_op.lower()))
for _op in ("Update", "Add", "Sub"):
    same(f"Inplace{_op}", partial(updates.with_rows, _op.lower()))
for _op, _kind in {"Sum": "sum", "Mean": "mean", "SqrtN": "sqrt_n"}.items():
    _names = f"SparseSegment{_op} SparseSegment{_op}WithNumSegments"
    same(_names, partial(segments.of_chosen_rows, _kind), ignores="sparse_gradient")


def _update_slice(
    change: Any, x: Tensor, begin: Any, end: Any, steps: Any, value: Any, **masks: int
) -> Tensor:
    return change(x, lambda y: member("strided_slice")(y, begin, end, steps, **masks), value)


same("TensorStridedSliceUpdate", partial(_update_slice, updates.with_part), **SLICE_MASKS)
for _op in ("StridedSliceAssign", "ResourceStridedSliceAssign"):
    same(_op, partial(_update_slice, updates.assign_part), **SLICE_MASKS)


@graph_op("DynamicStitch ParallelDynamicStitch")
def dynamic_stitch(*inputs: Tensor) -> Tensor:
    return gathers.dynamic_stitch(inputs[: len(inputs) // 2], inputs[len(inputs) // 2 :])


@graph_op("Bincount")
def count_all(ids: Tensor, size: Tensor, weights: Tensor) -> Tensor:
    """Empty weights count as ones, and an id of `size` or more is left out."""
    if shapes.element_count(weights.static_shape) == 0:
        weights = creation.ones_like(ids, weights.dtype)
    kept = arithmetic.where_v2(arithmetic.less(ids, types.cast(size, ids.dtype)), ids, -1)
    return segments.segment_sum(weights, kept, size)


@graph_op("DenseBincount")
def count_rows(
    ids: Tensor, size: Tensor, weights: Tensor, *, binary_output: bool = False
) -> Tensor:
    """Each row of a matrix is counted by itself."""
    if binary_output:
        counts = count_rows(ids, size, creation.zeros([0], "int32"))
        return types.cast(arithmetic.greater(counts, 0), weights.dtype)
    if ids.shape.with_rank_at_most(2).ndims != 2:
        return count_all(ids, size, weights)
    rows = arrangement.shape_of(ids, out_type=size.dtype)[0]
    is_kept = arithmetic.logical_and(arithmetic.less(ids, size), arithmetic.greater_equal(ids, 0))
    places = arithmetic.where_v2(is_kept, ids + (creation.range_(rows) * size)[:, None], -1)
    return arrangement.reshape(count_all(places, rows * size, weights), [rows, size])


@graph_op("CTCGreedyDecoder")
def best_labels(
    scores: Tensor, lengths: Tensor, *, merge_repeated: bool = False, blank_index: int = -1
) -> list[Tensor]:
    """For scores of [time, batch, class]: a sparse tensor's three parts, and each row's cost."""
    batch = scores.shape.with_rank(3).as_list()[1]
    shapes.merge(lengths.static_shape, (batch,))
    results = [(shape, dtypes.int64) for shape in ((None, 2), (None,), (2,))]
    args = (_best_labels, scores, lengths, bool(merge_repeated), blank_index)
    return emit_many("CTCGreedyDecoder", *args, results=[*results, ((batch, 1), scores.dtype)])


def _best_labels(
    scores: torch.Tensor, lengths: torch.Tensor, merges: bool, blank: int
) -> tuple[torch.Tensor, ...]:
    steps, batch, classes = scores.shape
    if len(lengths) != batch or (lengths > steps).any() or not -classes <= blank < classes:
        raise ValueError(f"the lengths or the blank do not fit scores of {list(scores.shape)}")
    best, labels = scores.detach().transpose(0, 1).max(-1)
    inside = torch.arange(steps, device=scores.device) < lengths[:, None]
    kept = inside & (labels != blank % classes)
    if merges:
        kept[:, 1:] &= labels[:, 1:] != labels[:, :-1]
    indices = torch.stack([kept.nonzero()[:, 0], kept.cumsum(1)[kept] - 1], 1)
    shape = labels.new_tensor([batch, max(kept.sum(1).tolist(), default=0)])
    return indices, labels[kept], shape, -best.where(inside, 0).sum(1, keepdim=True)
