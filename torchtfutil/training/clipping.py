"""Clipping a step's averaged gradients."""

import math
from typing import Any

import torch
from torch import nn

from torchtfutil.base.errors import Error
from torchtfutil.state.session import current_value
from torchtfutil.training.gradient_lists import Tensors, lent_gradients


def current_limits(title: str, **given: Any) -> dict[str, float]:
    """The limits that are in force, each read once for a step."""
    limits = {}
    for name, value in given.items():
        if value is not None:  # infinity only measures the norm
            limits[name] = math.inf if value == math.inf else current_value(value, name)
            if limits[name] <= 0:
                raise Error(f"{name} of {title} must be above 0, or None.")
    return limits


def clip(variables: Tensors, gradients: Tensors, limits: dict[str, float]) -> torch.Tensor | None:
    """In place. Returns the norm that `clip_norm` found, if there is such a limit."""
    with lent_gradients(variables, gradients):
        if "clip_value" in limits:
            nn.utils.clip_grad_value_(variables, limits["clip_value"])
        if "clip_norm" in limits:
            return nn.utils.clip_grad_norm_(variables, limits["clip_norm"])
    return None
