"""The elements of datasets and queues: their structure in the graph, and their values in a run."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from torchtfutil.compat.ir import dtypes, shapes
from torchtfutil.compat.ir.shapes import TensorShape
from torchtfutil.compat.ops.nests import NEST
from torchtfutil.compat.scripts.data.sparse_tensors import SparseTensor, SparseTensorValue
from torchtfutil.compat.scripts.graph.array_values import from_array
from torchtfutil.compat.scripts.graph.tf_errors import InvalidArgumentError
from torchtfutil.compat.trace import Tensor

CPU = torch.device("cpu")
#: The values of an element's tensors, in the order of `STRUCTURE`.
Element = tuple[Any, ...]


def _rebuilt(tree: Any, parts: list[Any]) -> Any:
    """A sparse tensor is a named tuple whose class depends on what it holds."""
    if isinstance(tree, SparseTensorValue):
        return SparseTensor._make(parts)
    return NEST.rebuild(tree, parts)


#: To `tf.data`, a list is one tensor.
STRUCTURE = replace(NEST, kinds=(tuple, dict), visit=None, rebuild=_rebuilt)


@dataclass(frozen=True)
class Spec:
    """What the graph knows of one tensor of an element."""

    sizes: shapes.Shape
    dtype: dtypes.DType

    @classmethod
    def of(cls, x: Tensor) -> "Spec":
        return cls(x.static_shape, x.dtype)

    @property
    def shape(self) -> TensorShape:
        return TensorShape(self.sizes)

    def batched(self, count: int | None) -> "Spec":
        return Spec(None if self.sizes is None else (count, *self.sizes), self.dtype)

    def sliced(self) -> "Spec":
        if self.sizes == ():
            raise ValueError("A scalar cannot be sliced into elements. Give it a first axis.")
        return Spec(None if self.sizes is None else self.sizes[1:], self.dtype)


class Structured:
    """A dataset or an iterator. `element_spec` is a `Spec`, or tuples and dicts of them."""

    element_spec: Any

    @property
    def output_types(self) -> Any:
        return STRUCTURE.map(lambda spec: spec.dtype, self.element_spec)

    @property
    def output_shapes(self) -> Any:
        return STRUCTURE.map(lambda spec: spec.shape, self.element_spec)

    @property
    def output_classes(self) -> Any:
        return STRUCTURE.map(lambda spec: Tensor, self.element_spec)


def flat(structure: Any) -> list[Any]:
    return list(STRUCTURE.leaves(structure))


def packed(structure: Any, leaves: Iterable[Any]) -> Any:
    remaining = iter(leaves)
    return STRUCTURE.map(lambda _: next(remaining), structure)


def specs_from(types: Any, output_shapes: Any) -> Any:
    if output_shapes is None:
        output_shapes = STRUCTURE.map(lambda _: None, types)
    pairs = zip(STRUCTURE.matching(types, output_shapes), flat(types), strict=True)
    return packed(types, [Spec(shapes.as_shape(x), dtypes.as_dtype(y)) for x, y in pairs])


def require_alike(wanted: Any, given: Any, check_shapes: bool = True) -> None:
    """Raises TypeError unless elements of one structure can stand for those of the other."""
    types = [STRUCTURE.map(lambda spec: spec.dtype.name, each) for each in (wanted, given)]
    if types[0] != types[1]:
        raise TypeError(f"Expected elements of the types {types[0]}, but they have {types[1]}.")
    for a, b in zip(flat(wanted), flat(given), strict=True):
        if check_shapes and not a.shape.is_compatible_with(b.shape):
            raise TypeError(f"Expected elements of shape {a.shape}, but they have {b.shape}.")


def owned(values: Iterable[Any]) -> Element:
    """Copies on the CPU, for values that may share memory with a variable or a fed array."""
    return tuple(each.detach().to(CPU, copy=True) for each in values)


def delivered(element: Element, specs: Sequence[Spec], device: torch.device) -> Element:
    if device == CPU:
        return element
    return tuple(from_array(x, spec.dtype, device) for x, spec in zip(element, specs, strict=True))


def rows(element: Element) -> Iterator[Element]:
    """The slices along the first axis. The sizes are checked at once."""
    sizes = {tuple(each.shape[:1]) for each in element}
    if len(sizes) != 1 or () in sizes:
        raise InvalidArgumentError.of(
            "All tensors of an element must have a first axis of the same size, but their shapes "
            f"are {[list(each.shape) for each in element]}."
        )
    return (tuple([each[index] for each in element]) for index in range(len(element[0])))


def stacked(rows: Sequence[Element]) -> Element:
    return tuple(_stacked(column) for column in zip(*rows, strict=True))


def _stacked(column: Sequence[Any]) -> Any:
    if len(sizes := {each.shape for each in column}) > 1:
        first, second, *_ = map(list, sizes)
        raise InvalidArgumentError.of(
            f"Cannot batch tensors with different shapes, {first} and {second}. Resize or pad them."
        )
    return torch.stack(list(column))


def padded(rows: Sequence[Element], sizes: Sequence[list[int]], fills: Sequence[Any]) -> Element:
    """As `stacked`, after padding each tensor to its `sizes`, in which -1 means the largest."""
    return tuple(map(_padded, zip(*rows, strict=True), sizes, fills))


def _padded(column: Sequence[Any], sizes: list[int], fill: Any) -> Any:
    if any(each.ndim != len(sizes) for each in column):
        raise InvalidArgumentError.of(f"To pad them to {sizes}, all elements must have its rank.")
    for axis, size in enumerate(sizes):
        largest = max(each.shape[axis] for each in column)
        if 0 <= size < largest:
            raise InvalidArgumentError.of(f"An element is larger than the padded shape {sizes}.")
        column = [_extended(each, axis, max(size, largest), fill) for each in column]
    return torch.stack(list(column))


def _extended(x: Any, axis: int, size: int, fill: Any) -> Any:
    missing = (*x.shape[:axis], size - x.shape[axis], *x.shape[axis + 1 :])
    return torch.cat([x, fill.expand(missing)], axis) if missing[axis] else x
