"""Opening a file of networks as inert records, whatever its name. No source runs here."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from torchtfutil.base.errors import Error, as_named, own_fault
from torchtfutil.compat.formats import archive_paths, archives
from torchtfutil.compat.formats.archive_choice import NETWORKS
from torchtfutil.compat.formats.file_kinds import GRAPHS, Kind, identify, peek
from torchtfutil.compat.formats.pickles.plain_objects import NAMESPACES
from torchtfutil.compat.formats.pickles.records import StoredNetwork
from torchtfutil.compat.formats.pickles.unpickler import read_pickle
from torchtfutil.network.stored_state import field
from torchtfutil.storage.model_sources import located
from torchtfutil.storage.saved_file import read_safetensors

PathOrFile = str | os.PathLike[str] | IO[bytes]


@dataclass
class StoredFile:
    title: str
    is_pickle: bool
    content: Any


def read_file(path_or_file: PathOrFile, trust: bool) -> StoredFile:
    if not isinstance(path_or_file, str | os.PathLike):
        with archives.reading(path_or_file) as title:
            return _read(path_or_file, None, title, trust)
    with located(path_or_file, NETWORKS) as path, archive_paths.Unpacker() as unpacker:
        return _read_path(os.fspath(unpacker.local(path, NETWORKS)), trust)


def in_legacy_form(content: Any) -> Any:
    """A training snapshot as the old training loops stored it. Other content stays as it is."""
    if isinstance(content, dict) and content.keys() == {"G", "D", "Gs", "training"}:
        return content["G"], content["D"], content["Gs"]
    return content


def _read_path(title: str, trust: bool) -> StoredFile:
    path = Path(os.path.expanduser(title))
    try:
        with path.open("rb") as file:
            return _read(file, path, as_named(title), trust)
    except (OSError, ValueError) as error:
        if isinstance(error, ValueError) and "\0" not in title:
            raise own_fault(f"reading {title}", error) from error
        if not os.path.isfile(path) and (found := identify(path)).kind is not Kind.UNREADABLE:
            raise Error(f"{title} {found.complaint('a network')}") from None
        reason = getattr(error, "strerror", None) or error
        raise Error(f"Cannot read {title}: {reason}. Check the path.") from error


def _read(outer: IO[bytes], path: Path | None, title: str, trust: bool) -> StoredFile:
    with archives.unpacked(outer, title) as file:
        kind = identify(peek(file)).kind  # only its start: a stream may be slow to seek
        if kind is Kind.SAFETENSORS:
            mappable = path if file is outer and path and path.is_file() else None
            return StoredFile(title, False, read_safetensors(file, mappable, title))
        if kind is Kind.PICKLE:
            return StoredFile(title, True, read_pickle(file, title, trust))
        found = identify(file)
        if path is None and found.kind in {*archives.ARCHIVES, Kind.POSSIBLE_NPZ}:
            with archive_paths.Unpacker() as unpacker:
                archive = unpacker.path_for(file, title)
                return _read_path(unpacker.local(archive, NETWORKS), trust)
        if file is outer:
            raise Error(f"{title} {found.complaint('a network')}")
        opens_here = kind in (*GRAPHS, Kind.CUT_TABLE, Kind.NPY)
        goes_elsewhere = found.is_usable and found.kind not in (Kind.PICTURE, Kind.UNKNOWN)
        note = " That needs the unpacked file." if goes_elsewhere and not opens_here else ""
        raise Error(f"{title}, once unpacked, {found.complaint('a network')}{note}")


def find(content: Any, kind: type, label: str = "") -> Iterator[tuple[str, Any]]:
    """Each `kind` in nested containers, with the indices and keys that lead to it."""
    if isinstance(content, kind):
        yield label or "0", content
    elif type(content) in NAMESPACES:
        yield from find(vars(content), kind, label)
    elif isinstance(content, dict | list | tuple | deque):
        for key, value in content.items() if isinstance(content, dict) else enumerate(content):
            yield from find(value, kind, f"{label}/{key}" if label else str(key))


def replace_items(content: Any, function: Callable[[Any], Any]) -> Any:
    """`content` with `function` applied to each item, if it is a plain container.

    Unlike `map_leaves`, it changes lists and dicts in place, so that shared ones stay shared.
    """
    if type(content) is tuple:
        return tuple(map(function, content))
    if type(content) in NAMESPACES:
        replace_items(vars(content), function)
    elif type(content) is deque:
        content.extend([function(content.popleft()) for _ in range(len(content))])
    elif isinstance(content, dict | list):
        for key, each in list(content.items() if isinstance(content, dict) else enumerate(content)):
            if (replacement := function(each)) is not each:
                content[key] = replacement
    return content


def state_of(stored: Any) -> dict[str, Any]:
    if not isinstance(stored, StoredNetwork):
        raise Error("A stored network is damaged: a component is not a network.")
    return field(vars(stored), "state", dict)


def components_of(stored: StoredNetwork) -> list[StoredNetwork]:
    return list(field(state_of(stored), "components", dict, optional=True).values())


def choose(names: dict[str, str], wanted: str, title: str, option: str) -> str:
    """The label of one network, from its label or its name. `names` maps labels to names."""
    matches = [wanted] if wanted in names else [k for k, name in names.items() if name == wanted]
    if len(matches) != 1:
        held = ", ".join(f"{label} ({name})" for label, name in names.items()) or "no network"
        problem = "several networks" if matches else "no network"
        raise Error(
            f"{title} has {problem} called {wanted!r}. It holds {held}; pick with {option}."
        )
    return matches[0]
