"""Getting at the bytes inside compressed files, tar and zip archives, and pipes."""

import bz2
import copy
import gzip
import io
import lzma
import os
import posixpath
import re
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

from rich.filesize import decimal

from torchtfutil.base.errors import Error, own_fault
from torchtfutil.base.limits import limits
from torchtfutil.compat.formats.file_kinds import Kind, identify, peek, remaining_bytes
from torchtfutil.compat.formats.pickles.extent import free_expansion

COMPRESSIONS: dict[Kind, Callable[[Any], Any]] = {
    Kind.GZIP: gzip.open,
    Kind.BZIP2: bz2.open,
    Kind.XZ: lzma.open,
}
ARCHIVES = {Kind.ZIP, Kind.TAR}
UNNAMED = "The file"
#: Opens one file of an archive.
Opener = Callable[[], Any]
BAD_DATA = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError)
_MAX_LAYERS = 3
_MAX_FOLDER_DEPTH = 100  # making and removing folders recurses
_MAX_RATIO = 20  # weights hardly compress at all
_IN_MEMORY_BYTES = 2**26
# zipfile expands a whole read of LZMA at once, to as much as 7,000 times its size.
_READ_BYTES = 2**14
_MACOS = re.compile(r"(^|/)(__MACOSX/|\._[^/]*$)")
_UTF8_FLAG = 0x800
_ZIP_END_BYTES = 22  # its last record, without the comment


class Allowance:
    """The bytes that a file may unpack to. A pipe has no `size`."""

    def __init__(self, title: str, size: int | None = None) -> None:
        self._title, self._most, self._used = title, limits.decompressed_bytes, 0
        if size is not None:
            self._most = min(self._most, free_expansion() + _MAX_RATIO * size)

    def spend(self, count: int) -> None:
        self._used += count
        if self._used > self._most:
            raise Error(
                f"{self._title} unpacks to more than {decimal(self._most)}, which is too much for "
                "a network in a file of its size, so it was not opened. If you trust it, unpack it "
                "first, or raise torchtfutil.limits.decompressed_bytes."
            )

    def copy(self, source: IO[bytes], target: IO[bytes]) -> None:
        while part := source.read(_READ_BYTES):
            self.spend(len(part))
            with writing(self._title):
                target.write(part)

    def write(self, source: IO[bytes], path: Path) -> None:
        with writing(self._title):
            path.parent.mkdir(parents=True, exist_ok=True)
            target = path.open("wb")
        try:
            self.copy(source, target)
        finally:
            with writing(self._title):
                target.close()


@contextmanager
def writing(title: str) -> Iterator[None]:
    """A failure to write is not the archive's damage."""
    try:
        yield
    except OSError as error:
        if error.filename and isinstance(
            error, FileExistsError | IsADirectoryError | NotADirectoryError
        ):
            raise Error(f"{error.filename} is both a file and a folder. Pack it again.") from None
        raise Error(
            f"Cannot unpack {title} into the folder for temporary files: {error.strerror}. Make "
            "room there, or set TMPDIR."
        ) from error


def title_of(file: Any) -> str:
    name = getattr(file, "name", None)
    return os.fspath(name) if isinstance(name, str | Path) and name else UNNAMED


@contextmanager
def reading(file: Any) -> Iterator[str]:
    """Checks a user's file object, gives its title, and reports the failures of its `read`."""
    if not hasattr(file, "read") or isinstance(file, io.TextIOBase):
        raise Error(
            f"Expected a path or a file opened with 'rb', not a {type(file).__name__}. Wrap bytes "
            "in io.BytesIO."
        )
    title = title_of(file)
    try:
        memoryview(file.read(0))
    except (OSError, ValueError, TypeError) as error:
        raise Error(
            f"{title} cannot be read: {error}. Pass a file that is open with 'rb'."
        ) from error
    try:
        yield title
    except BAD_DATA as error:
        raise Error(f"{title} cannot be read: {error}.") from error
    except (ValueError, TypeError) as error:
        raise own_fault(f"reading {title}", error) from error


def is_seekable(file: Any) -> bool:
    return hasattr(file, "seekable") and file.seekable()


@contextmanager
def unpacked(file: IO[bytes], title: str) -> Iterator[IO[bytes]]:
    """A seekable file without compression, checked against its checksums. It may be `file`."""
    with ExitStack() as stack:

        def spooled(source: IO[bytes], size: int | None) -> IO[bytes]:
            target = stack.enter_context(tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES))
            Allowance(title, size).copy(source, target)
            target.seek(0)
            return target

        if not is_seekable(file):
            file = spooled(file, None)
        size = None
        for _ in range(_MAX_LAYERS):
            if (kind := identify(peek(file)).kind) in COMPRESSIONS:
                size = size or remaining_bytes(file)
                with decompressing(file, kind, title) as inner:
                    file = spooled(inner, size)
        yield file


