"""V1 checkpoints: tables that hold the values themselves, in one file or several shards."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from torchtfutil.compat.formats.checkpoints import messages, slices
from torchtfutil.compat.formats.checkpoints.damage import Damage, reported
from torchtfutil.compat.formats.checkpoints.reader import CheckpointReader, TensorInfo
from torchtfutil.compat.formats.checkpoints.table import MAX_CACHED, MAX_EXPANSION, Table
from torchtfutil.compat.formats.wire import field_span

# The types whose values are stored as raw bytes, with the numbers of their fields.
_PACKED = {"float32": 5, "float64": 6, "complex64": 9, "complex128": 12}


class V1Reader(CheckpointReader):
    format = "TensorFlow V1 checkpoint"

    def __init__(self, title: str, files: Sequence[Path]) -> None:
        super().__init__(title)
        self._slices: dict[str, dict[slices.Extents, tuple[Table, bytes]]] = {}
        self._capacity = 0
        for path in files:
            with reported(path):
                self._add_shard(Table(path))
        self.tensors = dict(sorted(self.tensors.items()))

    def _add_shard(self, table: Table) -> None:
        header = messages.parse("SavedSlices", table.get(b"") or b"")
        if not header.HasField("contents"):
            raise Damage(
                "lists no tensors. If it is the index of a V2 checkpoint, its name must end in "
                ".index"
            )
        self._capacity += MAX_EXPANSION * table.file.size
        for tensor in header.contents.tensors:
            name = messages.name_of(tensor.name)
            info = messages.info_of(tensor, name)
            if self.tensors.setdefault(name, info) != info:
                raise Damage(f"gives {name!r} another shape or type than it had before")
            places = self._slices.setdefault(name, {})
            for extents in map(slices.extents_of, tensor.slices):
                if extents in places:
                    raise Damage(f"repeats a slice of {name!r}")
                places[extents] = table, tensor.name

    def _read(self, name: str) -> np.ndarray:
        info, places = self.tensors[name], self._slices[name]
        if info.size > self._capacity:
            raise Damage(f"is too small for the shape {list(info.shape)}")

        def read(extents: slices.Extents, shape: tuple[int, ...]) -> np.ndarray:
            table, key = places[extents]
            if (stored := table.get(slices.slice_key(key, extents))) is None:
                raise Damage("lacks its values", table.file.path)
            if (array := _in_place(stored, info, shape)) is not None:
                return array
            values = messages.parse("SavedSlices", stored).data.values
            del stored  # as large as the tensor
            try:
                return _decoded(values, info).reshape(shape)
            except (ValueError, OverflowError) as error:
                problem = f"has values that are not {info.dtype_name} {list(shape)}"
                raise Damage(problem, table.file.path) from error

        return slices.assemble(info, list(places), read)


def _in_place(stored: memoryview, info: TensorInfo, shape: tuple[int, ...]) -> np.ndarray | None:
    """A large tensor of floats as a view of `stored`, to save a copy. `None` for any other."""
    if len(stored) <= MAX_CACHED or stored.readonly or info.dtype_name not in _PACKED:
        return None
    span = field_span(stored, (2, 3, _PACKED[info.dtype_name]))  # data.values.float32
    dtype = np.dtype(info.dtype_name)
    size = math.prod(shape) * dtype.itemsize
    if span is None or span.stop - span.start != size:
        return None
    address = np.frombuffer(stored, np.uint8).ctypes.data + span.start
    start = span.start - address % dtype.alignment
    if start < 0:
        return None
    stored[start : start + size] = stored[span]  # aligned, or torch would need a copy
    return np.frombuffer(stored[start : start + size], dtype).reshape(shape)


def _decoded(values: Any, info: TensorInfo) -> np.ndarray:
    name = info.dtype_name
    if name in _PACKED:
        return np.frombuffer(bytearray().join(getattr(values, name)), info.dtype)
    if name in ("float16", "bfloat16"):
        return np.fromiter(values.float16, np.uint16).view(name)
    return np.fromiter(getattr(values, name, values.int32), info.dtype)  # int8 has no own field
