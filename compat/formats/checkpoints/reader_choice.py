"""Choosing the reader for a path, by what is there."""

import re
import zipfile
from pathlib import Path
from typing import Any

from torchtfutil.base.errors import Error
from torchtfutil.compat.formats.checkpoints.bundle import BundleReader
from torchtfutil.compat.formats.checkpoints.numpy_files import NpzReader, is_array_member, read_npy
from torchtfutil.compat.formats.checkpoints.paths import Location, locate
from torchtfutil.compat.formats.checkpoints.plain_safetensors import SafetensorsReader
from torchtfutil.compat.formats.checkpoints.reader import CheckpointReader, Damage
from torchtfutil.compat.formats.checkpoints.table import is_table
from torchtfutil.compat.formats.checkpoints.v1 import V1Reader

_VARINT = rb"[\x80-\xff]{0,4}[\x01-\x7f]"
# Snappy's length and first tag if it is compressed; then an empty key with the list of tensors.
_V1_START = re.compile(rb"(%b.{1,3})?\x00\x00%b\n%b\n" % ((_VARINT,) * 3), re.DOTALL)


def open_reader(path: Any) -> CheckpointReader:
    """For any path that `locate` takes."""
    location = locate(path)
    if (reader := reader_at(location)) is None:
        raise Error(
            f"{location.path} is cut off, or is no checkpoint, .npz, .npy or safetensors file. "
            "Check the path, or get the file again."
        )
    return reader


def reader_at(location: Location) -> CheckpointReader | None:
    """`None` for a file of another kind, such as a pickle."""
    try:
        if location.kind == "bundle":
            return BundleReader(location.prefix)
        if location.kind == "shards":
            return V1Reader(location.path, location.shards())
        return _file_reader(Path(location.prefix))
    except Damage as damage:
        raise damage.as_error(location.path) from damage


def _file_reader(path: Path) -> CheckpointReader | None:
    if not path.is_file():
        return None
    try:
        with path.open("rb") as file:
            head = file.read(1024)
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror or error}. Check the path.") from error
    if head.startswith(b"\x93NUMPY"):
        return read_npy(path)
    if head.startswith(b"PK") and _holds_arrays(path, head):
        return NpzReader(path)
    if head[8:9] == b"{" and head[4:8] == bytes(4):
        return SafetensorsReader(path)
    if is_table(path) or _V1_START.match(head):  # the second finds one that is cut off
        return V1Reader(str(path), [path])
    return None


def _holds_arrays(path: Path, head: bytes) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError):
        return b".npy" in head  # the reader will say what is wrong
    return not names or any(map(is_array_member, names))
