"""NumPy's .npz archives, and .npy files that hold a pickled dict of arrays."""

import io
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from torchtfutil.base.errors import Error
from torchtfutil.base.names import without_output_index
from torchtfutil.compat.formats.archives import checked_members
from torchtfutil.compat.formats.checkpoints.bundle import Fetch, raw_bytes
from torchtfutil.compat.formats.checkpoints.damage import (
    Damage,
    checked_shape,
    reported,
)
from torchtfutil.compat.formats.checkpoints.messages import DTYPE_CODES
from torchtfutil.compat.formats.checkpoints.reader import STRING, CheckpointReader, TensorInfo
from torchtfutil.compat.formats.file_kinds import is_array_member
from torchtfutil.compat.formats.pickles.unpickler import read_pickle

_CHUNK = 1 << 20
_MAX_EXPANSION = 1032  # of deflate
_MAX_PICKLED_VALUES = 1_000_000
# What zipfile and NumPy raise for a damaged file.
_FAULTS = (
    *(zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, OverflowError),
    *(ValueError, TypeError, SyntaxError, tokenize.TokenError),
)


@contextmanager
def _as_damage() -> Iterator[None]:
    """Wrap only calls of zipfile and NumPy in this, or our own bugs would be blamed on the file."""
    try:
        yield
    except _FAULTS as error:
        problem = "fails its checksum" if "CRC" in str(error) else "is damaged or cut off"
        raise Damage(f"{problem} ({str(error)[:200]})") from error


def canonical(array: np.ndarray) -> np.ndarray | None:
    """In native byte order, with text as `bytes` objects. `None` if no checkpoint can hold it."""
    if array.dtype.kind not in "SUOT":
        native = array.astype(array.dtype.newbyteorder("="), copy=False)
        return native if native.dtype in DTYPE_CODES else None
    items = array.reshape(-1).tolist()
    if not all(isinstance(item, str | bytes) for item in items):
        return None
    encoded = (x.encode(errors="surrogatepass") if isinstance(x, str) else bytes(x) for x in items)
    return np.fromiter(encoded, STRING, len(items)).reshape(array.shape)


def named_arrays(content: Any, name: str = "") -> Iterator[tuple[str, np.ndarray]]:
    """The arrays, numbers and texts in nested containers, named by the keys that lead to them."""
    pending, visited = [(name, content)], 0
    while pending:
        name, value = pending.pop()
        if (visited := visited + 1) > _MAX_PICKLED_VALUES:  # shared lists can nest exponentially
            raise Damage(f"holds more than {_MAX_PICKLED_VALUES:,} values")
        if isinstance(value, np.ndarray | np.generic | int | float | complex | str | bytes):
            if (array := canonical(np.asarray(value))) is not None:
                yield name, array
            elif isinstance(value, np.ndarray) and value.dtype == object:
                pending.append((name, value.tolist()))
        elif isinstance(value, dict | list | tuple):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            for key, each in reversed(list(items)):
                text = key.decode("latin-1") if isinstance(key, bytes) else str(key)
                pending.append((f"{name}/{text}" if name else text, each))


class MemoryReader(CheckpointReader):
    """For formats without an index, which are read whole."""

    def __init__(self, path: str, format: str, arrays: Any) -> None:
        super().__init__(path)
        self.format = format
        self._arrays: dict[str, np.ndarray] = {}
        with reported(path):
            self._hold(arrays)

    def _hold(self, arrays: Any) -> None:
        for stored_name, array in arrays:
            name = without_output_index(stored_name)
            self._add(name, TensorInfo(array.shape, array.dtype))
            self._arrays[name] = array

    def _read(self, name: str) -> np.ndarray:
        return self._arrays[name].copy()


def read_npy(path: Path) -> CheckpointReader:
    """A lone array takes the file's name."""
    with path.open("rb") as file:
        header = _Header(file, path.stat().st_size, path.stem)
        if header.is_pickled:
            content = read_pickle(file, str(path), trust=False)
        else:
            content = header.array(file)
    arrays = [(name or path.stem, array) for name, array in named_arrays(content)]
    return MemoryReader(str(path), "NumPy .npy file", arrays)


