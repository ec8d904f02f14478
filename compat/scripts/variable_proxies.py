"""Variables as old scripts know them."""

import weakref
from typing import Any

import numpy as np
import torch

from torchtfutil.base.arrays import to_numpy
from torchtfutil.compat.ir.shapes import TensorShape
from torchtfutil.compat.scripts.alias_modules import not_covered
from torchtfutil.compat.trace.tensor import Op
from torchtfutil.state import variables


class _Size(int):
    """An integer to torch and NumPy, with the `value` of a `Dimension`."""

    value = property(int)


class _Sizes(tuple[_Size, ...]):
    """A tuple, as torch needs a shape to be, with the members of a `TensorShape`."""

    def __getattr__(self, name: str) -> Any:
        member = "num_elements" if name == "numel" else name
        if member not in TensorShape.EXPOSED:
            raise AttributeError(f"a shape has no attribute {name!r}")
        return getattr(TensorShape(self), member)

    def __getitem__(self, key: Any) -> Any:
        part = super().__getitem__(key)
        return _Sizes(part) if isinstance(key, slice) else part


class VariableProxy(torch.Tensor):
    """A view of a network's live `tensor`, so that `set_vars` and `run` accept it too."""

    __torch_function__ = torch.nn.Parameter.__torch_function__  # results are plain tensors
    tensor: torch.Tensor
    trainable: bool
    name: str = ""  # hides the read-only attribute of tensors

    @property
    def shape(self) -> _Sizes:  # type: ignore[override]
        return _Sizes(map(_Size, self.size()))

    def get_shape(self) -> _Sizes:
        return self.shape

    def eval(self, session: Any = None) -> Any:
        return to_numpy(self.tensor)[()]

    def load(self, value: Any, session: Any = None) -> None:
        variables.assign([(self.name, self.tensor, value)])

    def assign(self, value: Any, use_locking: Any = None, name: Any = None) -> Op:
        if isinstance(value, torch.Tensor) and not isinstance(value, VariableProxy):
            # It has been computed already, where TensorFlow would compute it at each run.
            not_covered("tf.assign with an expression")
        value = value if isinstance(value, VariableProxy) else np.array(value)

        def assign() -> Any:
            self.load(value)
            return self.eval()

        return Op(name or "Assign", assign)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self.eval(), dtype)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<Variable {self.name!r} shape={self.shape}>"


# Scripts use variables as keys, so a tensor has one proxy for as long as that is held.
_proxies = weakref.WeakValueDictionary[tuple[int, int], VariableProxy]()


def proxy(tensor: torch.Tensor, name: str, trainable: bool) -> VariableProxy:
    key = id(tensor), tensor.data_ptr()  # moving to another device changes the second
    if (variable := _proxies.get(key)) is None:
        with torch.enable_grad():
            _proxies[key] = variable = tensor.as_subclass(VariableProxy)
        variable.tensor, variable.name, variable.trainable = tensor, f"{name}:0", trainable
    return variable
