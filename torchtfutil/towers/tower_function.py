"""`TowerFunc`: a function that remembers its latest call in each tower."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from torchtfutil.base.arrays import dtype_name
from torchtfutil.base.errors import Error, counted, listing
from torchtfutil.towers import specs
from torchtfutil.towers.contexts import get_current_tower_context
from torchtfutil.towers.handles import TowerTensorHandle, TowerTensorHandles
from torchtfutil.towers.specs import TensorSpec


class TowerFunc:
    """`tower_fn` takes one tensor for each `TensorSpec` of `input_signature`.

    Wrapping a `TowerFunc` again gives that same one, unchanged.
    """

    def __new__(cls, tower_fn: Any = None, input_signature: Any = None) -> "TowerFunc":
        return tower_fn if isinstance(tower_fn, TowerFunc) else super().__new__(cls)

    def __init__(self, tower_fn: Callable[..., Any], input_signature: Sequence[TensorSpec]) -> None:
        if tower_fn is self:
            return
        if not callable(tower_fn):
            raise Error(f"tower_fn must be callable, not {type(tower_fn).__name__}.")
        self._specs = _checked_signature(input_signature)
        self._tower_fn, self._input_signature = tower_fn, input_signature
        self._handles: dict[Hashable, TowerTensorHandle | None] = {}

    def __call__(self, *args: Any) -> Any:
        if (ctx := get_current_tower_context()) is None:
            raise Error("A TowerFunc must be called under a TowerContext.")
        if len(args) != len(self._specs):
            names = listing(str(each.name) for each in self._specs)
            takes = counted(len(self._specs), "input")
            raise Error(f"The tower function takes {takes} ({names}), but was given {len(args)}.")
        inputs = tuple(map(_checked_input, self._specs, args))
        key = ctx.ns_name, ctx.is_training
        self._handles[key] = None  # frees the last step's graph before this one is built
        outputs = self._tower_fn(*inputs)
        self._handles[key] = TowerTensorHandle(ctx, inputs, outputs, self._specs)
        return outputs

    @property
    def towers(self) -> TowerTensorHandles:
        """The latest call in each tower, in the order in which the towers first ran."""
        return TowerTensorHandles(each for each in list(self._handles.values()) if each is not None)

    @property
    def input_signature(self) -> Sequence[TensorSpec]:
        """The `TensorSpec` of each input, as given."""
        return self._input_signature


TowerFuncWrapper = TowerFunc


def _checked_signature(signature: Any) -> list[TensorSpec]:
    if not isinstance(signature, list | tuple):
        raise Error(f"input_signature must be a list of TensorSpec, not {signature!r}.")
    found = [specs.as_spec(each, f"input_signature[{i}]") for i, each in enumerate(signature)]
    names = [each.name for each in found]
    for name in names:
        if not name or set(name) & set(":/ "):
            raise Error(
                f"Invalid input name {name!r} in input_signature: each input needs a name without "
                "colons, slashes or spaces."
            )
        if names.count(name) > 1:
            raise Error(f"Duplicated names in input_signature: {name!r} must appear only once.")
    return found


def _checked_input(spec: TensorSpec, value: Any) -> torch.Tensor:
    what = f"Input {spec.name} of the tower function"
    if not isinstance(value, torch.Tensor):
        return specs.fed(spec, value, what)
    specs.check_shape(spec, value.shape, what)
    if value.dtype != spec.dtype:
        raise Error(f"{what} must be {dtype_name(spec.dtype)}, but is {dtype_name(value.dtype)}.")
    return value
