"""Reading TFRecord files of `tf.train.Example` messages."""

import functools
import os
import struct
from pathlib import Path
from typing import Any

import google_crc32c
from google.protobuf import descriptor_pb2, message, message_factory

from torchtfutil.errors import Error

_HEADER = struct.Struct("<QI")  # a record's length, and the checksum of that length
_FOOTER = struct.Struct("<I")  # the checksum of its data


def masked_crc32c(data: bytes) -> int:
    """TensorFlow rotates and offsets each checksum that it stores."""
    crc = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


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
    Field = descriptor_pb2.FieldDescriptorProto
    one, many = Field.LABEL_OPTIONAL, Field.LABEL_REPEATED
    layout: dict[str, list[tuple[str, int, Any, Any]]] = {
        "BytesList": [("value", 1, many, Field.TYPE_BYTES)],
        "Int64List": [("value", 1, many, Field.TYPE_INT64)],
        "Feature": [("bytes_list", 1, one, "BytesList"), ("int64_list", 3, one, "Int64List")],
        "Entry": [("key", 1, one, Field.TYPE_STRING), ("value", 2, one, "Feature")],
        "Features": [("feature", 1, many, "Entry")],
        "Example": [("features", 1, one, "Features")],
    }
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for name, fields in layout.items():
        described = file.message_type.add(name=name)
        for field, number, label, kind in fields:
            typed: Any = {"type_name": kind} if isinstance(kind, str) else {"type": kind}
            described.field.add(name=field, number=number, label=label, **typed)
    return message_factory.GetMessages([file])["Example"]
