"""`Network` as an `nn.Module`, whose one child is `net.module`."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from torchtfutil.base.errors import Error
from torchtfutil.base.torch_internals import FollowsConversions, first_tensor
from torchtfutil.network.body import Body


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
        """What `train()` and `eval()` set. Stored source and graphs start with `False`."""
        return self.module.training and (self._body.torch_code is not None or bool(self._mode))

    @training.setter
    def training(self, mode: bool) -> None:
        if "_body" in vars(self):  # not yet when `nn.Module.__init__` sets it
            for each in self._family():
                each._mode = mode

    def _converted(self, convert: Callable[[torch.Tensor], torch.Tensor]) -> None:
        for each in self._family():
            each._device = convert(torch.empty(0, device=each._device)).device

    def _family(self) -> list["NetworkModule"]:
        """Itself and its components. torch sees only their modules."""
        parts: Iterable[Any] = self._body.components.values()
        return [self, *(each for part in parts for each in part._family())]

    def __setattr__(self, name: str, value: Any) -> None:
        # `nn.Module` would register a child or a parameter without asking the property.
        is_field = isinstance(getattr(type(self), name, None), property)
        (object if is_field else nn.Module).__setattr__(self, name, value)
