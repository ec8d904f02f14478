"""Everything that knows TensorFlow's formats and API. Only `install` is public."""

import os
from collections.abc import Callable

__all__ = ["install"]


class _Storage:
    """Set by `torchtfutil.resolver`, since this layer may not import the one above it."""

    restrict_pickle: Callable[[], None]


def install(*, trust: bool = False, source_path: str | os.PathLike[str] | None = None) -> None:
    """Make `tfutil`, `dnnlib` and `tensorflow` import as stand-ins, for the rest of the process.

    `pickle.load` is then restricted as `load` is, and returns torchtfutil's networks. `trust` and
    `source_path` mean what they do in `load`. A later call changes `trust`, and `source_path` if
    it gives one.
    """
    from torchtfutil.compat.aliases import installing

    installing.install(trust, source_path)
    _Storage.restrict_pickle()
