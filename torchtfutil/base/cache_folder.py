"""The one folder for what torchtfutil keeps between commands. All of it may be deleted."""

import os
from contextlib import suppress
from pathlib import Path


def cache_folder(kind: str) -> Path:
    """The sub-folder for one kind of thing, such as "images". Only its owner can open it.

    It is made if that is possible. If not, a write to it raises an `OSError`.
    """
    folder = Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"))
    if folder.parts[:1] == ("~",):  # there is no home folder
        return Path(os.devnull, kind)
    folder = folder.absolute() / "torchtfutil" / kind
    with suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)
    return folder
