"""Scalars that a fork's library put into a network, such as a counter of epochs.

The source never names them, so they cannot change its results. They are kept, in their places.
"""

import re
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from torchtfutil.base.pickled_names import pickled_by_name
from torchtfutil.compat.ir import dtypes
from torchtfutil.compat.ops import tf_variables
from torchtfutil.compat.trace import tracer
from torchtfutil.compat.trace.tracer import Trace


@pickled_by_name
class Foreign(NamedTuple):
    position: int
    name: str
    dtype: dtypes.DType


def find(stored: Any, words: Container[str]) -> list[Foreign]:
    """The candidates among a state's variables. Damage is left for others to report."""
    entries = stored.items() if isinstance(stored, dict) else stored
    found = []
    for position, entry in enumerate(entries if isinstance(stored, list | tuple | dict) else ()):
        match entry:
            case [str(name), np.ndarray() | np.generic() | torch.Tensor() as value]:
                is_unnamed = name.isidentifier() and not any(s in words for s in _stems(name))
                dtype = dtypes.BY_NAME.get(str(value.dtype).removeprefix("torch."))
                if is_unnamed and dtype and value.shape == ():
                    found.append(Foreign(position, name, dtype))
    return found


def declare(trace: Trace, foreign: Sequence[Foreign]) -> dict[str, Any]:
    """The initializers of a template, with the variables that its source did not make."""
    names = list(trace.initializers)
    with tracer.tracing(trace):
        for position, name, dtype in foreign:
            if name not in trace.initializers:
                # A file does not say which variables train. TensorFlow's default is that they do.
                tf_variables.get_variable(name, (), dtype, _zero, trainable=dtype.is_floating)
                names.insert(position, name)
    return {name: trace.initializers[name] for name in names}


def _zero(shape: Any, dtype: Any) -> int:
    return 0


def _stems(name: str) -> tuple[str, ...]:
    """Source may spell `noise3` as `"noise%d"`, and TensorFlow calls a second `gain` `gain_1`."""
    return name, re.sub(r"\d+$", "", name), re.sub(r"_\d+$", "", name)
