"""Reading and setting variables and the training flag."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from torchtfutil.base import modes
from torchtfutil.base.arrays import as_tensor
from torchtfutil.base.claims import claim
from torchtfutil.base.errors import Error
from torchtfutil.base.structures import leaves, map_leaves
from torchtfutil.network.network import Network
from torchtfutil.state.session import Session, get_default_session, run
from torchtfutil.state.variables import assign, init_uninited_vars


def initialize_all_variables(vars: Any = None) -> None:
    """Give values to the variables that have none. No variable is initialised a second time."""
    init_uninited_vars(None if vars is None else filter(torch.is_tensor, leaves(vars)))


def get_value(x: Any) -> Any:
    """A NumPy copy of a tensor, or of each one in a list, tuple or dict."""
    if any(isinstance(each, str) for each in leaves(x)):
        raise Error("x must be a tensor or a list of tensors. eval takes names.")
    return arrays(map_leaves(lambda each: each() if callable(each) else _tensor_of(each), x))


def _tensor_of(x: Any) -> Any:
    """A variable of Keras on torch holds its tensor as `value`."""
    held = None if torch.is_tensor(x) else getattr(x, "value", None)
    return held if torch.is_tensor(held) else x


def arrays(tree: Any) -> Any:
    """The same structure, with a NumPy copy for each tensor."""
    with claim(reads=leaves(tree)):
        return map_leaves(lambda x: run(_initialized(x)) if torch.is_tensor(x) else x, tree)


def _initialized(x: torch.Tensor) -> torch.Tensor:
    if x.is_meta:
        raise Error("x has no value yet. Call initialize_all_variables() first.")
    return x


@dataclass(eq=False)
class Assignment:
    """An op that sets a variable. A tensor or a callable as its value is read at each call."""

    variable: torch.Tensor
    value: Any
    name: str

    def __call__(self) -> torch.Tensor:
        value = as_tensor(self.value() if callable(self.value) else self.value, self.name)
        assign([(self.name, self.variable, value.to(self.variable.dtype))])
        return self.variable


def set_value(x: torch.Tensor, value: Any, return_ops: bool = False, name: str = "SetValue") -> Any:
    """Set `x` to `value`, cast to its type, and return `x`; or return a callable that will."""
    x = _tensor_of(x)
    if not isinstance(x, torch.Tensor) or not x.is_leaf:
        found = "a computed tensor" if isinstance(x, torch.Tensor) else type(x).__name__
        raise Error(f"x must be a variable, not {found}.")
    op = Assignment(_initialized(x), value, f"x ({name})")
    return op if return_ops else op()


def is_training(graph: Any = None) -> bool:
    """The mode of the current tower or `Function`, or else the flag of `set_training`."""
    session, mode = _session_of(graph), modes.training.get()
    return bool(session._training) if mode is None else mode


def set_training(
    is_training: bool, graph: Any = None, return_ops: bool = False
) -> bool | Callable[[], bool]:
    """Set the session's flag, which calls of its networks then follow."""
    session, mode = _session_of(graph), bool(is_training)

    def op() -> bool:
        session._training = mode
        return mode

    return op if return_ops else op()


def _session_of(graph: Any) -> Session:
    if not isinstance(graph, Session | Network | None):
        raise Error(f"graph must be a Session, a Network or None, not {type(graph).__name__}.")
    return graph if isinstance(graph, Session) else get_default_session()


def tied_session() -> None:
    """Make the session's device the default of torch in this thread, and of Keras on torch."""
    device = get_default_session().device
    torch.set_default_device(device)
    # Keras does not ask torch: it reads this variable when imported, and then its own state.
    os.environ["KERAS_TORCH_DEVICE"] = str(device)
    if keras_state := sys.modules.get("keras.src.backend.common.global_state"):
        keras_state.set_global_attribute("torch_device", str(device))
