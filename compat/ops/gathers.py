"""Picking and placing elements by index or by mask."""

from collections.abc import Callable
from typing import Any

from torchtfutil.compat.ir import dtypes, shapes, supervisor
from torchtfutil.compat.kernels import array_kernels
from torchtfutil.compat.ops import arithmetic, arrangement, creation, reductions
from torchtfutil.compat.ops.registry import member, tf
from torchtfutil.compat.trace import Tensor, bounded, conversion, emit, emit_like, emit_many, tracer
from torchtfutil.compat.trace.conversion import as_axis, as_indices, as_int, convert, convert_alike

_REDUCTIONS = {"mul": "prod", "min": "amin", "max": "amax"}


@tf("gather")
def gather(
    params: Any,
    indices: Any,
    validate_indices: Any = None,
    name: str | None = None,
    axis: Any = None,
    batch_dims: int = 0,
) -> Tensor:
    x, indices, batch_dims = convert(params), as_indices(indices), as_int(batch_dims)
    batch_dims += indices.rank if batch_dims < 0 else 0
    axis = as_axis(batch_dims if axis is None else axis, x.rank)
    if not 0 <= batch_dims <= min(axis, indices.rank):
        raise ValueError(f"batch_dims {batch_dims} does not fit axis {axis} and {indices.shape}")
    if x.sizes is not None and indices.constant is not None and indices.rank == 0:
        return x[indices]  # a part of a shape stays a Python integer
    batch = shapes.known_rank(shapes.merge(x.dims[:batch_dims], indices.dims[:batch_dims]))
    shape = (*batch, *x.dims[batch_dims:axis], *indices.dims[batch_dims:], *x.dims[axis + 1 :])
    args = (x, indices, axis, batch_dims)
    return emit_like("GatherV2", array_kernels.gather, *args, shape=shape, name=name)


@tf("batch_gather")
def batch_gather(params: Any, indices: Any, name: str | None = None) -> Tensor:
    return gather(params, indices, name=name, batch_dims=-1)


@tf("gather_nd", "manip.gather_nd")
def gather_nd(params: Any, indices: Any, name: str | None = None, batch_dims: int = 0) -> Tensor:
    x, indices, batch_dims = convert(params), as_indices(indices), as_int(batch_dims)
    depth = indices.dims[-1]
    if depth is not None and not 0 <= batch_dims <= min(x.rank - depth, indices.rank - 1):
        raise ValueError(f"indices of shape {indices.shape} do not fit {x.shape}")
    shape = None if depth is None else (*indices.dims[:-1], *x.dims[batch_dims + depth :])
    args = (x, indices, batch_dims)
    return emit_like("GatherNd", array_kernels.gather_nd, *args, shape=shape, name=name)


def scattered(
    kind: str, tensor: Any, indices: Any, updates: Any, name: str | None = None
) -> Tensor:
    """`kind` is how an update meets what is there: update, add, sub, mul, div, min or max."""
    x, updates = convert_alike(tensor, updates)
    if kind == "div":
        divisors = scattered("mul", creation.ones_like(x), indices, updates)
        return member("truncatediv" if x.dtype.is_integer else "truediv")(x, divisors, name)
    updates = arithmetic.negative(updates) if kind == "sub" else updates
    function = array_kernels.scatter_reduced if kind in _REDUCTIONS else array_kernels.scatter_nd
    args = (function, x, as_indices(indices), updates, _REDUCTIONS.get(kind, kind != "update"))
    return emit_like(f"TensorScatter{kind.title()}", *args, shape=x.dims, name=name)


def _scatter(kind: str) -> Callable[..., Tensor]:
    @tf(f"tensor_scatter_{kind}", f"tensor_scatter_nd_{kind}")
    def apply(tensor: Any, indices: Any, updates: Any, name: str | None = None) -> Tensor:
        return scattered(kind, tensor, indices, updates, name)

    return apply


