"""`tf.IndexedSlices`: the gradient of a table that is only looked up in.

It matters to the numbers. Most optimizers leave the rows that were not looked up alone, and
clipping sees a row that was looked up twice as two.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import fx

from torchtfutil.compat.ir import dtypes
from torchtfutil.compat.ir.blocks import VariableName, accessed, blocks_of, nodes_within
from torchtfutil.compat.ir.fx_nodes import arguments, calls
from torchtfutil.compat.kernels import array_kernels, control_kernels, neural_kernels
from torchtfutil.compat.kernels.value_kernels import identity, read_variable
from torchtfutil.compat.ops import arithmetic, arrangement, gathers, tf_scopes, types
from torchtfutil.compat.ops import gradients as dense_gradients
from torchtfutil.compat.ops.registry import member
from torchtfutil.compat.scripts.graph.entry_points import entry_point
from torchtfutil.compat.scripts.program_names import program
from torchtfutil.compat.trace import Tensor, Variable, convert, tracer

_SCOPE = "IndexedSlices/"  # for our own steps, so that the program's ops keep their numbers
_LOOPS = (control_kernels.while_loop, control_kernels.scan)


@program("IndexedSlices")
class IndexedSlices(Tensor):
    """To every other op it is the dense tensor, which a run computes only if it needs it."""

    def __init__(self, values: Any, indices: Any, dense_shape: Any = None) -> None:
        self.values, self.indices, self.dense_shape = convert(values), convert(indices), dense_shape
        with tf_scopes.name_scope(_SCOPE):
            rows = gathers.needed_length(self.indices) if dense_shape is None else dense_shape[0]
            self.dense = dense = member("unsorted_segment_sum")(self.values, self.indices, rows)
        super().__init__(dense.static_shape, dense.dtype, dense.name, node=dense.node)
        self.home, self.device = dense.home, dense.device

    @entry_point
    def with_values(self, values: Tensor) -> "IndexedSlices":
        return IndexedSlices(values, self.indices, self.dense_shape)

    def __neg__(self) -> "IndexedSlices":
        return self.with_values(self.values * -1)


@program("gradients")
@entry_point
@functools.wraps(dense_gradients.gradients)
def gradients(ys: Any, xs: Any, *args: Any, **kwargs: Any) -> list[Any]:
    xs = dense_gradients.listed(xs)
    with tf_scopes.name_scope(_SCOPE):
        lookups = _lookups(dense_gradients.listed(ys), xs)
    if not lookups:
        return dense_gradients.gradients(ys, xs, *args, **kwargs)
    by = [x for x in xs if not lookups.get(x)] + [x for each in lookups.values() for x, _ in each]
    found = dict(zip(by, dense_gradients.gradients(ys, by, *args, **kwargs), strict=True))
    for table, pairs in lookups.items():
        parts = [(gradient, ids) for rows, ids in pairs if (gradient := found[rows]) is not None]
        with tf_scopes.name_scope(_SCOPE):
            if not pairs and (whole := found[table]) is not None:
                parts = [_rows_in_use(whole)]
            found[table] = _joined(table, parts) if parts else None
    return [found[x] for x in xs]


def _rows_in_use(gradient: Tensor) -> tuple[Tensor, Tensor]:
    """With row 0, which TensorFlow's sum over the turns of a loop starts from."""
    rows = arrangement.reshape(arithmetic.not_equal(gradient, 0), [gradient.dims[0], -1])
    is_used = arrangement.concat([[True], member("reduce_any")(rows, 1)[1:]], 0)
    ids = arithmetic.where(is_used)[:, 0]
    return gathers.gather(gradient, ids), ids


def _joined(table: Tensor, parts: list[tuple[Tensor, Tensor]]) -> IndexedSlices:
    values = [arrangement.reshape(each, [-1, *table.dims[1:]]) for each, _ in parts]
    indices = [arrangement.reshape(types.cast(ids, parts[0][1].dtype), [-1]) for _, ids in parts]
    joined = (arrangement.concat(each, 0) for each in (values, indices))
    return IndexedSlices(*joined, dense_shape=convert(list(table.dims)))  # type: ignore[misc]


