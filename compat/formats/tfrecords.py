"""Reading TFRecord files of `tf.train.Example` messages."""

import functools
import os
import struct
from pathlib import Path
from typing import Any

from google.protobuf import message

from torchtfutil.base.errors import Error
from torchtfutil.compat.formats.wire import masked_crc32c, message_classes

_HEADER = struct.Struct("<QI")  # a record's length, and the checksum of that length
_FOOTER = struct.Struct("<I")  # the checksum of its data


class RecordFile:
    """Indexes the records by their headers, and reads one at a time."""

    def __init__(self, path: Path, limit: int | None = None) -> None:
        self.path = path
        self._spans: list[tuple[int, int]] = []
        with path.open("rb", buffering=0) as file:
            position, size = 0, os.fstat(file.fileno()).st_size
            while position < size and len(self) != limit:
                file.seek(position)
                header = file.read(_HEADER.size)
                length, checksum = _HEADER.unpack(header.ljust(_HEADER.size))
                if len(header) == _HEADER.size and checksum != masked_crc32c(header[:8]):
                    raise self._damage(len(self), "has a damaged header, or is compressed")
                start = position + _HEADER.size
                position = start + length + _FOOTER.size
                if position > size:
                    raise self._damage(len(self), "is cut off")
                self._spans.append((start, length))

    def __len__(self) -> int:
        return len(self._spans)

    def features(self, index: int) -> dict[str, list[Any]]:
        """The bytes or integers of each feature of one example."""
        start, length = self._spans[index]
        with self.path.open("rb") as file:
            file.seek(start)
            data, footer = file.read(length), file.read(_FOOTER.size)
        if footer != _FOOTER.pack(masked_crc32c(data)):
            raise self._damage(index, "fails its checksum")
        try:
            entries = _example_class().FromString(data).features.feature
        except message.DecodeError as error:
            raise self._damage(index, "is not a tf.train.Example") from error
        return {
            entry.key: [*entry.value.bytes_list.value, *entry.value.int64_list.value]
            for entry in entries
        }

    def _damage(self, index: int, problem: str) -> Error:
        return Error(f"Record {index} of {self.path} {problem}. Copy or make the file again.")


@functools.cache
def _example_class() -> Any:
    """The part of tensorflow/core/example/example.proto that holds bytes and integers."""
    layout = {
        "BytesList": ["repeated bytes value 1"],
        "Int64List": ["repeated int64 value 1"],
        "Feature": ["BytesList bytes_list 1", "Int64List int64_list 3"],
        "Entry": ["string key 1", "Feature value 2"],
        "Features": ["repeated Entry feature 1"],
        "Example": ["Features features 1"],
    }
    return message_classes("example", layout)["Example"]