@contextmanager
def decompressing(file: Path | IO[bytes], kind: Kind, title: str) -> Iterator[IO[bytes]]:
    with _explained(kind, title), COMPRESSIONS[kind](file) as inner:
        yield inner


@contextmanager
def _explained(kind: Kind, title: str) -> Iterator[None]:
    name = kind.name.lower()
    try:
        yield
    except EOFError as error:
        raise Error(
            f"{title} is a {name} file that is cut off. The download or copy probably stopped "
            "early; get it again."
        ) from error
    except (*BAD_DATA, ValueError, OverflowError) as error:
        raise Error(
            f"{title} is a damaged or cut-off {name} file ({str(error)[:200]}). Get it again."
        ) from error
    except (RuntimeError, MemoryError) as error:  # a password, or a method that Python lacks
        raise Error(
            f"{title} is a {name} file that cannot be unpacked here ({str(error)[:200]}). Unpack "
            "it first."
        ) from error


def inside(name: str) -> str:
    """A member's name as a path that cannot leave the archive: `..` stops at the top."""
    return posixpath.normpath("/" + name.replace("\\", "/")).lstrip("/")


@contextmanager
def members(path: Path) -> Iterator[dict[str, Opener]]:
    """The files of a zip or a plain tar by their names, without macOS's additions."""
    kind = Kind.TAR if identify(path).kind is Kind.TAR else Kind.ZIP
    with _explained(kind, str(path)), path.open("rb") as file:
        found = _tar_members(file) if kind is Kind.TAR else _zip_members(file)
        if any(name.count("/") >= _MAX_FOLDER_DEPTH for name in found):
            raise Error(f"{path} has folders more than {_MAX_FOLDER_DEPTH} deep. Unpack it.")
        yield {name: each for name, each in found.items() if name and not _MACOS.search(name)}


def _tar_members(file: IO[bytes]) -> dict[str, Opener]:
    """A link counts only if it leads to one of the tar's own files."""
    archive = tarfile.TarFile(fileobj=file)
    listed = archive.getmembers()
    file.seek(archive.offset)
    # tarfile takes a missing or damaged header for the end, and would drop the later members.
    if len(end := file.read(tarfile.BLOCKSIZE)) < tarfile.BLOCKSIZE:
        raise EOFError
    if any(end):
        raise tarfile.ReadError(f"a bad header at byte {archive.offset}")
    files = {inside(each.name): each for each in listed if each.isfile()}
    for link in (each for each in listed if each.issym() or each.islnk()):
        start = posixpath.dirname(link.name) if link.issym() else ""
        if target := files.get(inside(posixpath.join(start, link.linkname))):
            files[inside(link.name)] = target
    return {name: partial(archive.extractfile, each) for name, each in files.items()}


def _zip_members(file: IO[bytes]) -> dict[str, Opener]:
    archive, found = zipfile.ZipFile(file), dict[str, Opener]()
    for member in checked_members(archive):
        name = member.orig_filename
        if not member.flag_bits & _UTF8_FLAG:  # macOS and Linux write UTF-8 without it
            name = os.fsdecode(name.encode("cp437"))
        if not name.endswith(("/", "\\")):
            found[inside(name)] = partial(_open_member, archive, member)
    return found


def checked_members(archive: zipfile.ZipFile) -> list[zipfile.ZipInfo]:
    """A zip's directory has no checksum, so damage to it could drop a member unnoticed."""
    listed = archive.infolist()
    assert archive.fp is not None
    archive.fp.seek(-_ZIP_END_BYTES - len(archive.comment), os.SEEK_END)
    end = archive.fp.read(_ZIP_END_BYTES)
    count = int.from_bytes(end[10:12], "little")
    if end.startswith(b"PK\x05\x06") and count not in (len(listed) % 2**16, 0xFFFF):
        raise zipfile.BadZipFile(f"it should list {count} members, but lists {len(listed)}")
    for member in listed:
        archive.open(member).close()  # compares the name with its second copy
    return listed


def _open_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Any:
    if member.compress_type != zipfile.ZIP_BZIP2:
        return archive.open(member)
    # zipfile would expand one read of bzip2 to gigabytes. That stream has checksums of its own.
    raw: Any = copy.copy(member)
    raw.compress_type, raw.file_size, raw.CRC = zipfile.ZIP_STORED, member.compress_size, None
    return bz2.open(archive.open(raw))
