"""Partitioned variables: the keys of their slices, and putting those together."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from torchtfutil.compat.formats.checkpoints.damage import Damage
from torchtfutil.compat.formats.checkpoints.reader import TensorInfo

_WHOLE = -1  # the length of a slice that spans its dimension

#: A start and a length for each dimension.
Extents = tuple[tuple[int, int], ...]


def extents_of(message: Any) -> Extents:
    return tuple(
        (each.start, each.length if each.HasField("length") else _WHOLE) for each in message.extent
    )


def slice_key(name: bytes, extents: Extents) -> bytes:
    """In TensorFlow's ordered code: zero, the name, the rank, then each start and length."""
    escapes = {0x00: b"\x00\xff", 0xFF: b"\xff\x00"}
    text = b"".join(escapes.get(byte) or bytes([byte]) for byte in name) + b"\x00\x01"
    numbers = b"".join(_signed(number) for extent in extents for number in extent)
    return _unsigned(0) + text + _unsigned(len(extents)) + numbers


def _unsigned(number: int) -> bytes:
    size = (number.bit_length() + 7) // 8
    return bytes([size]) + number.to_bytes(size, "big")


def _signed(number: int) -> bytes:
    """Two's complement, with as many leading bits flipped as there are bytes."""
    size = (~number if number < 0 else number).bit_length() // 7 + 1
    return (number % 256**size ^ (2**size - 1) << 7 * size).to_bytes(size, "big")


def assemble(
    info: TensorInfo,
    slices: Sequence[Extents],
    read: Callable[[Extents, tuple[int, ...]], np.ndarray],
) -> np.ndarray:
    """The whole tensor. `read` gives one slice, from its extents and its shape."""
    regions = [_region(extents, info.shape) for extents in slices]
    shapes = [tuple(each.stop - each.start for each in region) for region in regions]
    if sum(map(math.prod, shapes)) != info.size or _overlap(regions):
        raise Damage("lacks some of its slices, or has slices that overlap")
    if len(slices) == 1:
        return read(slices[0], shapes[0]).reshape(info.shape)
    whole = np.empty(info.shape, info.dtype)
    for extents, region, shape in zip(slices, regions, shapes, strict=True):
        whole[region] = read(extents, shape)
    return whole


def _region(extents: Extents, shape: tuple[int, ...]) -> tuple[slice, ...]:
    if len(extents) != len(shape):
        raise Damage("has a slice of another rank than its tensor")
    region = []
    for (start, length), size in zip(extents, shape, strict=True):
        stop = size if length == _WHOLE else start + length
        if not 0 <= start <= stop <= size:
            raise Damage("has a slice that lies outside its tensor")
        region.append(slice(start, stop))
    return tuple(region)


def _overlap(regions: Sequence[tuple[slice, ...]]) -> bool:
    starts = np.array([[each.start for each in region] for region in regions])
    stops = np.array([[each.stop for each in region] for region in regions])
    return any(
        (np.maximum(starts[:i], starts[i]) < np.minimum(stops[:i], stops[i])).all(axis=1).any()
        for i in range(1, len(regions))
    )
