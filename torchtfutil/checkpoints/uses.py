"""Watching what torch code does with its variables, which can show their layout."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from torchtfutil.base.draws import draws_undone
from torchtfutil.base.structures import leaves
from torchtfutil.network import probes
from torchtfutil.network.builds import live_networks

Uses = frozenset[tuple[str, ...]]  # each is a function's name and the kinds of its arguments

# `x @ variable`, as in TensorFlow's dense layers.
_DENSE = {
    ("matmul", "tensor", "variable"),
    ("mm", "tensor", "variable"),
    ("addmm", "tensor", "tensor", "variable"),
    *(("linear", "tensor", "transposed", *bias) for bias in ([], ["None"], ["tensor"])),
}
# These leave every element in its place, so their result stands for the variable.
_SCALING = {"mul", "__rmul__", "div", "to", "type_as", "float", "double", "half", "clone"}


def are_tensorflows(uses: Uses | None) -> bool:
    """Whether the variable is only used as a kernel in TensorFlow's layout."""
    return bool(uses and uses <= _DENSE)


def watch(layer: nn.Module, variables: Iterable[torch.Tensor]) -> dict[int, Uses]:
    """Each variable's uses, by id, when a `Linear` or a network's module is called on zeros.

    The result is empty if the call fails.
    """
    watcher = _Watcher(variables)
    with suppress(Exception):  # then nothing is known, which the caller must allow for anyway
        call = _call_on_zeros(layer)
        devices = {each.device for each in layer.parameters()}
        with draws_undone(*devices), probes.buffers_preserved(layer), watcher:
            call()
        return {key: frozenset(uses) for key, uses in watcher.uses.items()}
    return {}


def _call_on_zeros(layer: nn.Module) -> Callable[[], Any]:
    if isinstance(layer, nn.Linear):
        zeros = layer.weight.new_zeros(2, layer.in_features)
        return lambda: layer.forward(zeros)
    net = next(each for each in live_networks() if each.module is layer)
    return lambda: probes.probe(net.name, net.input_templates, net.device, lambda x: net(*x))


def _is_transposed_view(view: torch.Tensor, matrix: torch.Tensor) -> bool:
    is_view = view is not matrix and view.ndim == 2 and view.data_ptr() == matrix.data_ptr()
    return is_view and (view.shape[::-1], view.stride()[::-1]) == (matrix.shape, matrix.stride())


class _Watcher(TorchFunctionMode):
    def __init__(self, variables: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self.uses: dict[int, set[tuple[str, ...]]] = {}
        # By a tensor's id: its variable's id, whether it is that transposed, and the tensor
        # itself, which keeps the id unique.
        self._origins = {id(each): (id(each), False, each) for each in variables}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given, name = leaves((args, kwargs or {})), getattr(func, "__name__", "")
        for leaf in given if isinstance(result, torch.Tensor) else ():
            if id(leaf) not in self._origins:
                continue
            origin, is_turned, _ = self._origins[id(leaf)]
            if name in _SCALING and result.shape == leaf.shape:
                self._origins.setdefault(id(result), (origin, is_turned, result))
            elif _is_transposed_view(result, leaf):
                self._origins[id(result)] = origin, not is_turned, result
            else:
                own = "transposed" if is_turned else "variable"
                kinds = (
                    own if x is leaf else "tensor" if torch.is_tensor(x) else repr(x) for x in given
                )
                self.uses.setdefault(origin, set()).add((name, *kinds))
        return result
