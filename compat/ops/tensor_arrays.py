"""`tf.TensorArray`, and the values that branches and loops carry: tensors and such arrays."""

import operator
from collections.abc import Sequence
from typing import Any

from torch import fx

from torchtfutil.compat.ir import dtypes, shapes, supervisor
from torchtfutil.compat.ir.exposed import Exposed, names
from torchtfutil.compat.ir.shapes import Shape, TensorShape
from torchtfutil.compat.kernels import control_kernels
from torchtfutil.compat.ops import gathers
from torchtfutil.compat.ops.registry import tf
from torchtfutil.compat.trace import CONTEXT, Tensor, conversion, convert, emit, tracer


@tf("TensorArray")
class TensorArray(Exposed):
    """`node` yields a tuple of tensors. Writing gives a new array, as in TensorFlow."""

    EXPOSED = names(
        "dtype dynamic_size element_shape read write stack unstack gather scatter concat size "
        "identity"
    )

    def __init__(
        self,
        dtype: Any,
        size: Any = None,
        dynamic_size: Any = None,
        clear_after_read: Any = None,
        tensor_array_name: Any = None,
        handle: Any = None,
        flow: Any = None,
        infer_shape: bool = True,
        element_shape: Any = None,
        colocate_with_first_write_call: bool = True,
        name: str | None = None,
    ) -> None:
        if size is None or handle is not None or flow is not None:
            supervisor.unsupported("a tf.TensorArray with a handle or a flow, or without a size")
        self.dtype, self.dynamic_size = dtypes.as_dtype(dtype), bool(dynamic_size)
        self._guarded, size = not supervisor.current().trusted, conversion.as_size(size)
        self._length = None if dynamic_size else conversion.static([size])[0]
        self._infers_shape = infer_shape or element_shape is not None
        # A list that all copies share, so that a write inside a loop sets the shape outside it too.
        self._shape = [shapes.as_shape(element_shape)]
        self.node = tracer.current().call(control_kernels.new_array, size, self._guarded)

    def held_by(self, node: fx.Node) -> "TensorArray":
        array = object.__new__(TensorArray)  # `Exposed` refuses the state that `copy` would set
        vars(array).update(vars(self), node=node)
        return array

    @property
    def element_shape(self) -> TensorShape:
        return TensorShape(self._shape[0])

    def write(self, index: Any, value: Any, name: str | None = None) -> "TensorArray":
        x = convert(value, self.dtype)
        return self._changed(control_kernels.write, x.static_shape, conversion.as_size(index), x)

    def unstack(self, value: Any, name: str | None = None) -> "TensorArray":
        x = convert(value, self.dtype)
        return self._changed(control_kernels.write_all, x.dims[1:], x)

    def scatter(self, indices: Any, value: Any, name: str | None = None) -> "TensorArray":
        x, places = convert(value, self.dtype), conversion.as_indices(indices)
        return self._changed(control_kernels.write_each, x.dims[1:], places, x)

    def identity(self) -> "TensorArray":
        return self

    def _changed(self, function: Any, shape: Shape, *args: Any) -> "TensorArray":
        if self._infers_shape:
            self._shape[0] = shapes.merge(self._shape[0], shape)
        elif shape is not None:  # TensorFlow would know nothing; our operations need the rank
            self._shape[0] = (None,) * len(shape)
        options = self.dynamic_size, self._guarded
        return self.held_by(tracer.current().call(function, self.node, *args, *options))

    def read(self, index: Any, name: str | None = None) -> Tensor:
        return self._emit(control_kernels.read, self._shape[0], name, conversion.as_size(index))

    def stack(self, name: str | None = None) -> Tensor:
        shape = None if self._shape[0] is None else (self._length, *self._shape[0])
        return self._emit(control_kernels.stack, shape, name)

    def concat(self, name: str | None = None) -> Tensor:
        shape = None if self._shape[0] is None else (None, *self._shape[0][1:])
        return self._emit(control_kernels.concatenate, shape, name)

    def gather(self, indices: Any, name: str | None = None) -> Tensor:
        return gathers.gather(self.stack(), indices, name=name)

    def size(self, name: str | None = None) -> Tensor:
        length = tracer.current().call(len, self.node) if self._length is None else self._length
        return conversion.from_sizes([length], scalar=True)

    def _emit(self, function: Any, shape: Shape, name: str | None, *args: Any) -> Tensor:
        args = (CONTEXT, self.node, *args, self._shape[0], self.dtype.torch)
        return emit("TensorArray", function, *args, shape=shape, dtype=self.dtype, name=name)


Carried = Tensor | TensorArray


def as_carried(value: Any, like: Carried | None = None) -> Carried:
    if like is not None and isinstance(like, TensorArray) != isinstance(value, TensorArray):
        raise TypeError("a tensor and a tf.TensorArray cannot take each other's place")
    if isinstance(value, TensorArray):
        return value
    return convert(value, None if like is None else like.dtype)


def node_of(x: Carried) -> fx.Node:
    trace = tracer.current()
    return trace.node_of(x) if isinstance(x, Tensor) else trace.block.local(x.node)


def shape_of(x: Carried) -> Shape:
    return x.static_shape if isinstance(x, Tensor) else None


def block_input(like: Carried, shape: Shape) -> Carried:
    trace = tracer.current()
    if isinstance(like, TensorArray):
        return like.held_by(trace.block.placeholder())
    return trace.input("carried", shape, like.dtype)


def block_results(
    op: str, node: fx.Node, kinds: Sequence[tuple[Carried, Shape]], name: str | None
) -> list[Carried]:
    """The values in the tuple that `node` yields."""
    return [
        like.held_by(tracer.current().call(operator.getitem, node, index))
        if isinstance(like, TensorArray)
        else tracer.emit_result(op, node, index, shape, like.dtype, name)
        for index, (like, shape) in enumerate(kinds)
    ]
