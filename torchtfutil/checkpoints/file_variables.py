"""One reader for checkpoints and for the variables inside pickles and saved files."""

import collections
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from torchtfutil.base.arrays import view_as_numpy
from torchtfutil.base.errors import Error
from torchtfutil.compat.formats.checkpoints.numpy_files import MemoryReader, named_arrays
from torchtfutil.compat.formats.checkpoints.paths import locate
from torchtfutil.compat.formats.checkpoints.plain_safetensors import SafetensorsReader
from torchtfutil.compat.formats.checkpoints.reader import CheckpointReader, Damage
from torchtfutil.compat.formats.checkpoints.reader_choice import reader_at
from torchtfutil.compat.formats.pickles.unpickler import StoredNetwork
from torchtfutil.network import stored_state
from torchtfutil.storage import stored_file
from torchtfutil.storage.saved_file import VERSION_KEY
from torchtfutil.storage.stored_file import PathOrFile, StoredFile


def open_checkpoint(path: PathOrFile) -> CheckpointReader:
    """A reader for a checkpoint, by any of its paths, or for the variables of a file of networks.

    No stored source runs.
    """
    return as_reader(open_any(path))


def open_any(path: PathOrFile, trust: bool = False) -> CheckpointReader | StoredFile:
    if not isinstance(path, str | os.PathLike):
        return stored_file.read_file(path, trust)
    location = locate(path)
    reader = reader_at(location)
    if reader is None or _describes_networks(reader):
        return stored_file.read_file(location.path, trust)
    return reader


def _describes_networks(reader: CheckpointReader) -> bool:
    return isinstance(reader, SafetensorsReader) and VERSION_KEY in reader.metadata


def holds_networks(file: StoredFile) -> bool:
    return any(stored_file.find(file.content, StoredNetwork))


def as_reader(file: CheckpointReader | StoredFile) -> CheckpointReader:
    """A lone network's variables have their local names; several networks add their own."""
    if isinstance(file, CheckpointReader):
        return file
    try:
        arrays = list(_network_arrays(file) if holds_networks(file) else named_arrays(file.content))
    except Damage as damage:
        raise damage.as_error(file.title) from damage
    if not holds_networks(file) and not any(name and array.ndim for name, array in arrays):
        raise Error(
            f"{file.title} holds a {type(file.content).__name__} with no network and no named "
            "arrays in it. Check that this is the file you meant."
        )
    return MemoryReader(file.title, "pickle" if file.is_pickle else "saved file", arrays)


def _network_arrays(file: StoredFile) -> Iterator[tuple[str, np.ndarray]]:
    networks = dict(stored_file.find(file.content, StoredNetwork))
    names = {label: name_of(stored) for label, stored in networks.items()}
    uses = collections.Counter(names.values())
    for label, stored in networks.items():
        scope = names[label] if uses[names[label]] == 1 else f"{label}/{names[label]}"
        for name, value in stored_variables(stored).items():
            yield name if len(networks) == 1 else f"{scope}/{name}", view_as_numpy(value)


def name_of(stored: Any) -> str:
    return stored_state.field(stored_file.state_of(stored), "name", str)


def stored_variables(stored: StoredNetwork) -> dict[str, torch.Tensor]:
    """With those of its components, named as in `net.vars`."""
    values = stored_state.stored_variables(stored_file.state_of(stored))
    for part in stored_file.components_of(stored):
        values |= {f"{name_of(part)}/{k}": value for k, value in stored_variables(part).items()}
    return values
