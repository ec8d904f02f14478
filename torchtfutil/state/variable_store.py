"""A module that holds variables under TensorFlow-style names."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import torch
from torch import nn

from torchtfutil.base.arrays import fits
from torchtfutil.base.errors import Error, printable
from torchtfutil.base.torch_internals import FollowsConversions

FLOAT_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class VariableStore(FollowsConversions):
    """Trainables are parameters and the rest are buffers, keyed like `4x4/Conv/weight`."""

    #: What `half()` and its like have converted it to. Until then, each tensor has its own type.
    float_type: torch.dtype | None = None

    def __init__(self) -> None:
        super().__init__()
        self._variable_keys: dict[str, str] = {}
        self._child_keys: dict[str, str] = {}
        self._trainable_names: set[str] = set()
        self.initializers: dict[str, Any] = {}  # of the variables that `get_variable` made

    def _converted(self, convert: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """Only a conversion gives two float types the same one. Every device has these two."""
        types = torch.float16, torch.float32
        found = {convert(torch.empty(0, dtype=x, device="cpu")).dtype for x in types}
        self.float_type = checked_float_type(*found) if len(found) == 1 else self.float_type

    def set_float_type(self, dtype: torch.dtype) -> None:
        """Unlike `to`, this leaves the components alone."""
        self.float_type = dtype
        for variable in filter(torch.is_floating_point, self.variables().values()):
            variable.data = variable.data.to(dtype)

    def add_variable(self, name: str, value: torch.Tensor, trainable: bool) -> None:
        key = self._variable_keys.get(name) or self._free_key(name)
        self._variable_keys[name] = key
        if not trainable:
            self.register_buffer(key, value)
            return
        if not isinstance(value, nn.Parameter):
            value = nn.Parameter(value, value.is_floating_point() or value.is_complex())
        self.register_parameter(key, value)
        self._trainable_names.add(name)

    def conflict(
        self, name: str, shape: Sequence[int | None] | None, reuse: Any
    ) -> Literal["exists", "missing", "shape"] | None:
        """The rule of `get_variable`: why it must refuse, or `None` if it may find or create.

        `reuse` is false to create, `True` to find, and `AUTO_REUSE` for either. `None`, as the
        shape or as one of its sizes, fits anything.
        """
        if not self.has_variable(name):
            return "missing" if reuse is True else None
        if not reuse:
            return "exists"
        return None if shape is None or fits(shape, self.variable(name).shape) else "shape"

    def has_variable(self, name: str) -> bool:
        return name in self._variable_keys

    def is_trainable(self, name: str) -> bool:
        return name in self._trainable_names

    def variable(self, name: str) -> torch.Tensor:
        return getattr(self, self._variable_keys[name])

    def variables(self) -> dict[str, torch.Tensor]:
        """This store's variables in order of creation, without those of child modules."""
        return {name: getattr(self, key) for name, key in self._variable_keys.items()}

    def add_child(self, name: str, module: nn.Module) -> None:
        key = self._child_keys.get(name) or self._free_key(name)
        self._child_keys[name] = key
        self.add_module(key, module)

    def child(self, name: str) -> Any:
        return getattr(self, self._child_keys[name])

    def children_by_name(self) -> dict[str, Any]:
        return {name: getattr(self, key) for name, key in self._child_keys.items()}

    def _free_key(self, name: str) -> str:
        return free_key(name, partial(hasattr, self))


def checked_float_type(dtype: Any) -> torch.dtype:
    if dtype not in FLOAT_TYPES:
        raise Error(
            f"A network computes in torch.float16, bfloat16, float32 or float64, not {dtype!r:.80}."
        )
    return dtype


def free_key(name: str, is_taken: Callable[[str], bool]) -> str:
    """A key for `name`. torch forbids dots, and attributes that exist, such as `training`."""
    key = printable(name).replace(".", "_")  # printing a module shows its keys
    while not key or is_taken(key):
        key += "_"
    return key
