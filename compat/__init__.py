"""Everything that knows TensorFlow's formats and API. Only `install` is public."""

import os

__all__ = ["install"]


def install(*, trust: bool = False, source_path: str | os.PathLike[str] | None = None) -> None:
    """Make `tfutil`, `dnnlib` and `tensorflow` import as stand-ins, for the rest of the process.

    Plain `pickle.load` then returns torchtfutil's networks, for which `trust` and `source_path`
    mean what they do in `load`. It still runs any other code that a pickle names.
    """
    from torchtfutil.compat.aliases import installing

    installing.install(trust, source_path)
