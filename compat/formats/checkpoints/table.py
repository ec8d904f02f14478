"""LevelDB's sorted tables, in which V1 checkpoints and the indexes of V2 ones are stored.

A table is data blocks, an index block that locates them, and a footer that locates the index.
"""

import bisect
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

from torchtfutil.compat.formats.checkpoints.damage import BinaryFile, Damage
from torchtfutil.compat.formats.file_kinds import TABLE_MARK
from torchtfutil.compat.formats.wire import masked_crc32c, read_varint, varint

_FOOTER_SIZE, _TRAILER_SIZE = 48, 5
_RAW, _SNAPPY = 0, 1
_BLOCK_SIZE = 1 << 18
#: A longer value is read afresh each time, so its memory is the caller's to keep or change.
MAX_CACHED = 4 * _BLOCK_SIZE
#: Snappy's densest element spends 3 bytes on 64.
MAX_EXPANSION = 22
# Keys repeat a prefix of the one before, but TensorFlow starts afresh at every 16th.
_MAX_KEY_EXPANSION = 64

Block = dict[bytes, memoryview]


class Table:
    def __init__(self, path: Path) -> None:
        self.file = BinaryFile(path)
        size = self.file.size
        footer = self.file.read(max(0, size - _FOOTER_SIZE), min(size, _FOOTER_SIZE)).tobytes()
        if size < _FOOTER_SIZE or not footer.endswith(TABLE_MARK):
            raise self.file.damage(f"({size:,} bytes) is cut off, or is no part of a checkpoint")
        try:
            _, _, after_metaindex = _handle(footer, 0)
            offset, length, _ = _handle(footer, after_metaindex)
            index = self._block(offset, length)
            self._spans = [_handle(value, 0)[:2] for value in index.values()]
        except ValueError as error:
            raise Damage(f"has a damaged table ({error})", path) from error
        self._last_keys = list(index)  # each is at or after its block's last key
        end = 0
        for offset, length in self._spans:
            if offset < end:
                raise Damage("has a damaged table (its blocks overlap)", path)
            end = offset + length
        self._cached: tuple[int, Block] = -1, {}

    def items(self) -> Iterator[tuple[bytes, memoryview]]:
        for span in self._spans:
            yield from self._block(*span).items()

    def get(self, key: bytes) -> memoryview | None:
        number = bisect.bisect_left(self._last_keys, key)
        if number == len(self._spans):
            return None
        cached_number, block = self._cached
        if number != cached_number:
            block = self._block(*self._spans[number])
            if sum(map(len, block.values())) <= MAX_CACHED:
                self._cached = number, block
        return block.get(key)

    def _block(self, offset: int, length: int) -> Block:
        stored = self.file.read(offset, length + _TRAILER_SIZE)
        if masked_crc32c(stored[:-4]) != int.from_bytes(stored[-4:].tobytes(), "little"):
            raise Damage(f"fails the checksum of its block at byte {offset:,}", self.file.path)
        try:
            return _entries(_expanded(stored.data[:length], int(stored[length])))
        except ValueError as error:
            problem = f"has a damaged block at byte {offset:,} ({error})"
            raise Damage(problem, self.file.path) from error


def _handle(data: bytes | memoryview, position: int) -> tuple[int, int, int]:
    offset, position = read_varint(data, position)
    length, position = read_varint(data, position)
    return offset, length, position


def _expanded(stored: memoryview, compression: int) -> memoryview:
    if compression == _RAW:
        return stored
    if compression != _SNAPPY:
        raise ValueError(f"compression {compression} is unknown")
    if read_varint(stored, 0)[0] > MAX_EXPANSION * len(stored):
        raise ValueError("it claims more bytes than it can hold")
    import cramjam  # most checkpoints do without

    try:
        return memoryview(cramjam.snappy.decompress_raw(stored))
    except cramjam.DecompressionError as error:
        raise ValueError(str(error)) from error


def _entries(block: memoryview) -> Block:
    end = len(block) - 4 * (int.from_bytes(block[-4:], "little") + 1)  # restart points follow
    if end < 0:
        raise ValueError("it is too short")
    entries: Block = {}
    key, position, budget = b"", 0, _MAX_KEY_EXPANSION * len(block)
    while position < end:
        shared, position = read_varint(block, position)
        added, position = read_varint(block, position)
        length, position = read_varint(block, position)
        start, budget = position + added, budget - shared
        if shared > len(key) or start + length > end or budget < 0:
            raise ValueError("an entry does not fit")
        previous, key = key, key[:shared] + block[position:start]
        if entries and key <= previous:
            raise ValueError("its keys are out of order")
        position = start + length
        entries[key] = block[start:position]
    return entries


def write_table(file: IO[bytes], items: Iterable[tuple[bytes, bytes]]) -> None:
    """Uncompressed, as TensorFlow writes a bundle's index."""
    index, pending, size = [], [], 0
    for key, value in sorted(items):
        pending.append((key, value))
        size += len(key) + len(value)
        if size >= _BLOCK_SIZE:
            index.append((key, _write_block(file, pending)))
            pending, size = [], 0
    if pending:
        index.append((pending[-1][0], _write_block(file, pending)))
    handles = _write_block(file, []) + _write_block(file, index)
    file.write(handles.ljust(_FOOTER_SIZE - len(TABLE_MARK), b"\0") + TABLE_MARK)


def _write_block(file: IO[bytes], items: list[tuple[bytes, bytes]]) -> bytes:
    """Returns the block's handle. Every key is whole, so each is a restart point."""
    block, restarts = bytearray(), []
    for key, value in items:
        restarts.append(len(block))
        block += varint(0) + varint(len(key)) + varint(len(value)) + key + value
    restarts = restarts or [0]
    block += b"".join(number.to_bytes(4, "little") for number in [*restarts, len(restarts)])
    handle, stored = varint(file.tell()) + varint(len(block)), bytes(block) + bytes([_RAW])
    file.write(stored + masked_crc32c(stored).to_bytes(4, "little"))
    return handle
