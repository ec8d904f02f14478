"""`load` and `load_graph`: the networks of a file."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

from torchtfutil.base import modes
from torchtfutil.base.dotted_names import import_obj
from torchtfutil.base.errors import Error, owning_faults
from torchtfutil.base.modes import collector_paused
from torchtfutil.compat.formats import archive_choice, archive_paths, archives
from torchtfutil.compat.formats.pickles.records import StoredNetwork
from torchtfutil.compat.formats.pickles.unpickler import THEANO_ERA
from torchtfutil.compat.guard.presence import Guesses, shared_guesses
from torchtfutil.compat.ir.supervisor import TRUST_HINT
from torchtfutil.network import stored_state
from torchtfutil.network.network import Network
from torchtfutil.network.torch_builder import TorchBuilder
from torchtfutil.state.session import checked_device
from torchtfutil.storage import resolver, stored_file
from torchtfutil.storage.model_sources import located
from torchtfutil.storage.saved_file import NamedObject, NamedTorchBuilder
from torchtfutil.storage.stored_file import PathOrFile, StoredFile

_RESTORE_HINT = "build the network yourself and fill it with torchtfutil.restore(net, path)."
#: Is called with the files that were read, before the slow work of building networks from them.
Check = Callable[[Sequence[str]], None]


def load(
    path_or_file: PathOrFile,
    *,
    device: torch.device | str | None = None,
    trust: bool = False,
    source_path: str | os.PathLike[str] | None = None,
) -> Any:
    """What a legacy pickle or a saved file holds: a `Network`, or a tuple, list or dict of them.

    It takes a path, a binary file object, a URL, `hf://owner/name[@revision][/file]`, or a run's
    folder, which stands for its newest snapshot.
    `device=None` is the session's. Stored source runs under a guard, which `trust=True` lifts.
    `source_path` is a folder of the sibling modules that the source imports.
    """
    runs_users_code = trust or stored_state.network_import_handlers
    with located(path_or_file, archive_choice.NETWORKS) as local:
        file = stored_file.read_file(local, trust)
        with nullcontext() if runs_users_code else owning_faults(f"opening {file.title}"):
            return Loader(file, device, trust, source_path).load_all()


def load_graph(
    path: PathOrFile,
    *,
    inputs: str | Sequence[str] | Mapping[str, Sequence[int | None] | None] | None = None,
    outputs: str | Sequence[str] | None = None,
    device: torch.device | str | None = None,
    checkpoint: PathOrFile | None = None,
) -> Network:
    """A .meta file with its checkpoint, a frozen .pb or .pbtxt, or a SavedModel, as a `Network`.

    `inputs` and `outputs` name any tensors of the graph, or keys of its signature. They default
    to the signature's, or to the obvious ones. A dict of inputs also sets their shapes.
    `checkpoint` is where the variables are, if not beside the graph. Either may be compressed, in
    a tar or zip (`zoo.tar.gz/ssd/frozen.pb` names a member), a binary file object, a URL or a
    name on the hub.
    """
    with owning_faults(f"opening {archives.title_of(path) if hasattr(path, 'read') else path}"):
        return open_graph(path, inputs, outputs, checkpoint, device)


@collector_paused()
def open_graph(
    path: Any, inputs: Any, outputs: Any, checkpoint: Any, device: Any, check: Check | None = None
) -> Network:
    from torchtfutil.compat.graphs import graph_function, graph_paths, pruner  # slow to import

    with (
        located(path, archive_choice.GRAPH) as path,
        located(checkpoint, archive_choice.VARIABLES) as checkpoint,
        archive_paths.Unpacker() as unpacker,
    ):
        checkpoint = unpacker.local(checkpoint, archive_choice.VARIABLES)
        file = graph_paths.find(unpacker.local(path, archive_choice.GRAPH), checkpoint)
        file.has_folder = file.path not in unpacker.streams
        name = file.name
        with graph_function.guarded(str(file.path)):
            pruned = pruner.Pruning(file, inputs, outputs, checkpoint)
        if check:
            check(pruned.files_read)
    entries = {"tf_graph": pruned.extract.to_bytes(), "name": name, "static_kwargs": {}}
    return resolver.build_network({**entries, "variables": pruned.values}, device)


class Loader:
    """Turns the records of a file into networks, components first."""

    def __init__(self, file: StoredFile, device: Any, trust: bool, source_path: Any) -> None:
        self.file, self.trust = file, trust
        # Asking for the session's device makes a session, which plain data must not do.
        self.device = None if device is None else checked_device(device)
        self.folder = None if source_path is None else Path(source_path).expanduser().absolute()
        if self.folder is not None and not self.folder.is_dir():
            raise Error(f"source_path must be a folder of Python modules; {source_path} is not.")
        self._built: dict[int, tuple[Any, Any]] = {}
        self._has_network = False
        self._guesses = Guesses()

    def load_all(self) -> Any:
        try:
            content = self.build(self.file.content)
        except RecursionError as error:  # only with trust, which lifts the limits
            raise Error(f"{self.file.title} has values that contain themselves.") from error
        if not self._has_network:
            raise Error(
                f"{self.file.title} holds a {type(content).__name__} with no network in it. "
                "Check that this is the file you meant."
            )
        return content

    def build(self, value: Any) -> Any:
        if id(value) not in self._built:
            self._built[id(value)] = value, self._convert(value)  # holding it keeps its id unique
        return self._built[id(value)][1]

    def _convert(self, value: Any) -> Any:
        if isinstance(value, StoredNetwork):
            return self._network(value)
        if isinstance(value, NamedObject):
            return self._import(value.name)
        return stored_file.replace_items(value, self.build)

    def _network(self, stored: StoredNetwork) -> Network:
        entries = self.build(stored_file.state_of(stored))
        if self.file.is_pickle:
            entries = stored_state.apply_import_handlers(entries)
        if "build_func_spec" in entries and "version" not in entries:
            raise Error(f"{self.file.title} {THEANO_ERA}")
        if isinstance(named := entries.get("torch_builder"), NamedTorchBuilder):
            entries["torch_builder"] = self._torch_builder(named, entries["name"])
        self._has_network = True
        with modes.holding(shared_guesses, self._guesses):
            return resolver.build_network(entries, self.device, self.trust, self.folder)

    def _torch_builder(self, named: NamedTorchBuilder, name: str) -> TorchBuilder:
        if not isinstance(named.name, str):
            raise Error(
                f"{name} in {self.file.title} was made from a module instance or a local function, "
                f"which no import can give back. To use its weights, {_RESTORE_HINT}"
            )
        described = {"input_shapes": named.input_shapes, "input_dtypes": named.input_dtypes}
        return TorchBuilder.from_kwargs(self._import(named.name), described, None)

    def _import(self, name: str) -> Any:
        if not self.trust:
            raise Error(
                f"{self.file.title} needs {name}, and importing that runs code. {TRUST_HINT} Or "
                f"{_RESTORE_HINT}"
            )
        return import_obj(name)
