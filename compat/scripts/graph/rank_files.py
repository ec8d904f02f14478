"""One set of files from a program that every rank of torchrun runs, and that knows of no ranks.

The ranks make and remove a folder together, so that all choose the same "next" run folder. A rank
other than 0 writes private copies of files, and reads those back. At its end it puts in place the
ones that rank 0 has not written.
"""

import atexit
import builtins
import functools
import io
import os
import shutil
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from types import FrameType
from typing import Any

from torchtfutil.base import process_group
from torchtfutil.compat.scripts.call_stack import caller_of, is_in

_PATIENCE = 30  # seconds, after which a rank takes a folder for one that it alone makes
_COPY_AGE = 300  # seconds, after which rank 0's file takes the place of a copy
# These only pass the program's request on.
_RELAYS = (
    *("os", "pathlib", "shutil", "contextlib", __name__),
    *("torchtfutil.compat.scripts.system", "torchtfutil.compat.scripts.library.submission"),
)
# These keep files of their own, which other processes or compiled code must find.
_LEFT_ALONE = ("importlib", "tempfile", "multiprocessing", "torch", "torchtfutil.base")
_LIBRARIES = ("<frozen", *(sysconfig.get_path(each) for each in ("stdlib", "purelib", "platlib")))
_stat = os.stat


class _Files:
    def __init__(self) -> None:
        self.start, self.pid = time.time(), os.getpid()
        self.own_folders = [Path("/dev"), Path("/proc")]  # which no other rank writes to
        self.copies = Path(tempfile.mkdtemp(prefix="torchtfutil-rank-"))

    def copy_of(self, path: Any) -> Path | None:
        """Where this rank's copy would be."""
        if process_group.get_rank() == 0 or not isinstance(path, str | os.PathLike):
            return None
        full = Path(os.path.abspath(os.fsdecode(path)))
        if full.name.startswith(".") or any(map(full.is_relative_to, self.own_folders)):
            return None
        return None if full.is_relative_to(self.copies) else self.copies.joinpath(*full.parts[1:])

    def to_read(self, path: Any) -> Any:
        with suppress(OSError):
            if (copy := self.copy_of(path)) and not _stat(copy).st_mode & 0o40000:  # no folder
                return copy
        return path

    def to_write(self, path: Any, keeps: bool = False) -> Any:
        if not ((copy := self.copy_of(path)) and _is_for_program()):
            return self.to_read(path)
        self.drop_copies(time.time() - _COPY_AGE)
        if os.path.isdir(os.path.dirname(os.path.abspath(path))):  # or else it fails, as it should
            os.makedirs(copy.parent, exist_ok=True)
            if keeps and not copy.exists() and os.path.isfile(path):
                shutil.copyfile(path, copy)
            return copy
        return path

    def drop_copies(self, older_than: float) -> list[tuple[Path, Path]]:
        """Those of files that rank 0 has written. Returns the others, each with its real path."""
        left = []
        for copy in filter(Path.is_file, self.copies.rglob("*")):
            real = Path(copy.anchor, copy.relative_to(self.copies))
            try:
                is_written = _stat(real).st_ctime > self.start - 0.1
            except OSError:
                is_written = False
            if not is_written:
                left.append((copy, real))
            elif _stat(copy).st_mtime < older_than:
                copy.unlink()
        return left

    def finish(self) -> None:
        if os.getpid() != self.pid:
            return
        self.own_folders.append(Path(self.copies.anchor))  # all is real from here on
        process_group.announce("end")
        if self.drop_copies(0):
            process_group.heard("end", [0], _PATIENCE)
        for copy, real in self.drop_copies(0):
            if real.parent.is_dir():
                shutil.move(copy, real)
        shutil.rmtree(self.copies)

    def together(self, function: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> None:
        """Rank 0 acts once all have looked at the folders, and all get its outcome."""
        act, caller = functools.partial(function, path, *args, **kwargs), caller_of(_RELAYS)
        full = Path(os.path.abspath(os.fsdecode(path)))
        if is_in(caller, ("tempfile",)):
            self.own_folders.append(full)
        is_own = full.is_relative_to(self.copies) or any(map(full.is_relative_to, self.own_folders))
        if is_own or not _is_program(caller) or os.getpid() != self.pid:
            return act()
        key, names = process_group.meet(f"folder {full.parent}", full.name, _PATIENCE)
        if len(set(names)) != 1:
            self.own_folders += [] if full.exists() or not names else [full]
            return act()
        if process_group.get_rank() == 0:
            number = 0
            try:
                return act()
            except OSError as error:
                number = error.errno or 0
                raise
            finally:
                process_group.announce(f"{key} done", str(number))
        (outcome,) = process_group.heard(f"{key} done", [0], 24 * 3600)
        if number := int(outcome):
            raise OSError(number, os.strerror(number), os.fspath(path))
        if function.__name__ == "mkdir":
            with suppress(FileExistsError):  # it may be on another machine
                act()
        elif copy := self.copy_of(path):
            function(copy, ignore_errors=True)


class _Entries(AbstractContextManager[Any]):
    """What `os.scandir` gives."""

    def __init__(self, entries: Iterable[Any]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> "_Entries":
        return self

    def __next__(self) -> Any:
        return next(self._entries)

    def close(self, *exception: object) -> None:
        self._entries = iter(())

    __exit__ = close


def share() -> None:
    files = _Files()
    atexit.register(files.finish)
    os.mkdir = functools.partial(files.together, os.mkdir)
    shutil.rmtree = functools.partial(files.together, shutil.rmtree)  # type: ignore[assignment]
    if process_group.get_rank() == 0:
        return

    def opening(real: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        writes = not set(mode).isdisjoint("wax+")
        path = files.to_write(file, "w" not in mode and "x" not in mode) if writes else file
        return real(files.to_read(path), mode, *args, **kwargs)

    def looking(real: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        return real(path if kwargs.get("dir_fd") else files.to_read(path), *args, **kwargs)

    def removing(real: Any, path: Any, **kwargs: Any) -> None:
        own = path if kwargs else files.to_read(path)
        if kwargs or own is not path or not (files.copy_of(path) and _is_for_program()):
            real(own, **kwargs)

    def moving(real: Any, src: Any, dst: Any, **kwargs: Any) -> None:
        if (own := files.to_read(src)) is not src:
            shutil.move(own, files.to_write(dst))
        elif not (files.copy_of(src) and _is_for_program()):
            real(src, dst, **kwargs)

    def listing(real: Any, path: Any = ".") -> Any:
        """With the files that this rank has written sooner than rank 0."""
        if not ((copies := files.copy_of(path)) and copies.is_dir()):
            return real(path)
        entries = [*real(copies), *real(path)]
        named = {getattr(each, "name", each): each for each in entries}
        return list(named) if real.__name__ == "listdir" else _Entries(named.values())

    builtins.open = io.open = functools.partial(opening, io.open)
    wrappers: Any = {
        "stat chmod utime": looking,
        "listdir scandir": listing,
        "remove unlink": removing,
        "rename replace": moving,
    }
    for names, wrapper in wrappers.items():
        for name in names.split():
            setattr(os, name, functools.partial(wrapper, getattr(os, name)))


def _is_program(frame: FrameType) -> bool:
    return not (frame.f_code.co_filename.startswith(_LIBRARIES) or is_in(frame, ("torchtfutil",)))


def _is_for_program() -> bool:
    """Pillow and NumPy write for it too."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and not _is_program(frame):
        if is_in(frame, _LEFT_ALONE):
            return False
        frame = frame.f_back
    return True
