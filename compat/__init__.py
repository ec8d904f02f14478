"""Everything that knows TensorFlow's formats and API. Only `install` is public."""

import os

__all__ = ["install"]


def install(*, trust: bool = False, source_path: str | os.PathLike[str] | None = None) -> None:
    """Make `tfutil`, `dnnlib` and `tensorflow` import as stand-ins, for the rest of the process.

    `pickle.load` is then restricted as `load` is, and returns torchtfutil's networks. `trust` and
    `source_path` mean what they do in `load`. A later call changes `trust`, and `source_path` if
    it gives one.
    """
    from torchtfutil.compat.scripts import installation

    installation.install(trust, source_path)
