"""`tf.TensorArray`, and the values that branches and loops carry: tensors and such arrays."""

import operator
from collections.abc import Sequence
from typing import Any, Self

from torch import fx

from torchtfutil.compat.ir import dtypes, shapes, supervisor
from torchtfutil.compat.ir.exposed import Exposed, names
from torchtfutil.compat.ir.shapes import Shape, TensorShape
from torchtfutil.compat.kernels import control_kernels, value_kernels
from torchtfutil.compat.ops import types
from torchtfutil.compat.ops.registry import tf
from torchtfutil.compat.trace import CONTEXT, Tensor, conversion, convert, emit, tracer
from torchtfutil.compat.trace.tensor import Size


@tf("TensorArray")
class TensorArray(Exposed):
    """`node` yields its `Elements`. Writing gives a new array, as in TensorFlow."""

    EXPOSED = names(
        "dtype dynamic_size element_shape read write stack unstack gather scatter concat split "
        "size identity"
    )
    #: False for TensorFlow 2's tensor lists.
    writes_once = True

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
        self._start(dtype, size, bool(dynamic_size), shapes.as_shape(element_shape))
        self._has_one_shape = bool(infer_shape or element_shape is not None)

    def _start(self, dtype: Any, size: Any, grows: bool, sizes: Sequence[Any] | None) -> None:
        """`sizes` are those of an element."""
        self.dtype, self.dynamic_size = dtypes.as_dtype(dtype), grows
        # Its versions share these lists. So, as in TensorFlow, a write tells the earlier ones too.
        self._shape = [known_sizes(sizes)]
        self.reads_without_rank: list[Tensor] = []
        #: None if only the array itself can tell.
        self.length: Size | None = conversion.as_size(size)
        self.is_blank, self._guarded = True, not supervisor.current().trusted
        args = self.length, self._guarded, sizes
        self.node = tracer.current().call(control_kernels.new_array, *args)

    def changed(self, **attributes: Any) -> Self:
        array = object.__new__(type(self))  # `Exposed` refuses the state that `copy` would set
        vars(array).update(vars(self), **attributes)
        return array

    def through(self, function: Any, *args: Any, **attributes: Any) -> Self:
        """The array that a kernel makes of this one."""
        return self.changed(node=tracer.current().call(function, self.node, *args), **attributes)

    @property
    def static_shape(self) -> Shape:
        """That of each element. While `is_blank`, it is only what was declared."""
        return self._shape[0]

    def with_shape(self, shape: Shape) -> Self:
        self._shape[0] = shape
        return self

    @property
    def element_shape(self) -> TensorShape:
        return TensorShape(self.static_shape)

    def shape_with(self, shape: Shape) -> Shape:
        """What is known of each element, once one with this shape is among them."""
        if self._has_one_shape:
            return shapes.merge(self.static_shape, shape)
        # TensorFlow would know nothing; our operations need the rank.
        return self.static_shape if shape is None else (None,) * len(shape)

    def write(self, index: Any, value: Any, name: str | None = None) -> "TensorArray":
        x = convert(value, self.dtype)
        return self._written(control_kernels.write, x.static_shape, conversion.as_size(index), x)

    def unstack(self, value: Any, name: str | None = None) -> "TensorArray":
        x = convert(value, self.dtype)
        return self._written(control_kernels.write_all, _of_rows(x), x)

    def scatter(self, indices: Any, value: Any, name: str | None = None) -> "TensorArray":
        x = convert(value, self.dtype)
        return self._written(control_kernels.write_each, _of_rows(x), _vector(indices), x)

    def split(self, value: Any, lengths: Any, name: str | None = None) -> "TensorArray":
        x = convert(value, self.dtype)
        shape = None if (rest := _of_rows(x)) is None else (None, *rest)
        return self._written(control_kernels.write_parts, shape, _vector(lengths), x)

    def identity(self) -> "TensorArray":
        return self.through(value_kernels.identity)

    def _written(self, function: Any, shape: Shape, *args: Any) -> "TensorArray":
        args = (*args, self.dynamic_size, self._guarded, self.writes_once)
        length = None if self.dynamic_size else self.length
        array = self.with_shape(self.shape_with(shape))
        return array.through(function, *args, is_blank=False, length=length)

    def read(self, index: Any, name: str | None = None) -> Tensor:
        x = self._emit(control_kernels.read, self.static_shape, name, conversion.as_size(index))
        if self.static_shape is None:
            self.reads_without_rank.append(x)
        return x

    def stack(self, name: str | None = None) -> Tensor:
        count = self.length if isinstance(self.length, int) else None
        shape = None if self.static_shape is None else (count, *self.static_shape)
        return self._emit(control_kernels.stack, shape, name)

    def concat(self, name: str | None = None) -> Tensor:
        shape = None if self.static_shape is None else (None, *self.static_shape[1:])
        return self._emit(control_kernels.concatenate, shape, name)

    def gather(self, indices: Any, name: str | None = None) -> Tensor:
        places = _vector(indices)
        return self.through(control_kernels.selected, places, length=places.dims[0]).stack(name)

    def size(self, name: str | None = None) -> Tensor:
        if (length := self.length) is None:
            length = tracer.current().call(len, self.node)
            length.meta["from_data"] = True
        return conversion.from_sizes([length], scalar=True)

    def _emit(self, function: Any, shape: Shape, name: str | None, *args: Any) -> Tensor:
        args = (CONTEXT, self.node, *args, self.static_shape, self.dtype.torch)
        return emit("TensorArray", function, *args, shape=shape, dtype=self.dtype, name=name)


