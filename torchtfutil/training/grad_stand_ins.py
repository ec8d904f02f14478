"""What a variable's `.grad` holds between `register_gradients` and `apply_updates`.

The registered gradients are still scaled, summed and one rank's own, so they would mislead
`clip_grad_norm_`. Averaging them at each call would cost a message. So `.grad` holds a tensor
without values, whose first use has them averaged.
"""

import copy
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from torchtfutil.base import torch_internals
from torchtfutil.base.errors import Error
from torchtfutil.base.torch_internals import tree_map_only
from torchtfutil.training.gradient_lists import Tensors

# These need no values. torch.compile and torch.export ask them of every parameter's gradient.
_PUBLIC_DESCRIPTIONS = (
    "shape size dim ndim numel stride storage_offset untyped_storage dtype device layout grad "
    "grad_fn requires_grad is_leaf is_cuda is_sparse is_nested is_mkldnn is_conj is_neg is_complex "
    "is_floating_point is_inference"
)
_DESCRIPTIONS = {*_PUBLIC_DESCRIPTIONS.split(), *torch_internals.PRIVATE_DESCRIPTIONS}


class _StandIn(torch.Tensor):
    """To Python it is the averaged gradient, and to a backward pass the user's own `.grad`."""

    variable: torch.Tensor
    averages: Any  # a weak reference to the method that gives them
    covered: torch.Tensor | None  # the earlier `.grad`, which may be another optimizer's stand-in

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name in _DESCRIPTIONS:
            with torch_internals.subclasses_ignored():
                return func(*args, **(kwargs or {}))
        real_args, real_kwargs = tree_map_only(cls, cls._average, (args, kwargs or {}))
        result = func(*real_args, **real_kwargs)
        is_in_place = name.endswith("_") and args and result is real_args[0]
        return args[0] if is_in_place else result  # `p.grad *= 2` assigns the result

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Only callers in C++ come here: autograd, and a few functions such as `torch.tensor`."""
        real = cls._users_own if torch_internals.in_backward_pass() else cls._average
        real_args, real_kwargs = tree_map_only(cls, real, (args, kwargs or {}))
        return func(*real_args, **real_kwargs)

    def __deepcopy__(self, memo: Any) -> Any:
        if sys._getframe(1).f_globals is vars(copy):
            return self._average().clone()
        # torch is copying the variable. That copy is not being trained.
        return None if self.covered is None else self.covered.__deepcopy__(memo)

    def _average(self) -> torch.Tensor:
        if isinstance(self.covered, _StandIn):
            raise Error(
                "Two optimizers have gradients for this variable, so its .grad is ambiguous. Use "
                "averaged_gradients() or clip_norm= of the one that you mean."
            )
        if not any(each is self for each in _layers(self.variable)):
            raise Error("This .grad was an Optimizer's until its step. Keep a clone of it instead.")
        found = self.averages()().get(self.variable)
        return torch.zeros_like(self.variable) if found is None else found

    def _users_own(self) -> torch.Tensor:
        if self.covered is None:
            self.covered = torch.zeros_like(self.variable)
        return self.covered


def _layers(variable: torch.Tensor) -> Iterator[_StandIn]:
    """The stand-ins in a variable's `.grad`, from the latest."""
    each = variable.grad
    while isinstance(each, _StandIn):
        yield each
        each = each.covered


class StandIns:
    """One optimizer's. They are used again in each step, which is quicker than making them."""

    def __init__(self) -> None:
        self._made: dict[int, _StandIn] = {}  # by the id of the variable
        self._shown: list[_StandIn] = []

    def show(self, variables: Iterable[torch.Tensor], averages: Callable[[], Any]) -> None:
        """`averages` is a method that gives a dict from variables to their gradients."""
        for variable in variables:
            earlier = variable.grad
            try:
                variable.grad = stand_in = self._made[id(variable)]
            except (KeyError, RuntimeError):  # it is new, or has another type or device by now
                stand_in = torch_internals.tensor_without_values(_StandIn, variable)
                stand_in.variable, stand_in.averages = variable, weakref.WeakMethod(averages)
                variable.grad = self._made[id(variable)] = stand_in
            stand_in.covered = earlier
            self._shown.append(stand_in)

    def withdraw(self) -> Tensors:
        """Put the user's own `.grad` back. Returns the variables whose `.grad` was replaced."""
        replaced = []
        for stand_in in self._shown:
            variable = stand_in.variable
            if variable.grad is stand_in:
                variable.grad = stand_in.covered
            elif later := [each for each in _layers(variable) if each.covered is stand_in]:
                later[0].covered = stand_in.covered
            else:
                replaced.append(variable)
            stand_in.covered = None
        self._shown = []
        return replaced

    def __del__(self) -> None:
        self.withdraw()

    def __reduce__(self) -> Any:
        return StandIns, ()
