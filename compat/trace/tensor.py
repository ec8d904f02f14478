"""The symbolic tensor that stored source computes with. `ops.operators` adds its operators."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import fx

from torchtfutil.compat.ir import shapes
from torchtfutil.compat.ir.dtypes import DType
from torchtfutil.compat.ir.exposed import Exposed, names
from torchtfutil.compat.ir.shapes import Dims, Shape, TensorShape

if TYPE_CHECKING:
    from torchtfutil.compat.ir.blocks import GraphStore

Size = int | fx.Node  # a node here yields a Python integer at run time


def is_from_data(size: Size) -> bool:
    """Whether it depends on a tensor's values, and not on shapes alone."""
    return not isinstance(size, int) and size.meta.get("from_data", False)


class Op(Exposed):
    """A `tf.Operation`. Stored source reads only `x.op.name`, to name a variable or a scope.

    A script's op has an `action`, which it performs each time that it is run.
    """

    EXPOSED = names("name")

    def __init__(self, name: str, action: Callable[[], Any] | None = None) -> None:
        self.name, self._action = name, action

    def __call__(self) -> Any:
        if self._action is None:
            raise TypeError(f"the operation {self.name} runs only as a part of its network")
        return self._action()

    def run(self, *, session: Any = None) -> None:
        self()

    def eval(self, *, session: Any = None) -> Any:
        return self()


class Tensor(Exposed):
    """A symbolic tensor. Exactly one of three fields says what it holds:

    - `node` computes it at run time;
    - `value` is known now, so the tensor belongs to no graph and can be made at import;
    - `sizes` are the elements of an integer scalar or vector that comes from `tf.shape`. They
      stay Python integers at run time, so that shapes never wait for a device.
    """

    EXPOSED = names("shape dtype name op device get_shape set_shape")
    __array_priority__ = 100  # NumPy then leaves `array * tensor` and `array *= tensor` to us
    device = ""

    def __init__(
        self,
        shape: Shape,
        dtype: DType,
        name: str = "Const:0",
        *,
        node: fx.Node | None = None,
        value: torch.Tensor | None = None,
        sizes: tuple[Size, ...] | None = None,
    ) -> None:
        self.static_shape, self.dtype, self.name = shape, dtype, name
        self.node, self.value, self.sizes = node, value, sizes

    @property
    def dims(self) -> Dims:
        return shapes.known_rank(self.static_shape)

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def shape(self) -> TensorShape:
        return TensorShape(self.static_shape)

    @property
    def op(self) -> Op:
        return Op(self.name.removesuffix(":0"))

    def get_shape(self) -> TensorShape:
        return self.shape

    def set_shape(self, shape: Any) -> None:
        self.static_shape = shapes.merge(self.static_shape, shapes.as_shape(shape))

    def __iter__(self) -> Iterator["Tensor"]:
        if not self.dims or self.dims[0] is None:
            raise TypeError(f"cannot iterate over a tensor of shape {self.shape}")
        return (self[index] for index in range(self.dims[0]))

    def __bool__(self) -> NoReturn:
        raise TypeError("a tensor cannot be used as a Python bool; use tf.cond")

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("a symbolic tensor cannot be converted to a NumPy array")

    def __repr__(self) -> str:
        return f"<tf.Tensor {self.name!r} shape={self.shape} dtype={self.dtype.name}>"

    if TYPE_CHECKING:

        def __getitem__(self, index: Any) -> "Tensor": ...
        def __add__(self, other: Any) -> "Tensor": ...
        def __sub__(self, other: Any) -> "Tensor": ...
        def __mul__(self, other: Any) -> "Tensor": ...
        def __truediv__(self, other: Any) -> "Tensor": ...
        def __floordiv__(self, other: Any) -> "Tensor": ...


class Variable(Tensor):
    """Read anew at each use, so that a use after `tf.assign` sees the new value."""

    EXPOSED = Tensor.EXPOSED | names(
        "trainable assign assign_add assign_sub read_value initialized_value"
    )

    def __init__(self, store: "GraphStore", local_name: str) -> None:
        shape = tuple(store.variable(local_name).shape)
        name = f"{store.network_name}/{local_name}:0"
        super().__init__(shape, store.declared_dtypes[local_name], name)
        self.store, self.local_name = store, local_name
        self.trainable = store.is_trainable(local_name)
