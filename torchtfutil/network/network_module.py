"""`Network` as an `nn.Module`, whose one child is `net.module`."""

from collections.abc import Callable, Iterable
from typing import Any, Self

import torch
from torch import nn

from torchtfutil.base.devices import require_types
from torchtfutil.base.errors import Error
from torchtfutil.base.torch_internals import (
    FollowsConversions,
    first_tensor,
    own_tensors,
    registered_modules,
)
from torchtfutil.network import gpu_copies
from torchtfutil.network.body import Body
from torchtfutil.state.session import checked_device
from torchtfutil.state.variable_store import checked_float_type


def learns_nothing(module: nn.Module) -> bool:
    """Whether it has parameters, and none of them requires gradients."""
    held = own_tensors(registered_modules(module))
    return {x.requires_grad for x in held if isinstance(x, nn.Parameter)} == {False}


class NetworkModule(FollowsConversions):
    name: str
    _body: Body
    _device: torch.device  # for a network that has no variables
    _mode: bool | None = None  # what `train` or `eval` chose, if either was called

    @property
    def module(self) -> nn.Module:
        """The torch module that holds the variables and computes the outputs."""
        return self._body.module

    @module.setter
    def module(self, module: nn.Module) -> None:
        if module is not self.module:
            raise Error(
                f"The module of {self.name} cannot be replaced. Wrap the other one in a Network of "
                "its own. In place of nn.DataParallel, use DistributedDataParallel."
            )

    @property
    def device(self) -> torch.device:
        """The device that the variables are on."""
        first = first_tensor(self.module)
        return self._device if first is None else first.device

    @property
    def training(self) -> bool:
        """What `train()` and `eval()` set. Stored source and graphs start with `False`.

        While they are frozen they stay so, or an outer module's `train()` would have a fixed
        StyleGAN mix styles. One that trains already goes on, since GAN loops freeze it in turns.
        """
        if self._body.torch_code is not None:
            return self.module.training
        return self.module.training and self._mode is not None and self._may_train()

    @training.setter
    def training(self, mode: bool) -> None:
        if "_body" in vars(self):  # not yet when `nn.Module.__init__` sets it
            for each in self._family():
                each._mode = mode and each._may_train()

    def _may_train(self) -> bool:
        return self._mode or not learns_nothing(self.module)

    def to(  # type: ignore[override]
        self, device: Any = None, dtype: Any = None, non_blocking: bool = False, **options: Any
    ) -> Self:
        """Move to a device, convert to a float type, or both, in any of torch's spellings.

        This happens in place, and the tensors in `vars` stay the same objects.
        """
        if isinstance(device, torch.Tensor):
            device, dtype = device.device, device.dtype if device.is_floating_point() else None
        elif isinstance(device, torch.dtype):
            device, dtype = None, device
        if device is not None or not (dtype or options):
            device = checked_device(device)
        dtype = None if dtype is None else checked_float_type(dtype)
        with self._body.turn(writes=True):
            held = own_tensors(registered_modules(self.module))
            types = ((dtype or x.dtype) if x.is_floating_point() else x.dtype for x in held)
            require_types(device or self.device, types, self.name)  # before anything has moved
            for buffer in self.module.buffers():  # `Module.to` would replace it
                buffer.data = buffer.data.to(device, dtype if buffer.is_floating_point() else None)
            return super().to(device, dtype, non_blocking, **options)

    def _converted(self, convert: Callable[[torch.Tensor], torch.Tensor]) -> None:
        for each in self._family():
            gpu_copies.forget(each)  # a move is often meant to free the GPUs
            each._device = convert(torch.empty(0, device=each._device)).device

    def _family(self) -> list["NetworkModule"]:
        """Itself and its components. torch sees only their modules."""
        parts: Iterable[Any] = self._body.components.values()
        return [self, *(each for part in parts for each in part._family())]

    def __setattr__(self, name: str, value: Any) -> None:
        # `nn.Module` would register a child or a parameter without asking the property.
        is_field = isinstance(getattr(type(self), name, None), property)
        (object if is_field else nn.Module).__setattr__(self, name, value)