def known_sizes(sizes: Sequence[Any] | None) -> Shape:
    """A size that is negative, or is computed at run time, is unknown."""
    return None if sizes is None else tuple(n if type(n) is int and n >= 0 else None for n in sizes)


def _of_rows(x: Tensor) -> Shape:
    if x.static_shape == ():
        raise ValueError("a scalar has no rows to write to a tensor array")
    return x.static_shape and x.static_shape[1:]


def _vector(values: Any) -> Tensor:
    x = conversion.with_sizes(conversion.as_indices(values), (None,))
    shapes.merge(x.static_shape, (None,))
    return x


Carried = Tensor | TensorArray


def as_carried(value: Any, like: Carried | None = None) -> Carried:
    if like is not None and isinstance(like, TensorArray) != isinstance(value, TensorArray):
        raise TypeError("a tensor and a tf.TensorArray cannot take each other's place")
    if not isinstance(value, TensorArray):
        return convert(value, None if like is None else like.dtype)
    if like is not None and value.dtype is not like.dtype:
        raise TypeError(f"expected a tensor array of {like.dtype.name}, got {value.dtype.name}")
    return value


def identity(x: Carried) -> Any:
    return x.identity() if isinstance(x, TensorArray) else types.identity(x)


def stop_gradient(x: Carried) -> Any:
    return types.stop_gradient(x) if isinstance(x, Tensor) else x.through(control_kernels.detached)


def node_of(x: Carried) -> fx.Node:
    trace = tracer.current()
    return trace.node_of(x) if isinstance(x, Tensor) else trace.block.local(x.node)


def either_of(x: Carried, y: Any) -> Carried:
    """What is known of a value that may be `x` or `y`. It only serves as a description."""
    y = as_carried(y, x)
    if isinstance(x, Tensor):
        return Tensor(shapes.common(x.static_shape, y.static_shape), x.dtype)
    x, y = (y, x) if y.is_blank else (x, y)  # what was written counts for more than a declaration
    if x.is_blank == y.is_blank:
        y = y.with_shape(shapes.common(x.static_shape, y.static_shape))
    return y.changed(length=x.length if x.length == y.length else None)


def block_input(like: Carried) -> Any:
    trace = tracer.current()
    if isinstance(like, TensorArray):
        return like.changed(node=trace.block.placeholder())
    return trace.input("carried", like.static_shape, like.dtype)


def block_results(op: str, node: fx.Node, kinds: Sequence[Carried], name: str | None) -> list[Any]:
    """The values in the tuple that `node` yields."""
    return [
        like.changed(node=tracer.current().call(operator.getitem, node, index))
        if isinstance(like, TensorArray)
        else tracer.emit_result(op, node, index, like.static_shape, like.dtype, name)
        for index, like in enumerate(kinds)
    ]
