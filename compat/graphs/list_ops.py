"""TensorFlow 1's tensor arrays, and TensorFlow 2's tensor lists.

An array's ops take a handle and a flow. The flow stands for the array as the writes before it have
left it, so the handle is not needed.
"""

from collections.abc import Sequence
from typing import Any, Self

from torchtfutil.compat.graphs import nodes
from torchtfutil.compat.ir import dtypes, shapes
from torchtfutil.compat.ir.shapes import Shape
from torchtfutil.compat.kernels import control_kernels
from torchtfutil.compat.ops import arithmetic, arrangement
from torchtfutil.compat.ops.registry import graph_op
from torchtfutil.compat.ops.tensor_arrays import TensorArray, known_sizes, stop_gradient
from torchtfutil.compat.trace import CONTEXT, Tensor, conversion, convert, emit

#: The beginnings of the ops that can take an array.
TAKERS = ("TensorArray", "TensorList", "Identity", "StopGradient", "Enter", "NextIteration")
_WRITES = ("TensorArrayWriteV3", "TensorArrayScatterV3", "TensorArraySplitV3")


def mark_hidden_writes(graph: nodes.Graph) -> None:
    """Makes a write unsupported if only the handle takes its value to the readers."""
    used = {ref.node for node in graph.values() for ref in node.inputs}
    for node in graph.values():
        if node.op in _WRITES and node.name not in used:
            node.op += " whose flow nothing uses"


class TensorList(TensorArray):
    """A graph does not say that its elements have one shape, so it is inferred from the writes.

    That also lets them follow an input whose shape was freed.
    """

    def __init__(
        self, dtype: int, size: Any, sizes: Sequence[Any] | None, grows: bool, once: bool
    ) -> None:
        self._start(dtype, size, grows, sizes)
        self.writes_once = once

    def with_shape(self, shape: Shape) -> Self:
        return self.changed(_shape=[shape])  # its other versions may hold other shapes

    def shape_with(self, shape: Shape) -> Shape:
        return shape if self.is_blank else shapes.common(self.static_shape, shape)

    def resized(self, size: Tensor) -> "TensorList":
        length = conversion.as_size(size)
        return self.through(control_kernels.resized, length, length=length)

    def with_lengths(self) -> list[Tensor]:
        args = (control_kernels.lengths, CONTEXT, self.node, self.static_shape, self.dtype.torch)
        return [self.concat(), emit("TensorArray", *args, shape=(None,), dtype=dtypes.int64)]


def _list(value: Any, shape: Shape = None) -> TensorList:
    """`shape` is what the op says of the elements, which helps if nothing has been written."""
    if not isinstance(value, TensorList):
        raise TypeError("it needs a tensor array, which no input of a network can stand for")
    if not value.is_blank:
        return value
    return value.with_shape(shapes.merge(value.static_shape, shape))


def _sizes(element_shape: Any) -> list[Any] | None:
    """A scalar stands for an unknown rank."""
    x = convert(element_shape)
    is_vector = x.static_shape is not None and x.rank == 1 and x.dims[0] is not None
    return conversion.as_sizes(x) if is_vector else None


def _shape(element_shape: Any) -> Shape:
    return known_sizes(_sizes(element_shape))


# TensorFlow 1


@graph_op("TensorArrayV3", ignores="clear_after_read identical_element_shapes tensor_array_name")
def new_array(
    size: Tensor, *, dtype: int, element_shape: Any = None, dynamic_size: bool = False
) -> list[TensorList]:
    return [TensorList(dtype, size, nodes.shape_from(element_shape), dynamic_size, once=True)] * 2


@graph_op("TensorArrayWriteV3")
def write(handle: Any, index: Tensor, x: Tensor, flow: Any) -> TensorArray:
    return _list(flow).write(index, x)


@graph_op("TensorArrayScatterV3")
def scatter(handle: Any, indices: Tensor, x: Tensor, flow: Any) -> TensorArray:
    return _list(flow).scatter(indices, x)


@graph_op("TensorArraySplitV3")
def split(handle: Any, x: Tensor, lengths: Tensor, flow: Any) -> TensorArray:
    return _list(flow).split(x, lengths)


@graph_op("TensorArrayReadV3", ignores="dtype")
def read(handle: Any, index: Tensor, flow: Any) -> Tensor:
    return _list(flow).read(index)


