"""Keeping our own bookkeeping out of a user's `torch.compile`."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

_P = ParamSpec("_P")
_R = TypeVar("_R")


def hidden_from_dynamo(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """`torch.compiler.disable`, put off until it is needed, because it imports dynamo."""

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        is_watched = torch.compiler.is_dynamo_compiling()
        return (torch.compiler.disable(function) if is_watched else function)(*args, **kwargs)

    return call
