"""Deep copies of modules that hold the results of their last forward pass."""

import copy
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from torchtfutil.base.torch_internals import viewed_tensor


class _ResultsDetached(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__deepcopy__ and _is_result(args[0]):
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def _is_result(tensor: torch.Tensor) -> bool:
    """Not a view of a parameter: that follows it, and a detached copy would stay behind."""
    viewed = viewed_tensor(tensor)
    return not (tensor if viewed is None else viewed).is_leaf


def deep_copy(value: Any, memo: dict[int, Any] | None = None) -> Any:
    """`copy.deepcopy` refuses computed tensors, such as the weight that `spectral_norm` sets."""
    with _ResultsDetached():
        return copy.deepcopy(value, memo)
