"""Getting at the bytes inside compressed files, tar and zip archives, and pipes."""

import bz2
import copy
import gzip
import io
import lzma
import os
import posixpath
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any, Self

from rich.filesize import decimal

from torchtfutil.base.errors import Error, own_fault
from torchtfutil.base.limits import limits
from torchtfutil.compat.formats.file_kinds import TEXT_BYTES, Kind, identify, peek, remaining_bytes
from torchtfutil.compat.formats.pickles.extent import free_expansion

COMPRESSIONS: dict[Kind, Callable[[Any], Any]] = {
    Kind.GZIP: gzip.open,
    Kind.BZIP2: bz2.open,
    Kind.XZ: lzma.open,
}
ARCHIVES = {Kind.ZIP, Kind.TAR}
UNNAMED = "The file"
_DAMAGE = (
    *(OSError, ValueError, OverflowError, zlib.error, lzma.LZMAError),
    *(zipfile.BadZipFile, tarfile.TarError),
)
_MAX_LAYERS = 3
_MAX_FOLDER_DEPTH = 100  # making and removing folders recurses
_MAX_RATIO = 20  # weights hardly compress at all
_IN_MEMORY_BYTES = 2**26
# zipfile expands a whole read of LZMA at once, to as much as 7,000 times its size.
_READ_BYTES = 2**14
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
    except (
        OSError,
        EOFError,
        zlib.error,
        lzma.LZMAError,
        zipfile.BadZipFile,
        tarfile.TarError,
    ) as error:
        raise Error(f"{title} cannot be read: {error}.") from error
    except (ValueError, TypeError) as error:
        raise own_fault(f"reading {title}", error) from error


def is_seekable(file: Any) -> bool:
    return hasattr(file, "seekable") and file.seekable()


@contextmanager
def unpacked(file: IO[bytes], title: str) -> Iterator[IO[bytes]]:
    """A seekable file without compression, checked against its checksums. It may be `file`."""
    with ExitStack() as stack:

        def spooled(source: IO[bytes], allowance: Allowance) -> IO[bytes]:
            target = stack.enter_context(tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES))
            allowance.copy(source, target)
            target.seek(0)
            return target

        if not is_seekable(file):
            file = spooled(file, Allowance(title))
        if identify(peek(file)).kind in COMPRESSIONS:
            allowance = Allowance(title, remaining_bytes(file))
            file = spooled(decompressed(file, title)[0], allowance)
        yield file


def decompressed(file: IO[bytes], title: str) -> tuple[IO[bytes], Kind]:
    """A stream of what a seekable file holds under its compressions, and how that begins."""
    size, kind = remaining_bytes(file), identify(peek(file, TEXT_BYTES)).kind
    for _ in range(_MAX_LAYERS):
        if kind in COMPRESSIONS:
            file = io.BufferedReader(_Layer(file, kind, title, size), TEXT_BYTES)
            kind = identify(file.peek()).kind
    return file, kind


class _Layer(io.RawIOBase):
    """One compression, with its own allowance: a tar's headers are read but never written."""

    def __init__(self, file: IO[bytes], kind: Kind, title: str, size: int) -> None:
        self._file, self._kind, self._title = COMPRESSIONS[kind](file), kind, title
        self._allowance = Allowance(title, size)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        with _explained(self._kind, self._title):
            count = self._file.readinto(buffer)
        self._allowance.spend(count)
        return count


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
    except _DAMAGE as error:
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


def extract(file: IO[bytes], title: str, folder: Path, allowance: Allowance) -> None:
    """Writes the files of a zip or a tar into an empty folder, without macOS's additions.

    It makes no symbolic link, so nothing leads out of the folder. A link to one of the archive's
    own files becomes a second name of that file.
    """
    stream, kind = decompressed(file, title)
    kind, links = Kind.TAR if kind is Kind.TAR else Kind.ZIP, {}
    members = _tar_members(stream) if kind is Kind.TAR else _zip_members(stream)
    with _explained(kind, title), closing(members):
        for stored_name, content in members:
            parts = inside(stored_name).split("/")
            allowance.spend(tarfile.BLOCKSIZE * len(parts))  # even empty files take room
            if len(parts) > _MAX_FOLDER_DEPTH:
                raise Error(f"{title} has folders more than {_MAX_FOLDER_DEPTH} deep. Unpack it.")
            if "__MACOSX" in parts or parts[-1].startswith("._") or not parts[-1]:
                continue
            path = Path(os.sep.join([str(folder), *parts]))  # `/` would obey a drive's letter
            if isinstance(content, str):
                links[path] = Path(f"{folder}/{inside(content)}")
            else:
                allowance.write(content, path)
    with writing(title):
        for path, target in links.items():
            if os.path.isfile(target) and not os.path.exists(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.hardlink_to(target)


class _StrictHeader(tarfile.TarInfo):
    """tarfile takes a damaged header for the archive's end, and would drop the later members."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.InvalidHeaderError as error:  # type: ignore[attr-defined]
            raise tarfile.ReadError(str(error)) from error


def _tar_members(stream: IO[bytes]) -> Generator[tuple[str, IO[bytes] | str], None, None]:
    """Each file's name with its content, and each link's with the name that it leads to."""

    def read(size: int) -> bytes:
        if not (data := stream.read(size)):  # a whole tar says where it ends
            raise EOFError
        return data

    source: Any = SimpleNamespace(read=read)
    with tarfile.open(None, "r|", source, TEXT_BYTES, tarinfo=_StrictHeader) as archive:
        for member in archive:
            if member.issym() or member.islnk():
                start = posixpath.dirname(member.name) if member.issym() else ""
                yield member.name, posixpath.join(start, member.linkname)
            elif member.isfile() and (content := archive.extractfile(member)):
                yield member.name, content
    while stream.read(_READ_BYTES):  # a compression's checksum comes last
        pass


def _zip_members(file: IO[bytes]) -> Generator[tuple[str, IO[bytes] | str], None, None]:
    with zipfile.ZipFile(file) as archive:
        for member in checked_members(archive):
            name = member.orig_filename
            if not member.flag_bits & _UTF8_FLAG:  # macOS and Linux write UTF-8 without it
                name = os.fsdecode(name.encode("cp437"))
            with _open_member(archive, member) as content:  # compares the name with its copy
                if not name.endswith(("/", "\\")):
                    yield name, content


def checked_members(archive: zipfile.ZipFile) -> list[zipfile.ZipInfo]:
    """A zip's directory has no checksum, so damage to it could drop a member unnoticed."""
    members = archive.infolist()
    assert archive.fp is not None
    archive.fp.seek(-_ZIP_END_BYTES - len(archive.comment), os.SEEK_END)
    end = archive.fp.read(_ZIP_END_BYTES)
    count = int.from_bytes(end[10:12], "little")
    if end.startswith(b"PK\x05\x06") and count not in (len(members) % 2**16, 0xFFFF):
        raise zipfile.BadZipFile(f"it should list {count} members, but lists {len(members)}")
    return members


def _open_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Any:
    if member.compress_type != zipfile.ZIP_BZIP2:
        return archive.open(member)
    # zipfile would expand one read of bzip2 to gigabytes. That stream has checksums of its own.
    raw: Any = copy.copy(member)
    raw.compress_type, raw.file_size, raw.CRC = zipfile.ZIP_STORED, member.compress_size, None
    return bz2.open(archive.open(raw))