scatter_update, scatter_add, scatter_sub = map(_scatter, ("update", "add", "sub"))


@tf("scatter_nd", "manip.scatter_nd")
def scatter_nd(indices: Any, updates: Any, shape: Any, name: str | None = None) -> Tensor:
    updates = convert(updates)
    return scatter_add(creation.zeros(shape, updates.dtype), indices, updates, name)


@tf("boolean_mask")
def boolean_mask(tensor: Any, mask: Any, name: str | None = None, axis: Any = None) -> Tensor:
    x, mask = convert(tensor), convert(mask)
    axis = 0 if axis is None else as_axis(axis, x.rank)
    if not mask.rank:
        raise ValueError("a mask cannot be a scalar")
    shapes.merge(x.dims[axis : axis + mask.rank], mask.dims)
    mask = mask if mask.dtype is dtypes.bool_ else arithmetic.not_equal(mask, 0)
    shape = (*x.dims[:axis], None, *x.dims[axis + mask.rank :])
    args = (array_kernels.boolean_mask, x, mask, axis)
    return emit_like("boolean_mask", *args, shape=shape, name=name)


@tf("repeat")
def repeat(input: Any, repeats: Any, axis: Any = None, name: str | None = None) -> Tensor:
    x = arrangement.reshape(input, [-1]) if axis is None else convert(input)
    x, counts = x if x.rank else x[None], as_indices(repeats)
    axis = 0 if axis is None else as_axis(axis, x.rank)
    length, times, known = None, counts, tracer.static_value(counts)
    if known is not None and known.numel() == 1:
        times = known.item()  # type: ignore[assignment]
        length = shapes.element_count((x.dims[axis], int(known.item())))
    elif known is not None:
        length = int(known.sum())
    shape = (*x.dims[:axis], length, *x.dims[axis + 1 :])
    largest = reductions.reduce_max(arrangement.reshape(counts, [-1]))
    most = conversion.as_sizes(largest) if known is None else []
    with bounded(x.dtype, most, copies_of=x):
        return emit_like("Repeat", array_kernels.repeat, x, times, axis, shape=shape, name=name)


@tf("dynamic_partition")
def dynamic_partition(
    data: Any, partitions: Any, num_partitions: Any, name: str | None = None
) -> list[Tensor]:
    x, labels, count = convert(data), as_indices(partitions), as_int(num_partitions)
    shapes.merge(x.dims[: labels.rank], labels.dims)
    supervisor.spend(supervisor.OPERATIONS, count)
    results = [((None, *x.dims[labels.rank :]), x.dtype)] * count
    args = (array_kernels.partition, x, labels, count)
    return emit_many("DynamicPartition", *args, results=results, name=name)


def needed_length(*indices: Tensor) -> Tensor:
    """One more than the largest index, or 0 if there are none."""
    positions = arrangement.concat([*(arrangement.reshape(i, [-1]) for i in indices), [-1]], 0)
    return reductions.reduce_max(positions) + 1


@tf("dynamic_stitch")
def dynamic_stitch(indices: Any, data: Any, name: str | None = None) -> Tensor:
    indices, parts = [as_indices(each) for each in indices], convert_alike(*data)
    length = conversion.as_sizes(needed_length(*indices))
    shape = (*conversion.static(length), *parts[0].dims[indices[0].rank :])
    args = (array_kernels.stitch, indices, parts)
    with bounded(dtypes.int64, [*length, *(size or 1 for size in shape[1:])]):
        return emit("DynamicStitch", *args, shape=shape, dtype=parts[0].dtype, name=name)


@tf("unravel_index")
def unravel_index(indices: Any, dims: Any, name: str | None = None) -> Tensor:
    rest, sizes = convert_alike(indices, dims)
    coordinates: list[Tensor] = []
    for size in reversed(arrangement.unstack(sizes)):
        coordinates.insert(0, arithmetic.mod(rest, size))
        rest = rest // size
    return arrangement.stack(coordinates, 0, name)
