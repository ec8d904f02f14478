"""Getting at the bytes inside compressed files, zip archives and pipes."""

import bz2
import copy
import gzip
import lzma
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any

from rich.filesize import decimal

from torchtfutil.base.errors import Error, listing
from torchtfutil.base.limits import limits
from torchtfutil.compat.formats.file_kinds import HEAD_BYTES, Kind, identify, peek, remaining_bytes
from torchtfutil.compat.formats.pickles.extent import free_expansion

_COMPRESSIONS: dict[Kind, Callable[[Any], Any]] = {
    Kind.GZIP: gzip.open,
    Kind.BZIP2: bz2.open,
    Kind.XZ: lzma.open,
}
PACKED = {Kind.ZIP, *_COMPRESSIONS}
_DAMAGE = (OSError, ValueError, OverflowError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)
_MAX_LAYERS = 3
_MAX_MEMBERS_TRIED = 200
_MAX_RATIO = 20  # weights hardly compress at all
_IN_MEMORY_BYTES = 2**26
# zipfile expands a whole read of LZMA at once, to as much as 7,000 times its size.
_READ_BYTES = 2**14


@contextmanager
def unpacked(file: IO[bytes], title: str) -> Iterator[IO[bytes]]:
    """A seekable file of what `file` wraps, checked against its checksums; or `file` itself."""
    with ExitStack() as stack:

        def spooled(source: IO[bytes], most: int) -> IO[bytes]:
            target = stack.enter_context(tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES))
            _copy(source, target, most, title)
            return target

        if not (hasattr(file, "seekable") and file.seekable()):
            file = spooled(file, limits.decompressed_bytes)
        most = None
        for layer in range(_MAX_LAYERS):
            kind = identify(peek(file)).kind
            if kind not in (_COMPRESSIONS if layer else PACKED):
                break
            if most is None:
                by_size = free_expansion() + _MAX_RATIO * remaining_bytes(file)
                most = min(limits.decompressed_bytes, by_size)
            with _explained(kind.name.lower(), title):
                inner = _member(file, title) if kind is Kind.ZIP else _COMPRESSIONS[kind](file)
                file = spooled(stack.enter_context(inner), most)
        yield file


def _copy(source: IO[bytes], target: IO[bytes], most: int, title: str) -> None:
    size = 0
    while part := source.read(_READ_BYTES):
        if (size := size + len(part)) > most:
            raise Error(
                f"{title} unpacks to more than {decimal(most)}, which is too much for a network "
                "in a file of its size, so it was not opened. If you trust it, unpack it first, or "
                "raise torchtfutil.limits.decompressed_bytes."
            )
        try:
            target.write(part)
        except OSError as error:
            raise Error(
                f"Cannot unpack {title} into {tempfile.gettempdir()}: {error.strerror}. Make room "
                "there, or set TMPDIR."
            ) from error
    target.seek(0)


@contextmanager
def _explained(kind: str, title: str) -> Iterator[None]:
    try:
        yield
    except EOFError as error:
        raise Error(
            f"{title} is a {kind} file that is cut off. The download or copy probably stopped "
            "early; get it again."
        ) from error
    except _DAMAGE as error:
        raise Error(
            f"{title} is a damaged or cut-off {kind} file ({str(error)[:200]}). Get it again."
        ) from error
    except (RuntimeError, MemoryError) as error:  # a password, or a method that Python lacks
        raise Error(
            f"{title} is a {kind} file that cannot be unpacked here ({str(error)[:200]}). Unpack "
            "it first."
        ) from error


def _member(file: IO[bytes], title: str) -> IO[bytes]:
    """The one pickle or saved file in a zip archive, whatever lies beside it."""
    if (identity := identify(file)).is_usable:  # a format of its own, such as .npz
        raise Error(f"{title} {identity.complaint('a network')}")
    archive = zipfile.ZipFile(file)
    members = [m for m in archive.infolist() if m.file_size and "__MACOSX/" not in m.filename]
    found = members
    if 1 < len(members) <= _MAX_MEMBERS_TRIED:
        found = [each for each in members if _may_hold_networks(archive, each)]
    if len(found) != 1:
        names = listing(f"{each.filename!r:.60}" for each in found or members) or "nothing"
        count = "no pickle" if not found else "several files"
        raise Error(
            f"{title} is a zip archive with {count} in it: it holds {names}. Unpack it, and pass "
            "the network's own file."
        )
    return _open_member(archive, found[0])


def _may_hold_networks(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bool:
    with _open_member(archive, member) as file:
        kind = identify(file.read(HEAD_BYTES)).kind
    return kind in (Kind.PICKLE, Kind.SAFETENSORS, *_COMPRESSIONS)


def _open_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Any:
    if member.compress_type != zipfile.ZIP_BZIP2:
        return archive.open(member)
    # zipfile would expand one read of bzip2 to gigabytes. That stream has checksums of its own.
    raw: Any = copy.copy(member)
    raw.compress_type, raw.file_size, raw.CRC = zipfile.ZIP_STORED, member.compress_size, None
    return bz2.open(archive.open(raw))