class NpzReader(MemoryReader):
    def __init__(self, path: Path) -> None:
        super().__init__(str(path), "NumPy .npz archive", [])
        self._members: dict[str, zipfile.ZipInfo] = {}
        with _as_damage():
            self._archive, room = zipfile.ZipFile(path), path.stat().st_size * _MAX_EXPANSION
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            with _as_damage():
                members = checked_members(self._archive)
            for member in members:
                if is_array_member(member.filename):
                    name = without_output_index(member.filename.removesuffix(".npy"))
                    with reported(self.path, name):
                        if (room := room - member.file_size) < 0:
                            raise Damage("claims more bytes than it can hold")
                        self._list(name, member)
            on_failure.pop_all()

    def _open(self, member: zipfile.ZipInfo) -> IO[bytes]:
        with _as_damage():
            return self._archive.open(member)

    def _list(self, name: str, member: zipfile.ZipInfo) -> None:
        with self._open(member) as file:
            header = _Header(file, member.file_size, name)
            if header.is_pickled:
                with _as_damage():
                    stored = io.BytesIO(file.read())  # which compares the checksum
                content = read_pickle(stored, f"{name!r} in {self.path}", trust=False)
                self._hold(named_arrays(content, name))
                return
        empty = canonical(np.empty(0, header.dtype))
        self._add(name, TensorInfo(header.shape, None if empty is None else empty.dtype))
        self._members[name] = member

    def _read(self, name: str) -> np.ndarray:
        if (member := self._members.get(name)) is None:
            return super()._read(name)
        with self._open(member) as file:
            array = canonical(_Header(file, member.file_size, name).array(file))
        assert array is not None
        return array

    def close(self) -> None:
        self._archive.close()
        super().close()


class _Header:
    def __init__(self, file: IO[bytes], size: int, name: str) -> None:
        with _as_damage():
            is_first_version = npy.read_magic(file) == (1, 0)
            read = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
            shape, self._is_fortran, self.dtype = read(file)
        if self.dtype.shape:
            raise Damage(f"gives {name!r} the impossible type {self.dtype}")
        self.shape, self.is_pickled = checked_shape(shape, name), self.dtype.hasobject
        self._size = TensorInfo(self.shape, None).size * self.dtype.itemsize
        if not self.is_pickled and (self._size != size - file.tell() or not self.dtype.itemsize):
            raise Damage(
                f"is cut off or damaged: it has {size - file.tell():,} bytes for "
                f"{self.dtype} {list(self.shape)}"
            )

    def array(self, file: Any) -> np.ndarray:
        data = np.empty(self._size, np.uint8)
        for start in range(0, self._size, _CHUNK):  # zipfile would make a second copy of it all
            chunk = data[start : start + _CHUNK]
            with _as_damage():
                count = file.readinto(chunk.data)
            if count != len(chunk):
                raise Damage("is cut off")
        return data.view(self.dtype).reshape(self.shape, order="F" if self._is_fortran else "C")


def write_npz(
    file: IO[bytes], tensors: Mapping[str, TensorInfo], fetch: Fetch, compress: bool
) -> None:
    """Only one tensor is in memory at a time."""
    for name in tensors:
        if ".." in name.replace("\\", "/").split("/"):
            raise Error(
                f"The name {name!r} would lead out of the folder when the archive is unpacked. "
                "Rename the tensor, or write another format."
            )
    method = zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED
    with zipfile.ZipFile(file, "w", method) as archive:
        for name in tensors:
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                _write_array(member, fetch(name))


def _write_array(file: IO[bytes], array: np.ndarray) -> None:
    if array.dtype == STRING:
        # NumPy's own strings need no pickle, but lose the zero bytes at their ends.
        is_plain = not any(item.endswith(b"\0") for item in array.flat)
        npy.write_array(file, array.astype(bytes) if is_plain else array)
        return
    # NumPy would write bfloat16 and its like as anonymous bytes. By name, they keep their type.
    is_numpys = array.dtype.type.__module__ == "numpy"
    description = array.dtype.str if is_numpys else array.dtype.name
    header = {"descr": description, "fortran_order": False, "shape": array.shape}
    npy.write_array_header_1_0(file, header)
    data = raw_bytes(array)
    for start in range(0, len(data), _CHUNK):
        file.write(data[start : start + _CHUNK].data)
