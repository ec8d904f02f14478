"""Checkpoints as dicts of arrays, and their paths: the functions of tensorpack's `varmanip`."""

import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from torchtfutil.base.arrays import view_as_numpy
from torchtfutil.base.claims import claim
from torchtfutil.base.errors import Error, as_named, listing, owning_faults, warn
from torchtfutil.base.names import without_output_index
from torchtfutil.checkpoints.file_variables import open_checkpoint
from torchtfutil.compat.formats.archive_choice import VARIABLES
from torchtfutil.compat.formats.archive_paths import Unpacker
from torchtfutil.compat.formats.checkpoints import paths
from torchtfutil.compat.formats.checkpoints.checkpoint_writer import write_tensors
from torchtfutil.compat.formats.checkpoints.numpy_files import canonical
from torchtfutil.compat.formats.checkpoints.reader import CheckpointReader, TensorInfo
from torchtfutil.storage.model_sources import located
from torchtfutil.storage.stored_file import PathOrFile


def load_checkpoint_vars(path: PathOrFile) -> dict[str, np.ndarray]:
    """Every tensor of a checkpoint, .npz, .npy, safetensors file or pickle, by name."""
    with (
        owning_faults("reading a checkpoint"),
        located(path, VARIABLES) as local,
        open_checkpoint(local) as reader,
    ):
        return readable_values(reader)


def readable_values(reader: CheckpointReader) -> dict[str, np.ndarray]:
    if opaque := [name for name, info in reader.tensors.items() if info.dtype is None]:
        warn(f"{reader.path} holds values that are no arrays. Left out: {listing(opaque)}.")
    return {name: reader[name] for name in reader if reader.tensors[name].dtype is not None}


def save_checkpoint_vars(dic: Mapping[str, Any], path: str | os.PathLike[str]) -> None:
    """Write .npz or .safetensors if the path ends so, and otherwise a V2 checkpoint. Atomic."""
    write_values(dic, path, compress=True)


def write_values(values: Mapping[str, Any], path: Any, **options: Any) -> str:
    if not isinstance(values, Mapping):
        raise Error(f"Expected a dict of arrays and then a path, not a {type(values).__name__}.")
    text = paths.path_text(path)
    keeps_names = text.lower().endswith(".npz")  # tensorpack's archives have `:0`
    plain: dict[str, str] = {}
    for name in values:
        if not isinstance(name, str):
            raise Error(f"A variable's name must be text, not {name!r}.")
        if plain.setdefault(without_output_index(name), name) != name:
            raise Error(f"{name!r} and {plain[without_output_index(name)]!r} are one name.")
    with claim(reads=values.values()):
        arrays = {
            name if keeps_names else key: as_stored_array(values[name], name)
            for key, name in plain.items()
        }
        tensors = {name: TensorInfo(array.shape, array.dtype) for name, array in arrays.items()}
        return write_tensors(text, tensors, arrays.__getitem__, **options)


def as_stored_array(value: Any, name: str) -> np.ndarray:
    try:
        if isinstance(value, torch.Tensor):
            array = view_as_numpy(value)
        elif (array := np.asarray(value)).dtype.kind in "SU":
            array = np.asarray(value, object)  # NumPy's own strings lose their last zero bytes
    except (ValueError, TypeError, RuntimeError) as error:
        raise Error(f"The value of {name} cannot be read as an array: {error}") from error
    if (result := canonical(array)) is None:
        raise Error(f"The value of {name} must hold numbers or strings, not {array.dtype}.")
    return result


def get_checkpoint_path(path: str | os.PathLike[str]) -> str:
    """What TensorFlow's reader would take, from a prefix, member file, state file or folder."""
    with located(path, VARIABLES) as local, Unpacker() as unpacker:
        found = as_named(paths.locate(unpacker.local(local, VARIABLES)).path)
    return found if os.path.dirname(found) else os.path.join(os.curdir, found)


def get_all_checkpoints(
    dir: str | os.PathLike[str], prefix: str = "model"
) -> list[tuple[str, int]]:
    """The index file and the step of each `PREFIX-STEP` in a folder, by step."""
    pattern = re.compile(rf"{re.escape(prefix)}-([0-9]+)")
    with Unpacker() as unpacker:
        folder = unpacker.local(given := paths.path_text(dir or os.curdir), VARIABLES)
        if folder != given and not os.path.isdir(folder):  # an archive's only checkpoint
            folder = os.path.dirname(folder)
        found = [
            (as_named(f"{each.prefix}.index" if each.kind == "bundle" else each.path), int(step[1]))
            for each in paths.checkpoints_in(folder)
            if (step := pattern.fullmatch(each.name))
        ]
    return sorted(found, key=lambda pair: pair[1])


load_chkpt_vars = load_checkpoint_vars
save_chkpt_vars = save_checkpoint_vars
