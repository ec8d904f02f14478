"""What `restore` can take values from: a file, a dict, a `Network` or a module."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import nn

from torchtfutil.base.arrays import view_as_numpy
from torchtfutil.base.claims import claim
from torchtfutil.base.errors import Error
from torchtfutil.checkpoints import file_variables
from torchtfutil.checkpoints.dictionaries import as_stored_array
from torchtfutil.checkpoints.torch_layers import destinations
from torchtfutil.checkpoints.transforms import ChangedReader
from torchtfutil.compat.formats.archive_choice import VARIABLES
from torchtfutil.compat.formats.checkpoints.numpy_files import MemoryReader
from torchtfutil.compat.formats.checkpoints.reader import CheckpointReader
from torchtfutil.compat.formats.pickles.records import StoredNetwork
from torchtfutil.network import module_state
from torchtfutil.network.carried_state import are_equal
from torchtfutil.network.module_state import ModuleState
from torchtfutil.network.network import Network
from torchtfutil.network.stored_state import field
from torchtfutil.storage import stored_file
from torchtfutil.storage.model_sources import located
from torchtfutil.storage.saved_file import NamedObject
from torchtfutil.storage.stored_file import PathOrFile, StoredFile

Target = Network | nn.Module
ValueSource = PathOrFile | Mapping[str, Any] | Network | nn.Module


class Opened(NamedTuple):
    """A source, of which only the variables in `scope` are wanted.

    `origin` is "torch" or "tensorflow" if it is known which made it. `is_built_alike` is false if
    its static arguments differ from the target's.
    """

    reader: CheckpointReader
    state: ModuleState
    origin: str | None = None
    scope: str = ""
    is_built_alike: bool = True


def name_of_target(target: Target) -> str:
    return target.name if isinstance(target, Network) else type(target).__name__


def open_source(source: ValueSource, target: Target, network: str | int | None) -> Opened:
    """The caller closes the reader."""
    scope = "" if network is None else str(network).rstrip("/")
    if isinstance(source, nn.Module):
        return _live_network(source, target)._replace(scope=scope)
    if isinstance(source, CheckpointReader):  # which is not ours to close
        return Opened(ChangedReader(source, {}), {}, scope=scope)
    if isinstance(source, Mapping):
        values = dict(_flattened(source))
        extra = {k: values.pop(k) for k in list(values) if module_state.is_extra_state(k)}
        return Opened(_in_memory("the dict", values), {"entries": extra}, scope=scope)
    with located(source, VARIABLES) as local:
        file = file_variables.open_any(local)
        if not file_variables.holds_networks(file):
            return Opened(file_variables.as_reader(file), {}, scope=scope)
    return stored_network(file, target, network)


def stored_network(file: StoredFile, target: Target, network: str | int | None) -> Opened:
    stored = dict(stored_file.find(file.content, StoredNetwork))
    names = {label: file_variables.name_of(each) for label, each in stored.items()}
    if network is None:
        network = next(iter(stored)) if len(stored) == 1 else name_of_target(target)
    chosen = stored[stored_file.choose(names, str(network), file.title, "network=")]
    state = stored_file.state_of(chosen)
    is_named = bool(getattr(state.get("torch_builder"), "name", None))
    arrays = [(k, view_as_numpy(v)) for k, v in file_variables.stored_variables(chosen).items()]
    return Opened(
        MemoryReader(file.title, "network", arrays),
        file_variables.stored_module_state(chosen),
        "torch" if "torch_builder" in state else "tensorflow",
        is_built_alike=not is_named or _has_arguments(target, field(state, "static_kwargs", dict)),
    )


def _live_network(source: Target, target: Target) -> Opened:
    variables = destinations(source)
    reader = _in_memory(name_of_target(source), {x.name: x.variable for x in variables})
    captured = module_state.capture(module_state.parts_of(source))
    state = {
        kind: {k: v for k, v in values.items() if v is not None or kind == "entries"}
        for kind, values in captured.items()
    }
    origin = "tensorflow" if all(each.is_traced for each in variables) else "torch"
    is_alike = not isinstance(source, Network) or _has_arguments(target, source.static_kwargs)
    return Opened(reader, state, origin, is_built_alike=is_alike)


def _has_arguments(target: Target, theirs: Mapping[str, Any]) -> bool:
    """Whether the static arguments agree. A module instance has none to compare."""
    if not isinstance(target, Network):
        return True
    if isinstance(getattr(target._builder, "func", None), nn.Module):
        return True
    ours = target.static_kwargs
    plain = [key for key, value in theirs.items() if not any(stored_file.find(value, NamedObject))]
    return ours.keys() == theirs.keys() and all(are_equal(ours[k], theirs[k]) for k in plain)


def _flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if not isinstance(name, str):
            raise Error(f"A variable's name must be text, not {name!r:.80}.")
        if isinstance(value, Mapping) and not module_state.is_extra_state(name):
            yield from _flattened(value, f"{prefix}{name}/")
        else:
            yield prefix + name, value


def _in_memory(title: str, values: Mapping[str, Any]) -> CheckpointReader:
    with claim(reads=values.values()):
        arrays = [(name, as_stored_array(value, name)) for name, value in values.items()]
    return MemoryReader(title, "network", arrays)
