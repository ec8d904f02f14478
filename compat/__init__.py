"""Everything that knows TensorFlow's formats and API. Only `__all__` is public."""

import os
from collections.abc import Callable
from typing import Any

__all__ = ["as_torch", "install"]


def install(*, trust: bool = False, source_path: str | os.PathLike[str] | None = None) -> None:
    """Make `tfutil`, `dnnlib` and `tensorflow` import as stand-ins, for the rest of the process.

    `pickle.load` is then restricted as `load` is, and returns torchtfutil's networks. `trust` and
    `source_path` mean what they do in `load`. A later call changes `trust`, and `source_path` if
    it gives one.
    """
    from torchtfutil.compat.scripts import installation

    installation.install(trust, source_path)


def as_torch(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function that is written with TensorFlow 1, as one on torch tensors, with autograd.

    It is traced once for each set of shapes and other arguments, so pass what changes as a tensor.
    Call `install` before you import it.
    """
    from torchtfutil.compat.scripts.graph import torch_calls

    return torch_calls.as_torch(function)
