"""Getting at the bytes inside compressed files, zip archives and pipes."""

import bz2
import copy
import gzip
import lzma
import os
import re
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any

from rich.filesize import decimal

from torchtfutil.base.errors import Error, listing
from torchtfutil.base.limits import limits
from torchtfutil.compat.formats.pickles.extent import free_expansion
from torchtfutil.storage import file_kinds
from torchtfutil.storage.file_kinds import peek

_COMPRESSIONS: dict[str, tuple[bytes, Callable[[Any], Any]]] = {
    "gzip": (rb"\x1f\x8b", gzip.open),
    "bzip2": (rb"BZh[1-9]", bz2.open),
    "xz": (rb"\xfd7zXZ\x00", lzma.open),
}
_ZIP_MARKS = (b"PK\x03\x04", b"PK\x05\x06")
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
            head = peek(file)
            is_zip = layer == 0 and head.startswith(_ZIP_MARKS)
            if not (kind := "zip" if is_zip else _compression(head)):
                break
            if most is None:
                by_size = free_expansion() + _MAX_RATIO * remaining_bytes(file)
                most = min(limits.decompressed_bytes, by_size)
            with _explained(kind, title):
                inner = _member(file, title) if is_zip else _COMPRESSIONS[kind][1](file)
                file = spooled(stack.enter_context(inner), most)
        yield file


def is_packed(head: bytes) -> bool:
    return head.startswith(_ZIP_MARKS) or _compression(head) is not None


def remaining_bytes(file: IO[bytes]) -> int:
    start = file.tell()
    file.seek(0, os.SEEK_END)
    end = file.tell()
    file.seek(start)
    return end - start


def _compression(head: bytes) -> str | None:
    if file_kinds.is_safetensors(head):  # its first bytes are a length, and can be anything
        return None
    return next((kind for kind, (mark, _) in _COMPRESSIONS.items() if re.match(mark, head)), None)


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
    archive = zipfile.ZipFile(file)
    members = [m for m in archive.infolist() if m.file_size and "__MACOSX/" not in m.filename]
    if description := file_kinds.describe_archive([each.filename for each in members]):
        raise Error(f"{title} {description}")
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
        head = file.read(file_kinds.HEAD_BYTES)
    is_plain = file_kinds.is_pickle(head) or file_kinds.is_safetensors(head)
    return is_plain or _compression(head) is not None


def _open_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Any:
    if member.compress_type != zipfile.ZIP_BZIP2:
        return archive.open(member)
    # zipfile would expand one read of bzip2 to gigabytes. That stream has checksums of its own.
    raw: Any = copy.copy(member)
    raw.compress_type, raw.file_size, raw.CRC = zipfile.ZIP_STORED, member.compress_size, None
    return bz2.open(archive.open(raw))
