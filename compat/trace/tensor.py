"""The symbolic tensor that stored source computes with. `ops.operators` adds its operators."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import fx

from torchtfutil.compat.ir import dtypes, shapes
from torchtfutil.compat.ir.dtypes import DType
from torchtfutil.compat.ir.exposed import Exposed, names
from torchtfutil.compat.ir.shapes import Dims, Shape, TensorShape

if TYPE_CHECKING:
    from torchtfutil.compat.ir.blocks import GraphStore

Size = int | fx.Node  # a node here yields a Python integer at run time


def is_from_data(size: Size) -> bool:
    """Whether it depends on a tensor's values, and not on shapes alone."""
    return not isinstance(size, int) and size.meta.get("from_data", False)


class Tensor(Exposed):
    """A symbolic tensor. Exactly one of three fields says what it holds:

    - `node` computes it at run time;
    - `constant` is known now, so the tensor belongs to no graph and can be made at import;
    - `sizes` are the elements of an integer scalar or vector that comes from `tf.shape`. They
      stay Python integers at run time, so that shapes never wait for a device.
    """

    EXPOSED = names("shape dtype name op device get_shape set_shape")
    __array_priority__ = 100  # NumPy then leaves `array * tensor` and `array *= tensor` to us
    #: A real constant before it was rounded to its type. Only a float64 network's trace has any.
    exact: torch.Tensor | None = None
    # The rest is for a whole program, in which a constant is a node, so that it can be fed.
    device = ""
    known: torch.Tensor | None = None  # the node's value, unless something is fed
    home: Any = None  # the trace that made it
    aliases: tuple[str, ...] = ()  # slim's names for the end points of a model
    #: The scalars and vectors that an integer vector was joined from. Some may be known now.
    pieces: Sequence["Tensor"] = ()
    is_imported = False  # from a graph file

    def __init__(
        self,
        shape: Shape,
        dtype: DType,
        name: str = "Const:0",
        *,
        node: fx.Node | None = None,
        constant: torch.Tensor | None = None,
        sizes: tuple[Size, ...] | None = None,
        exact: torch.Tensor | None = None,
    ) -> None:
        self.static_shape, self.dtype, self.name = shape, dtype, name
        self.node, self.constant, self.sizes = node, constant, sizes
        self.exact = exact

    @property
    def dims(self) -> Dims:
        return shapes.known_rank(self.static_shape)

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def shape(self) -> TensorShape:
        return TensorShape(self.static_shape)

    @cached_property
    def op(self) -> "Operation":
        return Operation(self)

    def number(self) -> Any:
        """The value of a scalar constant, as a kernel's argument."""
        assert self.constant is not None
        return (self.constant if self.exact is None else self.exact).item()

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


class Operation(Tensor):
    """A `tf.Operation`: running it computes `result`, and gives nothing.

    It is a tensor so that it can be a control dependency, or what a branch returns.
    """

    def __init__(self, result: Tensor) -> None:
        super().__init__((), dtypes.bool_, result.name.removesuffix(":0"), node=result.node)
        self.result, self.home, self.device = result, result.home, result.device

    @cached_property
    def op(self) -> "Operation":
        return self

    def __repr__(self) -> str:
        return f"<tf.Operation {self.name!r}>"


class Variable(Tensor):
    """Read anew at each use, so that a use after `tf.assign` sees the new value."""

    EXPOSED = Tensor.EXPOSED | names(
        "trainable assign assign_add assign_sub read_value initialized_value"
    )

    # A program's variable has these from the start, and a network's gets them when asked.
    start: Tensor | None = None
    start_op: Operation | None = None
    constraint: Any = None

    def __init__(self, store: "GraphStore", local_name: str) -> None:
        shape = tuple(store.variable(local_name).shape)
        name = f"{store.qualified(local_name)}:0"
        super().__init__(shape, store.declared_dtypes[local_name], name)
        self.store, self.local_name = store, local_name
        self.trainable = store.is_trainable(local_name)

    def __repr__(self) -> str:
        return f"<tf.Variable {self.name!r} shape={self.shape} dtype={self.dtype.name}>"
