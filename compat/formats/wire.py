"""What TensorFlow's binary files share: checksums, varints and protocol buffers."""

from collections.abc import Mapping, Sequence
from typing import Any

import google_crc32c


def masked_crc32c(*parts: Any) -> int:
    """Of bytes or contiguous arrays. TensorFlow rotates and offsets each checksum it stores."""
    crc = 0
    for part in parts:
        crc = google_crc32c.extend(crc, part)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def varint(number: int) -> bytes:
    encoded = bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)


def read_varint(data: bytes | memoryview, position: int) -> tuple[int, int]:
    """The number and the position after it. Raises ValueError if it does not end."""
    number = shift = 0
    while position < len(data) and shift < 64:
        byte = data[position]
        number |= (byte & 0x7F) << shift
        position, shift = position + 1, shift + 7
        if byte < 0x80:
            return number, position
    raise ValueError("a number does not end")


def field_span(data: memoryview, numbers: Sequence[int]) -> slice | None:
    """Where a nested field of bytes lies, found without the copy that parsing makes.

    None unless each of `numbers` occurs once, and all their neighbours are bytes or varints.
    """
    span = slice(0, len(data))
    for number in numbers:
        found: list[slice] = []
        position = span.start
        while position < span.stop and len(found) < 2:
            try:
                tag, position = read_varint(data, position)
                value, position = read_varint(data, position)
            except ValueError:
                return None
            if tag & 7 not in (0, 2):
                return None
            if tag == number << 3 | 2:
                found.append(slice(position, position + value))
            position += value if tag & 7 == 2 else 0
        if len(found) != 1 or position != span.stop:
            return None
        (span,) = found
    return span


def message_classes(
    package: str, layout: Mapping[str, Sequence[str]], syntax: str = "proto2"
) -> dict[str, Any]:
    """Classes for messages whose fields are given as in `repeated int64 value 1`.

    A `map` field has text as keys, and `oneof` fields form the group `kind`. In proto2, `HasField`
    tells an absent number from zero.
    """
    from google.protobuf import descriptor_pb2, message_factory  # slow to import

    Field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(
        name=f"{package}.proto", package=package, syntax=syntax
    )

    def add(described: Any, number: str, name: str, kind: str, form: str = "") -> None:
        label = Field.LABEL_REPEATED if form in ("repeated", "map") else Field.LABEL_OPTIONAL
        added = described.field.add(name=name, number=int(number), label=label)
        if form == "map":
            added.type_name = f"{name.title().replace('_', '')}Entry"
            entry = described.nested_type.add(name=added.type_name, options={"map_entry": True})
            add(entry, "1", "key", "string")
            add(entry, "2", "value", kind)
        elif kind in layout:
            added.type_name = kind
        else:
            added.type = getattr(Field, f"TYPE_{kind.upper()}")
        if form == "oneof":
            added.oneof_index = 0
            if not described.oneof_decl:
                described.oneof_decl.add(name="kind")

    for name, fields in layout.items():
        described = file.message_type.add(name=name)
        for field in fields:
            add(described, *field.split()[::-1])
    classes = message_factory.GetMessages([file])
    return {name: classes[f"{package}.{name}"] for name in layout}
