"""Keeping a command's outputs off its inputs."""

import itertools
import os
from collections.abc import Iterable
from pathlib import Path

from torchtfutil.errors import Error


def refuse_overwriting(read: Iterable[str | Path], to_write: Iterable[Path]) -> None:
    for source, out in itertools.product(read, to_write):
        if any(os.path.samefile(a, b) for a in _files(source) for b in _files(out)):
            raise Error(f"{out} is the input itself. Choose another name for the output.")


def _files(path: str | Path) -> list[str]:
    """The path may be a checkpoint's prefix."""
    text = os.path.expanduser(path)
    return list(filter(os.path.isfile, (text, f"{text}.index")))
