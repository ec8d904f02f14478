"""Reading the bytes of a file that may be damaged, and reporting the damage."""

import math
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from torchtfutil.base.errors import Error
from torchtfutil.compat.formats.file_kinds import HEAD_BYTES, PLACEHOLDERS, identify

_REMEDY = "Copy or download the checkpoint again, with all its files."


class Damage(Exception):
    """A fault in a file. `problem` follows the file's name in the error that `reported` makes."""

    def __init__(self, problem: str, path: Path | None = None, remedy: str = _REMEDY) -> None:
        super().__init__(problem)
        self.problem, self.path, self.remedy = problem, path, remedy


@contextmanager
def reported(title: str | Path, tensor: str | None = None) -> Iterator[None]:
    """Turns `Damage` into an `Error`. `title` names the file, unless the damage has a path."""
    try:
        yield
    except Damage as damage:
        start = "" if tensor is None else f"Cannot read the tensor {tensor!r}: "
        raise Error(f"{start}{damage.path or title} {damage.problem}. {damage.remedy}") from damage


def checked_shape(sizes: Iterable[Any], name: str) -> tuple[int, ...]:
    shape = tuple(sizes)
    is_plain = len(shape) <= 32 and all(type(size) is int and size >= 0 for size in shape)
    if not is_plain or math.prod(size or 1 for size in shape) >= 2**58:
        raise Damage(f"gives {name!r} the impossible shape {list(shape[:8])!r:.100}")
    return shape


class BinaryFile:
    """Reads spans that lie within the file, and notices if another file takes its place."""

    def __init__(self, path: Path) -> None:
        self.path, self._absolute = path, path.absolute()
        try:
            status = path.stat()
        except OSError as error:
            raise self._unreadable(error) from error
        self.size, self._identity = status.st_size, _identity(status)

    def require(self, offset: int, length: int) -> None:
        if offset < 0 or length < 0 or offset + length > self.size:
            raise self.damage(
                f"is cut off or damaged: it has {self.size:,} bytes, but bytes {offset:,} to "
                f"{offset + length:,} are needed"
            )

    def damage(self, problem: str) -> Damage:
        """The exception for `problem`, or for a failed download if the file is only that."""
        head = self.read(0, min(self.size, HEAD_BYTES)).tobytes()
        found = identify(head)._replace(size=self.size)
        if found.kind in PLACEHOLDERS:
            problem = f"is {found.description('a part of a checkpoint')}"
            return Damage(problem, self.path, found.kind.advice)
        return Damage(problem, self.path)

    def read(self, offset: int, length: int) -> np.ndarray:
        """The bytes, in a new array that the caller may change."""
        self.require(offset, length)
        data = np.empty(length, np.uint8)
        try:
            with open(self._absolute, "rb") as file:
                file.seek(offset)
                is_whole = file.readinto(data.data) == length
                if not is_whole or _identity(os.fstat(file.fileno())) != self._identity:
                    raise Damage("has changed since it was opened", self.path)
        except OSError as error:
            raise self._unreadable(error) from error
        return data

    def _unreadable(self, error: OSError) -> Damage:
        if isinstance(error, FileNotFoundError):
            return Damage("is missing", self.path)
        return Damage(f"cannot be read ({error.strerror or error})", self.path)


def _identity(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns
