"""V2 checkpoints: `PREFIX.index`, and raw bytes in `PREFIX.data-00000-of-00001` and so on."""

import collections
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any, Literal

import numpy as np

from torchtfutil.base.errors import Error
from torchtfutil.compat.formats.checkpoints import messages, slices
from torchtfutil.compat.formats.checkpoints.damage import BinaryFile, Damage, reported
from torchtfutil.compat.formats.checkpoints.reader import STRING, CheckpointReader, TensorInfo
from torchtfutil.compat.formats.checkpoints.table import Table, write_table
from torchtfutil.compat.formats.wire import masked_crc32c, read_varint, varint

_VERSION = 1
_BIG_ENDIAN = 1
_ByteOrder = Literal["little", "big"]
#: Gives a writer one tensor by its name, so that they need not all be in memory.
Fetch = Callable[[str], np.ndarray]


def shard_path(prefix: str, number: int, count: int) -> Path:
    return Path(f"{prefix}.data-{number:05d}-of-{count:05d}")


def is_converted(prefix: str) -> bool:
    """Whether `torchtfutil convert` wrote it."""
    return _header_of(prefix).is_converted


def shard_count(prefix: str) -> int:
    return _header_of(prefix).num_shards


def _header_of(prefix: str) -> Any:
    """It is empty if there is damage, which is left for the reader to report."""
    try:
        return messages.parse("BundleHeader", Table(Path(f"{prefix}.index")).get(b"") or b"")
    except Damage:
        return messages.parse("BundleHeader", b"")


class BundleReader(CheckpointReader):
    format = "TensorFlow V2 checkpoint"

    def __init__(self, prefix: str) -> None:
        super().__init__(prefix)
        index = Path(f"{prefix}.index")
        self._prefix = str(Path(prefix).absolute())  # shards open later, perhaps after a chdir
        self._entries: dict[bytes, Any] = {}
        self._keys: dict[str, bytes] = {}
        self._shards: dict[int, BinaryFile] = {}
        with reported(index):
            self._read_index(dict(Table(index).items()))

    def _read_index(self, table: dict[bytes, memoryview]) -> None:
        self._header = messages.parse("BundleHeader", table.pop(b"", b""))
        if self._header.num_shards < 1:
            raise Damage("has no header, so it is not the index of a checkpoint")
        if self._header.version.min_consumer > _VERSION:
            raise Error(f"{self.path} is in a newer checkpoint format. Upgrade torchtfutil.")
        for key, value in table.items():
            self._entries[key] = entry = messages.parse("BundleEntry", value)
            if not key.startswith(b"\0"):  # which marks a slice
                name = messages.name_of(key)
                self._add(name, messages.info_of(entry, name))
                self._keys[name] = key
        # Entries that shared their bytes could make a small file fill all memory.
        ends: dict[int, int] = collections.defaultdict(int)
        for key, entry in sorted(self._entries.items(), key=lambda item: item[1].offset):
            if entry.size > 0 and entry.offset >= 0:
                if entry.offset < ends[entry.shard_id]:
                    raise Damage(f"places {messages.name_of(key)!r} over another tensor")
                ends[entry.shard_id] = entry.offset + entry.size

    def _read(self, name: str) -> np.ndarray:
        key, info = self._keys[name], self.tensors[name]
        entry = self._entries[key]
        if not entry.slices:
            return self._values(entry, info)
        parts = {}
        for extents in map(slices.extents_of, entry.slices):
            if (part := self._entries.get(slices.slice_key(key, extents))) is None:
                raise Damage("lacks one of its slices")
            self._shard(part).require(part.offset, part.size)
            parts[extents] = part
        if sum(part.size for part in parts.values()) < max(info.size, info.nbytes):
            raise Damage("lacks some of its slices")

        def read(extents: slices.Extents, shape: tuple[int, ...]) -> np.ndarray:
            if messages.info_of(parts[extents], name) != (shape, info.dtype):
                raise Damage("has a slice of the wrong shape or type")
            return self._values(parts[extents], TensorInfo(shape, info.dtype))

        return slices.assemble(info, list(parts), read)

    def checksum(self, name: str) -> int:
        """The masked CRC-32C that the index gives for this tensor."""
        return self._entries[self._keys[name]].crc32c

    def _shard(self, entry: Any) -> BinaryFile:
        number, count = entry.shard_id, self._header.num_shards
        if not 0 <= number < count:
            raise Damage(f"places it in shard {number} of {count}")
        if number not in self._shards:
            self._shards[number] = BinaryFile(shard_path(self._prefix, number, count))
        return self._shards[number]

    def _values(self, entry: Any, info: TensorInfo) -> np.ndarray:
        if entry.size != info.nbytes if info.is_numeric else entry.size < info.size + 4:
            raise Damage(f"gives {entry.size:,} bytes to {info.dtype_name} {list(info.shape)}")
        shard = self._shard(entry)
        data = shard.read(entry.offset, entry.size)
        is_big_endian = self._header.endianness == _BIG_ENDIAN
        checksum: int | None
        if info.is_numeric:
            values, checksum = data.view(np.dtype(info.dtype)), masked_crc32c(data)
            if is_big_endian:
                values.byteswap(inplace=True)
        else:
            values, checksum = _strings(data, info.size, "big" if is_big_endian else "little")
        if checksum != entry.crc32c:
            raise shard.damage("fails its checksum")
        return values.reshape(info.shape)


def _strings(data: np.ndarray, count: int, order: _ByteOrder) -> tuple[np.ndarray, int | None]:
    """The strings and their checksum. `data` is varint lengths, their checksum, then the bytes."""
    values, lengths, position = np.empty(count, STRING), [], 0
    view = data.data
    try:
        for _ in range(count):
            length, position = read_varint(view, position)
            lengths.append(length)
    except ValueError:
        return values, None
    if position + 4 + sum(lengths) != len(data):
        return values, None
    checksum = masked_crc32c(_fixed_width(lengths, order), data[position:])
    position += 4
    for index, length in enumerate(lengths):
        values[index] = bytes(view[position : position + length])
        position += length
    return values, checksum


def _fixed_width(lengths: list[int], order: _ByteOrder = "little") -> bytes:
    """Checksums take the lengths in this form, not as they are stored."""
    return b"".join(each.to_bytes(4 if each < 2**32 else 8, order) for each in lengths)


def raw_bytes(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def write_bundle(
    data: IO[bytes],
    index: IO[bytes],
    tensors: Mapping[str, TensorInfo],
    fetch: Fetch,
    converted: bool,
) -> None:
    """One shard. Only one tensor is in memory at a time."""
    header = messages.new("BundleHeader", num_shards=1, version={"producer": _VERSION})
    if converted:
        header.is_converted = True
    items = [(b"", header.SerializeToString())]
    for name, info in tensors.items():
        assert info.dtype is not None
        offset = data.tell()
        checksum = _write_values(data, fetch(name))
        entry = messages.new(
            "BundleEntry",
            dtype=messages.DTYPE_CODES[info.dtype],
            shape={"dim": [{"size": size} for size in info.shape]},
            offset=offset,
            size=data.tell() - offset,
            crc32c=checksum,
        )
        items.append((name.encode(), entry.SerializeToString()))
    write_table(index, items)


def _write_values(file: IO[bytes], array: np.ndarray) -> int:
    if array.dtype != STRING:
        data = raw_bytes(array)
        file.write(data.data)
        return masked_crc32c(data)
    strings = list(array.flat)
    lengths = list(map(len, strings))
    fixed = _fixed_width(lengths)
    rest = [masked_crc32c(fixed).to_bytes(4, "little"), *strings]
    file.writelines([*map(varint, lengths), *rest])
    return masked_crc32c(fixed, *rest)
