"""TensorFlow's ways to ask for a shape, for functions that are called on torch tensors."""

from typing import Any

import torch

from torchtfutil.compat.ir.shapes import TensorShape
from torchtfutil.compat.scripts.system.dropped_names import extend_class


def add_to_torch() -> None:
    def set_shape(self: torch.Tensor, shape: Any) -> None:
        TensorShape(self.shape).assert_is_compatible_with(shape)

    extend_class(torch.Tensor, get_shape=lambda self: TensorShape(self.shape), set_shape=set_shape)
    extend_class(torch.Size, as_list=lambda self: [*self], ndims=property(len), rank=property(len))
