"""Access to the files of a training set. Names in a folder or a zip have forward slashes."""

import os
import posixpath
import unicodedata
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO

from torchtfutil.base.errors import Error


class WatchedFile:
    """Notices that a file of training data has changed since it was opened."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.stamp = stamp_of(path)
        self._first = self._size_and_time()

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Raises after the block if the file has changed, whether or not the block failed."""
        try:
            yield
        except OSError as error:
            raise Error(f"Cannot read {self.path}: {error.strerror or error}.") from error
        finally:
            if (now := self._size_and_time()) != self._first:
                raise Error(
                    f"{self.path} {'has changed' if now else 'is gone'} since training began. Put "
                    "it back, or finish writing it."
                )

    def _size_and_time(self) -> tuple[int, int] | None:
        try:
            status = self.path.stat()
        except OSError:
            return None
        return status.st_size, status.st_mtime_ns


class Folder:
    reading = nullcontext  # only an archive is watched for changes

    def __init__(self, path: Path) -> None:
        self.path = path
        self.names = list(_walk(path, "", (path.resolve(),)))

    def open(self, name: str) -> IO[bytes]:
        return (self.path / name).open("rb")

    def stamp(self, name: str) -> tuple[int, ...]:
        """Its size, and numbers that change when its content does."""
        return stamp_of(self.path / name)


class Archive:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.reading = WatchedFile(path).reading
        try:  # macOS and Linux write UTF-8 without the flag that says so
            self._zip = zipfile.ZipFile(path, metadata_encoding="utf-8")
        except UnicodeDecodeError as error:
            raise Error(
                f"The name {error.object!r:.100} in {path} has another encoding than UTF-8, "
                "probably a code page of Windows. Unpack the zip, and pass the folder."
            ) from error
        self._members: dict[str, zipfile.ZipInfo] = {}
        for member in self._zip.infolist():
            if member.filename.endswith(("/", "\\")):
                continue
            name = tidy(member.filename).lstrip("/")
            if self._members.setdefault(name, member).CRC != member.CRC:
                raise Error(f"{path} holds two different files called {name}. Make it again.")
        self.names = list(self._members)
        self._process = os.getpid()

    def open(self, name: str) -> IO[bytes]:
        if self._process != os.getpid():  # a fork shares the file's position with its parent
            self._zip = zipfile.ZipFile(self.path, metadata_encoding="utf-8")
            self._process = os.getpid()
        return self._zip.open(self._members[name])

    def stamp(self, name: str) -> tuple[int, ...]:
        return self._members[name].file_size, self._members[name].CRC


Tree = Folder | Archive


def stamp_of(path: Path) -> tuple[int, ...]:
    """The change time moves even where a tool puts the modification time back."""
    try:
        status = path.stat()
    except OSError:  # reading it will say what is wrong
        return (0,)
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def tidy(name: str) -> str:
    return posixpath.normpath(name.replace("\\", "/"))


def composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS stores accents decomposed


def folded(name: str) -> str:
    """Names that are equal in this form are one name on some file systems."""
    return composed(name).casefold()


def ungarbled(name: str) -> str:
    """Repairs a class's name in an old snapshot, whose run read a zip's UTF-8 as code page 437."""
    with suppress(UnicodeError):
        name = name.encode("cp437").decode()
    return composed(name)


def _walk(folder: Path, prefix: str, above: tuple[Path, ...]) -> Iterator[str]:
    """Follows links, but not round a circle. Unlike `os.walk`, it skips no unreadable folder."""
    for entry in list(os.scandir(folder)):
        if not entry.is_dir():
            yield prefix + entry.name
        elif entry.name.startswith(".") or (real := Path(entry).resolve()) in above:
            yield f"{prefix}{entry.name}/"
        else:
            yield from _walk(Path(entry), f"{prefix}{entry.name}/", (*above, real))
