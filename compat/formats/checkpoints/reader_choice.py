"""Choosing the reader for a path, by what is there."""

from pathlib import Path
from typing import Any

from torchtfutil.base.errors import Error
from torchtfutil.compat.formats.checkpoints.bundle import BundleReader
from torchtfutil.compat.formats.checkpoints.damage import reported
from torchtfutil.compat.formats.checkpoints.numpy_files import NpzReader, read_npy
from torchtfutil.compat.formats.checkpoints.paths import Location, locate
from torchtfutil.compat.formats.checkpoints.plain_safetensors import SafetensorsReader
from torchtfutil.compat.formats.checkpoints.reader import CheckpointReader
from torchtfutil.compat.formats.checkpoints.v1 import V1Reader
from torchtfutil.compat.formats.file_kinds import Kind, identify


def open_reader(path: Any) -> CheckpointReader:
    """For any path that `locate` takes."""
    location = locate(path)
    if (reader := reader_at(location)) is None:
        advice = "Pass a TensorFlow checkpoint, or an .npz, .npy or safetensors file."
        found = identify(Path(location.path))
        raise Error(f"{location.path} {found.complaint('a checkpoint', advice)}")
    return reader


def reader_at(location: Location) -> CheckpointReader | None:
    """`None` for a file of another kind, such as a pickle."""
    with reported(location.path):
        if location.kind == "bundle":
            return BundleReader(location.prefix)
        if location.kind == "shards":
            return V1Reader(location.path, location.shards())
        path = Path(location.prefix)
        match identify(path).kind:
            case Kind.NPY:
                return read_npy(path)
            case Kind.NPZ | Kind.POSSIBLE_NPZ:
                return NpzReader(path)
            case Kind.SAFETENSORS:
                return SafetensorsReader(path)
            case Kind.TABLE | Kind.CUT_TABLE:
                return V1Reader(str(path), [path])
    return None
