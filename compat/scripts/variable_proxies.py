"""Variables as old scripts know them."""

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from torchtfutil.base.arrays import to_numpy
from torchtfutil.compat.scripts.alias_modules import not_covered
from torchtfutil.state import variables


class Size(int):
    @property
    def value(self) -> int:
        return int(self)


class Shape(tuple[Size, ...]):
    """A tuple to torch, and a `TensorShape` to a script."""

    def as_list(self) -> list[int]:
        return list(map(int, self))

    def num_elements(self) -> int:
        return int(np.prod(self))

    numel = num_elements

    @property
    def ndims(self) -> int:
        return len(self)

    rank = ndims

    def __getitem__(self, key: Any) -> Any:
        part = super().__getitem__(key)
        return Shape(part) if isinstance(key, slice) else part


class Operation:
    """Something to be done later, by `run`."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self._function = function

    def __call__(self) -> Any:
        return self._function()

    def run(self, *, session: Any = None) -> None:
        self()

    def eval(self, *, session: Any = None) -> Any:
        return self()


class Variable(torch.Tensor):
    """A view of a network's live `tensor`, so `set_vars` and `run` take it as they take that."""

    __torch_function__ = torch.nn.Parameter.__torch_function__  # results are plain tensors
    tensor: torch.Tensor
    trainable: bool
    name: str = ""  # hides the read-only attribute of tensors

    @property
    def shape(self) -> Shape:  # type: ignore[override]
        return Shape(map(Size, self.size()))

    def get_shape(self) -> Shape:
        return self.shape

    def eval(self, session: Any = None) -> Any:
        return to_numpy(self.tensor)[()]

    def load(self, value: Any, session: Any = None) -> None:
        variables.assign([(self.name, self.tensor, value)])

    def assign(self, value: Any, use_locking: Any = None, name: Any = None) -> Operation:
        if isinstance(value, torch.Tensor) and not isinstance(value, Variable):
            # It has been computed already, where TensorFlow would compute it at each run.
            not_covered("tf.assign with an expression")
        value = value if isinstance(value, Variable) else np.array(value)

        def assign() -> Any:
            self.load(value)
            return self.eval()

        return Operation(assign)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self.eval(), dtype)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<Variable {self.name!r} shape={self.shape}>"


# Scripts use variables as keys, so a tensor has one proxy for as long as that is held.
_proxies: weakref.WeakValueDictionary[tuple[int, int], Variable] = weakref.WeakValueDictionary()


def proxy(tensor: torch.Tensor, name: str, trainable: bool) -> Variable:
    key = id(tensor), tensor.data_ptr()  # moving to another device changes the second
    if (variable := _proxies.get(key)) is None:
        with torch.enable_grad():
            _proxies[key] = variable = tensor.as_subclass(Variable)
        variable.tensor, variable.name, variable.trainable = tensor, f"{name}:0", trainable
    return variable