def _lookups(ys: list[Any], xs: list[Any]) -> dict[Tensor, list[tuple[Tensor, Tensor]]]:
    """The rows and ids of each lookup, for those variables that reach `ys` in no other way.

    The list is empty if a loop looks up too, since we cannot differentiate by its single turns.
    """
    trace = tracer.current()
    tables = {
        (trace.path_to(x.store), x.local_name): x
        for x in xs
        if isinstance(x, Variable) and x.dtype.is_floating
    }
    if not tables:
        return {}
    ends = [trace.node_of(convert(y)) for y in ys]
    reached = dense_gradients.NestedGraphs(trace).ancestors(ends)
    if not any(_is_lookup(node) or calls(node, *_LOOPS) for node in reached):
        return {}
    users: dict[fx.Node, list[fx.Node | None]] = {node: [None] for node in ends}
    for node, inputs in reached.items():
        for each in inputs:
            users.setdefault(each, []).append(node)

    def final_users(node: fx.Node) -> list[fx.Node | None]:
        found = users.get(node, [])
        return [y for x in found for y in (final_users(x) if calls(x, identity) else [x])]

    uses, looped = dict[VariableName, list[Any]](), set[VariableName]()
    for node in reached:
        for name in accessed(node, read_variable, "reads") & tables.keys():
            if calls(node, *_LOOPS):
                looped.add(name)
            uses.setdefault(name, []).extend(
                final_users(node) if calls(node, read_variable) else _inner_users(node, name)
            )
    return {
        tables[name]: [] if name in looped else [_rows_and_ids(x, tables[name]) for x in nodes]
        for name, nodes in uses.items()
        if nodes and all(map(_is_lookup, nodes))
    }


def _inner_users(loop: fx.Node, name: VariableName) -> list[Any]:
    if not calls(loop, *_LOOPS):
        return [None]
    inner = (node for block in blocks_of(loop) for _, node in nodes_within(block.graph))
    reads = (x for x in inner if calls(x, read_variable) and arguments(x)[1:] == name)
    return [user for each in reads for user in each.users]


def _is_lookup(node: Any) -> bool:
    is_gather = calls(node, array_kernels.gather) and arguments(node)[2:] == (0, 0)
    return is_gather or calls(node, neural_kernels.rows_at)


def _rows_and_ids(lookup: fx.Node, table: Tensor) -> tuple[Tensor, Tensor]:
    rows, node = Tensor(lookup.meta["shape"], table.dtype, node=lookup), arguments(lookup)[1]
    dtype = node.meta.get("dtype", dtypes.int32)  # a constant's node does not tell its type
    ids = Tensor(rows.dims[: rows.rank - table.rank + 1], dtype, node=node)
    return rows, types.retyped(ids, dtype)


def values_of(x: Any) -> Any:
    return x.values if isinstance(x, IndexedSlices) else x


def in_form_of(x: Any, values: Any) -> Any:
    """The values for the same rows as `x`, if that is sparse."""
    return x.with_values(values) if isinstance(x, IndexedSlices) else values


def _on_values(name: str, parameter: str, place: int = 0) -> Callable[..., Any]:
    """The op of that name, which gives slices if that parameter is given slices."""
    op = entry_point(member(name))

    @functools.wraps(op)
    def apply(*args: Any, **kwargs: Any) -> Any:
        x = args[place] if len(args) > place else kwargs.get(parameter)
        plain = {key: values_of(value) for key, value in kwargs.items()}
        return in_form_of(x, op(*map(values_of, args), **plain))

    return apply


program("clip_by_value")(_on_values("clip_by_value", "t"))
clip_by_norm = program("clip_by_norm")(_on_values("clip_by_norm", "t"))
program("cast", "dtypes.cast")(_on_values("cast", "x"))
program("scalar_mul", "math.scalar_mul")(_on_values("scalar_mul", "x", 1))


@program("global_norm", "linalg.global_norm")
@entry_point
def global_norm(t_list: Any, name: str | None = None) -> Tensor:
    return member("global_norm")([*map(values_of, t_list)], name)


@program("clip_by_global_norm")
@entry_point
def clip_by_global_norm(
    t_list: Any, clip_norm: Any, use_norm: Any = None, name: str | None = None
) -> tuple[list[Any], Tensor]:
    given = list(t_list)
    clipped, norm = member("clip_by_global_norm")(
        [*map(values_of, given)], clip_norm, use_norm, name
    )
    return [*map(in_form_of, given, clipped)], norm


@program("convert_to_tensor")
@entry_point
def convert_to_tensor(value: Any, *args: Any, **kwargs: Any) -> Tensor:
    value = value.dense if isinstance(value, IndexedSlices) else value
    return types.convert_to_tensor(value, *args, **kwargs)