@graph_op("TensorArrayGatherV3", ignores="dtype")
def gather(handle: Any, indices: Tensor, flow: Any, *, element_shape: Any = None) -> Tensor:
    return _list(flow, nodes.shape_from(element_shape)).gather(indices)


@graph_op("TensorArrayConcatV3", ignores="dtype")
def concatenate(handle: Any, flow: Any, *, element_shape_except0: Any = None) -> list[Tensor]:
    rest = nodes.shape_from(element_shape_except0)
    return _list(flow, None if rest is None else (None, *rest)).with_lengths()


@graph_op("TensorArraySizeV3 TensorListLength")
def size(handle: Any, flow: Any = None) -> Tensor:
    return _list(handle if flow is None else flow).size()


# TensorFlow 2


@graph_op("TensorListReserve")
def reserve(element_shape: Any, size: Any, *, element_dtype: int) -> TensorList:
    return TensorList(element_dtype, size, _sizes(element_shape), grows=False, once=False)


@graph_op("EmptyTensorList")
def empty(element_shape: Tensor, most_elements: Tensor, *, element_dtype: int) -> TensorList:
    return reserve(element_shape, 0, element_dtype=element_dtype)


def _for_rows(x: Any, element_shape: Tensor, size: Any) -> TensorList:
    return reserve(element_shape, size, element_dtype=convert(x).dtype.as_datatype_enum)


@graph_op("TensorListFromTensor")
def from_tensor(x: Tensor, element_shape: Tensor) -> TensorArray:
    return _for_rows(x, element_shape, arrangement.shape_of(x)[0]).unstack(x)


@graph_op("TensorListSplit")
def from_parts(x: Tensor, element_shape: Tensor, lengths: Tensor) -> TensorArray:
    return _for_rows(x, element_shape, arrangement.shape_of(lengths)[0]).split(x, lengths)


@graph_op("TensorListScatter TensorListScatterV2")
def from_rows(x: Tensor, indices: Tensor, element_shape: Tensor, size: Any = -1) -> TensorArray:
    return scatter_into(_for_rows(x, element_shape, arithmetic.maximum(size, 0)), x, indices)


@graph_op("TensorListScatterIntoExistingList")
def scatter_into(handle: Any, x: Tensor, indices: Tensor) -> TensorArray:
    return _list(handle).changed(dynamic_size=True).scatter(indices, x)


@graph_op("TensorListSetItem")
def set_item(
    handle: Any, index: Tensor, x: Tensor, *, resize_if_index_out_of_bounds: bool = False
) -> TensorArray:
    return _list(handle).changed(dynamic_size=resize_if_index_out_of_bounds).write(index, x)


@graph_op("TensorListPushBack")
def push_back(handle: Any, x: Tensor) -> TensorArray:
    return set_item(handle, size(handle), x, resize_if_index_out_of_bounds=True)


@graph_op("TensorListPopBack")
def pop_back(handle: Any, element_shape: Tensor) -> list[Any]:
    last = size(handle) - 1
    return [_list(handle).resized(last), get_item(handle, last, element_shape)]


@graph_op("TensorListResize")
def resize(handle: Any, size: Tensor) -> TensorList:
    return _list(handle).resized(size)


@graph_op("TensorListGetItem")
def get_item(handle: Any, index: Tensor, element_shape: Tensor) -> Tensor:
    return _list(handle, _shape(element_shape)).read(index)


@graph_op("TensorListGather")
def gather_items(handle: Any, indices: Tensor, element_shape: Tensor) -> Tensor:
    return _list(handle, _shape(element_shape)).gather(indices)


@graph_op("TensorListStack", ignores="num_elements")
def stack(handle: Any, element_shape: Tensor) -> Tensor:
    return _list(handle, _shape(element_shape)).stack()


@graph_op("TensorListConcat")
def concatenate_items(handle: Any, *, element_shape: Any = None) -> list[Tensor]:
    return _list(handle, nodes.shape_from(element_shape)).with_lengths()


@graph_op("TensorListConcatV2")
def concatenate_with_shape(handle: Any, element_shape: Tensor, leading_dims: Tensor) -> Any:
    if leading_dims.static_shape != (0,):
        raise ValueError("lengths for the places that were never written are not supported")
    return _list(handle, _shape(element_shape)).with_lengths()


graph_op("StopGradient")(stop_gradient)
