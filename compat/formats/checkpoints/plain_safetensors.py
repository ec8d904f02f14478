"""Reading and writing safetensors files a tensor at a time, and parsing their header.

The safetensors library writes only what is all in memory, maps the whole file to read it, and
gives the metadata only of a file with a path.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from torchtfutil.base.errors import Error
from torchtfutil.base.limits import limits
from torchtfutil.base.names import without_output_index
from torchtfutil.compat.formats.checkpoints.bundle import Fetch, raw_bytes
from torchtfutil.compat.formats.checkpoints.damage import BinaryFile, Damage, checked_shape
from torchtfutil.compat.formats.checkpoints.reader import CheckpointReader, TensorInfo
from torchtfutil.compat.formats.pickles.extent import Excess, too_many_objects

_METADATA = "__metadata__"
_DTYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "BOOL": "bool",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "C64": "complex64",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
DTYPE_CODES = {np.dtype(name): code for code, name in _DTYPES.items()}


class SafetensorsReader(CheckpointReader):
    format = "safetensors file"

    def __init__(self, path: Path) -> None:
        super().__init__(str(path))
        self._file = BinaryFile(path)
        self._offsets: dict[str, int] = {}
        try:
            with path.open("rb") as file:
                self.metadata, entries = read_header(file)
                data_start = file.tell()
        except Excess as excess:
            raise Error(f"{path} {excess}") from None
        except (ValueError, RecursionError) as error:
            raise Damage(f"has a damaged header ({str(error)[:100]})") from error
        self._list(entries, data_start)

    def _list(self, header: dict[str, Any], data_start: int) -> None:
        end = 0
        for stored_name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            name, (start, stop) = without_output_index(stored_name), entry["data_offsets"]
            dtype = np.dtype(_DTYPES[entry["dtype"]]) if entry["dtype"] in _DTYPES else None
            info = TensorInfo(checked_shape(entry["shape"], name), dtype)
            if start != end or stop < start or (info.is_numeric and stop - start != info.nbytes):
                raise Damage(f"has a damaged header: the bytes of {name!r} are misplaced")
            self._add(name, info)
            self._offsets[name], end = data_start + start, stop
        self.tensors = dict(sorted(self.tensors.items()))

    def _read(self, name: str) -> np.ndarray:
        info = self.tensors[name]
        data = self._file.read(self._offsets[name], info.nbytes)
        return data.view(np.dtype(info.dtype)).reshape(info.shape)


def read_header(file: IO[bytes]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The metadata and each tensor's entry. Damage is a ValueError or a RecursionError."""
    length = int.from_bytes(file.read(8), "little")
    if len(text := file.read(length)) < length:
        raise ValueError(f"it is cut off after {len(text):,} of the header's {length:,} bytes")
    entries = parse_json(text.decode())  # a dict, since `identify` has seen its brace
    metadata = entries.pop(_METADATA, None) or {}
    if not (isinstance(metadata, dict) and all(map(_is_entry, entries.values()))):
        raise ValueError("an entry is malformed")
    return metadata, entries


def parse_json(text: str) -> Any:
    """`json.loads` within `limits`, since three bytes of JSON can take a hundred in memory."""
    if sum(map(text.count, ",[{")) > limits.unpickled_objects:
        raise too_many_objects()
    return json.loads(text)


def _is_entry(entry: Any) -> bool:
    match entry:
        case {"dtype": str(), "shape": list(), "data_offsets": [int(), int()]}:
            return True
    return False


def write_safetensors(file: IO[bytes], tensors: Mapping[str, TensorInfo], fetch: Fetch) -> None:
    """Only one tensor is in memory at a time."""
    if _METADATA in tensors:
        raise Error(f"safetensors reserves the name {_METADATA}. Rename that tensor.")
    dtypes = {name: np.dtype(info.dtype) for name, info in tensors.items()}
    header, end = {}, 0
    for name in sorted(tensors, key=lambda name: -dtypes[name].itemsize):  # so all are aligned
        start, end = end, end + tensors[name].nbytes
        code = DTYPE_CODES[dtypes[name]]
        header[name] = {"dtype": code, "shape": tensors[name].shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for name in header:
        file.write(raw_bytes(fetch(name)).data)
