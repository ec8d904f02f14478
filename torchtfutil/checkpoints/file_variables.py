"""One reader for checkpoints and for the variables inside pickles and saved files."""

import collections
import os
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, TypeGuard

import numpy as np
import torch

from torchtfutil.base.arrays import view_as_numpy
from torchtfutil.base.errors import Error
from torchtfutil.compat.formats import archive_choice, archive_paths, archives
from torchtfutil.compat.formats.checkpoints.numpy_files import MemoryReader, named_arrays
from torchtfutil.compat.formats.checkpoints.paths import locate
from torchtfutil.compat.formats.checkpoints.plain_safetensors import SafetensorsReader
from torchtfutil.compat.formats.checkpoints.reader import CheckpointReader
from torchtfutil.compat.formats.checkpoints.reader_choice import reader_at
from torchtfutil.compat.formats.file_kinds import Kind, identify, peek
from torchtfutil.compat.formats.pickles.records import StoredNetwork
from torchtfutil.network import stored_state
from torchtfutil.network.module_state import ModuleState
from torchtfutil.storage import stored_file
from torchtfutil.storage.model_sources import located
from torchtfutil.storage.saved_file import VERSION_KEY
from torchtfutil.storage.stored_file import PathOrFile, StoredFile


def open_checkpoint(path: PathOrFile) -> CheckpointReader:
    """A reader for a checkpoint, by any of its paths, or for the variables of a file of networks.

    No stored source runs.
    """
    with located(path, archive_choice.VARIABLES) as local:
        return as_reader(open_any(local))


def open_any(path: PathOrFile, trust: bool = False) -> CheckpointReader | StoredFile:
    if not isinstance(path, str | os.PathLike):
        with archives.reading(path):
            if archives.is_seekable(path) and identify(peek(path)).kind is Kind.PICKLE:
                return stored_file.read_file(path, trust)  # a further pickle may follow it
    with located(path, archive_choice.VARIABLES) as path, ExitStack() as unless_kept:
        unpacker = unless_kept.enter_context(archive_paths.Unpacker())
        location = locate(unpacker.local(path, archive_choice.VARIABLES))
        reader = reader_at(location)
        is_saved_file = isinstance(reader, SafetensorsReader) and VERSION_KEY in reader.metadata
        if reader is None or is_saved_file:
            return stored_file.read_file(location.path, trust)
        reader._unpacker = unpacker
        unless_kept.pop_all()
    return reader


def holds_networks(file: CheckpointReader | StoredFile) -> TypeGuard[StoredFile]:
    return isinstance(file, StoredFile) and any(stored_file.find(file.content, StoredNetwork))


def as_reader(file: CheckpointReader | StoredFile) -> CheckpointReader:
    """Variables have their local names. With several networks, each network's name comes first."""
    if isinstance(file, CheckpointReader):
        return file
    kind = "pickle" if file.is_pickle else "saved file"
    if holds_networks(file):
        return MemoryReader(file.title, kind, _network_arrays(file))
    reader = MemoryReader(file.title, kind, named_arrays(file.content))
    if not any(name and info.shape for name, info in reader.tensors.items()):
        raise Error(
            f"{file.title} holds a {type(file.content).__name__} with no network and no named "
            "arrays in it. Check that this is the file you meant."
        )
    return reader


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
    """The network's variables and its components', named as in `net.vars`."""
    values = stored_state.stored_variables(stored_file.state_of(stored))
    for part in stored_file.components_of(stored):
        values |= {f"{name_of(part)}/{k}": value for k, value in stored_variables(part).items()}
    return values


def stored_module_state(stored: StoredNetwork) -> ModuleState:
    """The network's module state and its components', whose names get the component's prefix."""
    found = stored_state.stored_module_state(stored_file.state_of(stored))
    for part in stored_file.components_of(stored):
        for kind, values in stored_module_state(part).items():
            found[kind] |= {f"{name_of(part)}/{k}": v for k, v in values.items()}
    return found
