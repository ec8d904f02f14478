"""As much of `tf.SparseTensor` as parsing and splitting need."""

from typing import Any, NamedTuple

import numpy as np
import torch

from torchtfutil.compat.ir import dtypes, shapes, supervisor
from torchtfutil.compat.kernels import array_kernels
from torchtfutil.compat.ops import arrangement, creation, types
from torchtfutil.compat.scripts.graph.entry_points import entry_point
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
        supervisor.unsupported("arithmetic on a sparse tensor")

    __add__ = __mul__ = __rmul__ = _refuse  # a tuple's own would join or repeat the parts


def sparse_kinds(rank: int, dtype: dtypes.DType) -> list[tuple[shapes.Shape, dtypes.DType]]:
    return [((None, rank), dtypes.int64), ((None,), dtype), ((rank,), dtypes.int64)]


def row_coordinates(lengths: list[int], device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices and the dense shape of rows that have these lengths."""
    longest = max(lengths, default=0)
    inside = torch.arange(longest) < torch.tensor(lengths, dtype=torch.int64)[:, None]
    return inside.nonzero().to(device), torch.tensor([len(lengths), longest], device=device)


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
