"""As much of `tf.SparseTensor` as parsing, splitting and products with a matrix need."""

from typing import Any, NamedTuple

import numpy as np
import torch

from torchtfutil.base.structures import Walker
from torchtfutil.compat.ir import dtypes, shapes, supervisor
from torchtfutil.compat.kernels import array_kernels
from torchtfutil.compat.ops import arrangement, creation, gathers, types
from torchtfutil.compat.scripts.graph.entry_points import entry_point
from torchtfutil.compat.scripts.graph.program_graph import placeholder
from torchtfutil.compat.scripts.graph.program_session import chosen_session
from torchtfutil.compat.scripts.program_names import program
from torchtfutil.compat.trace import Tensor, conversion, convert, emit_like


@program()
class SparseTensorValue(NamedTuple):
    indices: Any
    values: Any
    dense_shape: Any


@program("SparseTensor", "sparse.SparseTensor")
class SparseTensor(SparseTensorValue):
    """A tuple, so that sessions, branches and datasets carry it as any nested structure."""

    def __new__(cls, indices: Any, values: Any, dense_shape: Any) -> "SparseTensor":
        if not isinstance(indices, Tensor | np.ndarray | list | tuple):  # as a dataset's types are
            return super().__new__(cls, indices, values, dense_shape)
        parts = convert(indices, dtypes.int64), convert(values), convert(dense_shape, dtypes.int64)
        if parts[2].shape.ndims == 2:
            supervisor.unsupported("a batch of sparse tensors (make them dense, or batch first)")
        for part, rank in zip(parts, (2, 1, 1), strict=True):
            part.set_shape([None] * rank)
        return super().__new__(cls, *parts)

    @classmethod
    def _make(cls, iterable: Any) -> Any:  # type: ignore[override]
        parts = SparseTensorValue(*iterable)
        return parts if isinstance(parts.values, np.ndarray) else cls(*parts)

    @property
    def dtype(self) -> dtypes.DType:
        return self.values.dtype

    def get_shape(self) -> shapes.TensorShape:
        return shapes.TensorShape(conversion.static(conversion.as_sizes(self.dense_shape)))

    shape = property(get_shape)

    def eval(self, feed_dict: Any = None, session: Any = None) -> SparseTensorValue:
        return chosen_session(session).run(self, feed_dict)

    def _refuse(self, other: Any) -> Any:
        supervisor.unsupported("arithmetic on a sparse tensor, other than scaling it by a number")

    def _number(self, other: Any) -> Tensor:
        number = convert(other, self.dtype)
        return number if number.shape.ndims == 0 else self._refuse(other)

    def __mul__(self, other: Any) -> Any:
        return self._replace(values=self.values * self._number(other))

    def __truediv__(self, other: Any) -> Any:
        return self._replace(values=self.values / self._number(other))

    __add__ = __rmul__ = _refuse  # a tuple's own would join or repeat the parts


_AROUND_SPARSE = Walker(is_leaf=lambda part: isinstance(part, SparseTensorValue))


def refuse_sparse(structure: Any, user: str) -> None:
    """For what would take the three parts of a sparse tensor for three tensors."""
    if any(isinstance(each, SparseTensorValue) for each in _AROUND_SPARSE.leaves(structure)):
        supervisor.unsupported(f"a sparse tensor in {user} (tf.sparse.to_dense makes it dense)")


def _placed(x: torch.Tensor, indices: torch.Tensor, values: torch.Tensor, validates: bool) -> Any:
    if validates and (rows := indices.tolist()) != list(map(list, sorted(set(map(tuple, rows))))):
        raise ValueError("the indices of a sparse tensor repeat, or are out of order")
    return array_kernels.scatter_nd(x, indices, torch.broadcast_to(values, [len(indices)]), False)


@program()
@entry_point
def sparse_to_dense(
    sparse_indices: Any,
    output_shape: Any,
    sparse_values: Any,
    default_value: Any = 0,
    validate_indices: bool = True,
    name: str | None = None,
) -> Tensor:
    indices, values = types.cast(sparse_indices, dtypes.int64), convert(sparse_values)
    x = creation.fill(output_shape, convert(default_value, values.dtype))
    indices = arrangement.reshape(indices, [-1, x.rank])
    return emit_like(
        "SparseToDense", _placed, x, indices, values, bool(validate_indices), name=name
    )


@program("sparse_tensor_to_dense", "sparse.to_dense")
@entry_point
def to_dense(
    sp_input: Any, default_value: Any = None, validate_indices: bool = True, name: str | None = None
) -> Tensor:
    x = SparseTensor(*sp_input)
    default = creation.zeros([], x.dtype) if default_value is None else default_value
    return sparse_to_dense(x.indices, x.dense_shape, x.values, default, validate_indices, name)


@program("sparse_placeholder", "sparse.placeholder")
def sparse_placeholder(dtype: Any, shape: Any = None, name: str | None = None) -> SparseTensor:
    def part(kind: Any, dims: list[Any], role: str) -> Tensor:
        return placeholder(kind, dims, name and f"{name}/{role}")

    dims: Any = shape if isinstance(shape, Tensor) else shapes.as_shape(shape)
    if isinstance(dims, Tensor) or (dims is not None and None not in dims):
        sizes = convert(dims, dtypes.int64)  # it is fed with the rest, so it is no constant
        shape = types.placeholder_with_default(sizes, sizes.shape, name and f"{name}/shape")
    else:
        shape = part(dtypes.int64, [None if dims is None else len(dims)], "shape")
    values = part(dtype, [None], "values")
    return SparseTensor(part(dtypes.int64, [None, shape.dims[0]], "indices"), values, shape)


@program("sparse_retain", "sparse.retain")
@entry_point
def retain(sp_input: Any, to_retain: Any) -> SparseTensor:
    x, kept = SparseTensor(*sp_input), convert(to_retain, dtypes.bool_)
    kept.set_shape([None])
    indices, values = (gathers.boolean_mask(part, kept) for part in (x.indices, x.values))
    return SparseTensor(indices, values, x.dense_shape)


def _product(
    b: torch.Tensor, indices: torch.Tensor, values: torch.Tensor, shape: torch.Tensor
) -> torch.Tensor:
    if shape[1:].tolist() != [len(b)]:
        raise ValueError(f"a sparse {shape.tolist()} cannot be multiplied by {list(b.shape)}")
    if ((indices < 0) | (indices >= shape)).any():  # a GPU's own check would end the process
        raise IndexError(f"an index is outside the sparse tensor's shape {shape.tolist()}")
    terms = values[:, None] * b.index_select(0, indices[:, 1])
    return b.new_zeros(int(shape[0]), b.shape[1]).index_add(0, indices[:, 0], terms)


@program("sparse_tensor_dense_matmul", "sparse.sparse_dense_matmul", "sparse.matmul")
@entry_point
def sparse_dense_matmul(
    sp_a: Any, b: Any, adjoint_a: bool = False, adjoint_b: bool = False, name: str | None = None
) -> Tensor:
    a = SparseTensor(*sp_a)
    if a.dtype.is_complex:
        supervisor.unsupported("a product with a complex sparse tensor")
    b = convert(b, a.dtype)
    b.set_shape([None, None])
    a.dense_shape.set_shape([2])
    rows = a.shape.as_list()[bool(adjoint_a)]
    if adjoint_a:
        a = SparseTensor(a.indices[:, ::-1], a.values, a.dense_shape[::-1])
    b = arrangement.transpose(b) if adjoint_b else b
    return emit_like("SparseTensorDenseMatMul", _product, b, *a, shape=(rows, b.dims[1]), name=name)
