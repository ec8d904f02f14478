"""Fitted images, kept in the cache folder.

An entry is one file: the images' bytes, and then a row of `NOTE` for each image of the set. Its
name is a digest of all that its content depends on, so it is never changed, only replaced or
deleted. A run keeps it open, and so does not notice either.
"""

import io
import shutil
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import IO

import filelock
import numpy as np
import xxhash

from torchtfutil.base.cache_folder import cache_folder
from torchtfutil.base.errors import Error, warn
from torchtfutil.base.files import atomic_write

MOST_BYTES = 20 * 2**30  # of all entries together, unless the newest alone is larger
MOST_IDLE_SECONDS = 30 * 24 * 3600
MOST_BYTES_IN_MEMORY = 2**31

#: `start` is where the image's bytes are, or -1. `change` is what fitting did to it.
NOTE = np.dtype([("start", "<i8"), ("checksum", "<u8"), ("change", "<u4"), ("frames", "<u4")])
#: For each image in order: its bytes if they are worth keeping, its change and its frames.
Results = Iterable[tuple[bytes | None, int, int]]


class Entry:
    """Any thread may read it."""

    def __init__(self, file: IO[bytes], count: int) -> None:
        self._file, self._turn = file, threading.Lock()
        weakref.finalize(self, file.close)
        file.seek(-count * NOTE.itemsize - 8, io.SEEK_END)
        table = file.read(count * NOTE.itemsize)
        if file.read() != xxhash.xxh3_64_digest(table):
            raise OSError("The entry is damaged.")
        self.notes = np.frombuffer(table, NOTE)

    def read(self, index: int, size: int) -> np.ndarray | None:
        """`None` if the image is not kept, or not intact."""
        note, pixels = self.notes[index], np.empty(size, np.uint8)
        if note["start"] < 0:
            return None
        with self._turn, suppress(OSError):
            self._file.seek(int(note["start"]))
            self._file.readinto(pixels)  # type: ignore[attr-defined]
        return pixels if xxhash.xxh3_64_intdigest(pixels.data) == note["checksum"] else None


def entry(key: str, count: int, results: Callable[[], Results]) -> Entry:
    """The entry of that name. If there is none, one process makes it while the others wait."""
    path = cache_folder("images") / key
    with suppress(OSError):
        return _opened(path, count)
    try:
        with filelock.FileLock(path.with_suffix(".lock")):
            with suppress(OSError):
                return _opened(path, count)
            return _made(path, count, results)
    except (OSError, NotImplementedError) as error:  # some file systems have no locks
        reason = getattr(error, "strerror", None) or error
    made = Entry(_write(io.BytesIO(), results(), MOST_BYTES_IN_MEMORY, may_skip=True), count)
    warn(
        f"The images cannot be cached in {path.parent} ({reason}). They are kept in memory, up to "
        f"{MOST_BYTES_IN_MEMORY // 2**30} GB. Set XDG_CACHE_HOME to a folder with room."
    )
    return made


def _opened(path: Path, count: int) -> Entry:
    found = Entry(path.open("rb"), count)
    with suppress(OSError):
        path.touch()  # its time is that of the latest use
    return found


def _made(path: Path, count: int, results: Callable[[], Results]) -> Entry:
    try:
        with atomic_write(path) as temporary, temporary.open("wb") as file:
            # The cache must not take the room that snapshots need.
            _write(file, results(), shutil.disk_usage(path.parent).free // 2, may_skip=False)
    except Error as error:
        raise error.__cause__ if isinstance(error.__cause__, OSError) else error from None
    made = _opened(path, count)
    delete_old(path)
    return made


def _write(file: IO[bytes], results: Results, room: int, may_skip: bool) -> IO[bytes]:
    notes = []
    for pixels, change, frames in results:
        start = file.tell()
        if pixels is not None and start + len(pixels) <= room:
            file.write(pixels)
            notes.append((start, xxhash.xxh3_64_intdigest(pixels), change, frames))
        elif pixels is None or may_skip:
            notes.append((-1, 0, change, frames))
        else:
            raise OSError("they would take more than half of the free space")
    table = np.array(notes, NOTE).tobytes()
    file.write(table + xxhash.xxh3_64_digest(table))
    return file


def delete_old(newest: Path) -> None:
    """Also takes old locks, and the temporary files that a kill has left."""
    found, total = [], 0
    for path in newest.parent.iterdir():
        with suppress(OSError):
            found.append((path.stat(), path))
    for status, path in sorted(found, key=lambda each: (each[1] != newest, -each[0].st_mtime)):
        total, idle = total + status.st_size, time.time() - status.st_mtime
        is_entry = not path.suffix
        is_old = idle > (MOST_IDLE_SECONDS if is_entry else 24 * 3600)
        if path != newest and (is_old or (total > MOST_BYTES and (is_entry or idle > 600))):
            with suppress(OSError):
                path.unlink()
