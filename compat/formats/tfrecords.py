"""TFRecord files, which mostly hold `tf.train.Example` messages."""

import io
import itertools
import os
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from google.protobuf import message

from torchtfutil.base.errors import Error
from torchtfutil.compat.formats.wire import masked_crc32c

_HEADER = struct.Struct("<QI")  # a record's length, and the checksum of that length
_FOOTER = struct.Struct("<I")  # the checksum of its data
#: zlib's setting for each of TensorFlow's kinds of compression.
WINDOW_BITS = {"": 0, "ZLIB": zlib.MAX_WBITS, "GZIP": 16 + zlib.MAX_WBITS}


class DamagedRecord(Error):
    pass


class RecordFile:
    """Indexes the records by their headers, and reads one at a time."""

    def __init__(self, path: Path, limit: int | None = None) -> None:
        self.path = path
        self._spans: list[tuple[int, int]] = []
        with path.open("rb", buffering=0) as file:
            position, size = 0, os.fstat(file.fileno()).st_size
            while position < size and len(self) != limit:
                file.seek(position)
                length = _length(file.read(_HEADER.size), path, len(self))
                start = position + _HEADER.size
                position = start + length + _FOOTER.size
                if position > size:
                    raise _damage(path, len(self), "is cut off")
                self._spans.append((start, length))

    def __len__(self) -> int:
        return len(self._spans)

    def features(self, index: int) -> dict[str, list[Any]]:
        """The bytes or integers of each feature of one example."""
        start, length = self._spans[index]
        with self.path.open("rb") as file:
            file.seek(start)
            data = _checked_data(file, length, self.path, index)
        from torchtfutil.compat.formats.example_messages import CLASSES  # slow to import

        try:
            entries = CLASSES["Example"].FromString(data).features.feature
        except message.DecodeError as error:
            raise _damage(self.path, index, "is not a tf.train.Example") from error
        return {key: [*x.bytes_list.value, *x.int64_list.value] for key, x in entries.items()}


@contextmanager
def opened(path: str | bytes | Path, compression: str) -> Iterator[IO[bytes]]:
    """Any file's content. `compression` is a key of `WINDOW_BITS`."""
    with open(path, "rb") as stored:
        try:
            yield io.BufferedReader(_Inflated(stored, compression)) if compression else stored
        except zlib.error as error:
            message = f"{os.fsdecode(path)} is damaged, or not compressed with {compression}."
            raise DamagedRecord(message) from error


def read_records(path: str | Path, compression: str = "") -> Iterator[bytes]:
    with opened(path, compression) as file:
        for index in itertools.count():
            if not (header := file.read(_HEADER.size)):
                return
            yield _checked_data(file, _length(header, path, index), path, index)


def framed(data: bytes) -> bytes:
    """A record as a file holds it."""
    header = _HEADER.pack(len(data), masked_crc32c(len(data).to_bytes(8, "little")))
    return b"".join([header, data, _FOOTER.pack(masked_crc32c(data))])


def _length(header: bytes, path: str | Path, index: int) -> int:
    if len(header) < _HEADER.size:
        raise _damage(path, index, "is cut off")
    length, checksum = _HEADER.unpack(header)
    if checksum != masked_crc32c(header[:8]):
        raise _damage(path, index, "has a damaged header, or is compressed")
    return length


def _checked_data(file: IO[bytes], length: int, path: str | Path, index: int) -> bytes:
    data, footer = file.read(length), file.read(_FOOTER.size)
    if footer != _FOOTER.pack(masked_crc32c(data)):
        is_cut = len(footer) < _FOOTER.size
        raise _damage(path, index, "is cut off" if is_cut else "fails its checksum")
    return data


def _damage(path: str | Path, index: int, problem: str) -> Error:
    return DamagedRecord(f"Record {index} of {path} {problem}. Copy or make the file again.")


class _Inflated(io.RawIOBase):
    """The content of compressed streams that follow each other. The last may still be open."""

    def __init__(self, file: IO[bytes], compression: str) -> None:
        self._file, self._bits = file, WINDOW_BITS[compression]
        self._stream = zlib.decompressobj(self._bits)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            packed = self._stream.unconsumed_tail
            if self._stream.eof:
                packed, self._stream = self._stream.unused_data, zlib.decompressobj(self._bits)
            packed = packed or self._file.read(2**16)
            if (data := self._stream.decompress(packed, len(buffer))) or not packed:
                buffer[: len(data)] = data
                return len(data)
