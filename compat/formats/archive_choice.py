"""Which of an archive's files is the model, told from their names and first bytes."""

import io
import re
from collections.abc import Set
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

from torchtfutil.base.errors import Error, OptionNeeded, as_named, listing
from torchtfutil.compat.formats import archives
from torchtfutil.compat.formats.archives import ARCHIVES, COMPRESSIONS, UNNAMED, Allowance, Opener
from torchtfutil.compat.formats.file_kinds import (
    GRAPHS,
    HEAD_BYTES,
    TEXT_BYTES,
    Identity,
    Kind,
    identify,
    kind_by_name,
)

PACKED = {*ARCHIVES, *COMPRESSIONS}
_TABLES = {Kind.TABLE, Kind.CUT_TABLE}
_TENSORFLOWS = GRAPHS | _TABLES
_DATA = {Kind.PICKLE, Kind.SAFETENSORS, Kind.NPY, Kind.NPZ}
_POINTERS = {Kind.LFS_POINTER, Kind.ANNEX_POINTER}
_SELF_CONTAINED = {Kind.NETWORKS, *_DATA, *PACKED}
# A damaged file counts by its ending, as in a folder. Otherwise another model would be taken.
_BY_ENDING = {".index": Kind.TABLE, ".meta": Kind.GRAPH, ".pb": Kind.GRAPH, ".npz": Kind.NPZ}
# The class as old and new protocols name it, our own pickles, and a saved file's header.
_NETWORK_MARK = re.compile(rb"\nNetwork\n|\x07Network\x94?\x93|torchtfutil")
_LONG_HEAD_BYTES = 2**20  # bzip2 gives nothing before the end of its first block
_ENTRY_BYTES = 512  # even empty files and folders take room
_MAX_LISTED = 20

Files = dict[Path, Kind]


class Wanted(NamedTuple):
    """What to look for. Of the `ranks`, only the first that an archive has counts."""

    noun: str
    ranks: list[Set[Kind]]

    @property
    def takes_arrays(self) -> bool:
        return Kind.NPY in self.ranks[-1]


NETWORKS = Wanted("network", [{Kind.NETWORKS}, {Kind.PICKLE, Kind.SAFETENSORS}, PACKED])
GRAPH = Wanted("TensorFlow graph", [GRAPHS, PACKED])
VARIABLES = Wanted("checkpoint", [{Kind.NETWORKS, *_TABLES}, _DATA | PACKED])
ANY_MODEL = Wanted("model", [{Kind.NETWORKS, *_TENSORFLOWS}, _DATA | PACKED])


def kinds_of(members: dict[str, Opener], allowance: Allowance) -> dict[str, Kind]:
    return {name: _kind(Path(name), each, allowance) for name, each in members.items()}


def _kind(path: Path, opener: Opener, allowance: Allowance) -> Kind:
    allowance.spend(_ENTRY_BYTES * len(path.parts))
    if kind := kind_by_name(path.name) or _BY_ENDING.get(path.suffix):
        return kind
    file = opener()
    kind = identify(head := file.read(HEAD_BYTES)).kind
    if kind in (Kind.PICKLE, Kind.SAFETENSORS, Kind.TEXT, *COMPRESSIONS):
        head += file.read(_LONG_HEAD_BYTES if kind in COMPRESSIONS else TEXT_BYTES)
        allowance.spend(len(head))
        kind = identify(head := _head_within(io.BytesIO(head), kind)).kind
    has_networks = kind in (Kind.PICKLE, Kind.SAFETENSORS) and _NETWORK_MARK.search(head)
    return Kind.NETWORKS if has_networks else kind


def kind_within(path: Path) -> Kind:
    """The kind of a file, or of what it holds if it is compressed."""
    if (kind := identify(path).kind) not in COMPRESSIONS:
        return kind
    with path.open("rb") as file:
        return identify(_head_within(file, kind)).kind


def _head_within(file: IO[bytes], kind: Kind) -> bytes:
    if kind in COMPRESSIONS:  # whose damage is reported when all of it is read
        with suppress(Error), archives.decompressing(file, kind, UNNAMED) as inner:
            return inner.read(TEXT_BYTES)
    file.seek(0)
    return file.read(TEXT_BYTES)


def find(top: Path, member: str, files: Files, wanted: Wanted) -> Path:
    """What the user's `member` stands for: a file, a checkpoint's prefix, or a folder."""
    path = top / member
    below = {each: kind for each, kind in files.items() if each.is_relative_to(path)}
    if not member or (below and path not in files and Path(f"{path}.index") not in files):
        return _only_model(path, below, wanted)
    start = str(path).partition("?")[0]  # a checkpoint's prefix, or a pattern for its shards
    if any(str(each).startswith(start) or path.is_relative_to(each) for each in files):
        return path
    alike = [each for each in files if each.name.startswith(path.name)]
    held = _listed(alike or list(files), top)
    advice = f" {how_to_choose(alike[0])}" if alike else ""
    raise OptionNeeded(f"{top} has no member {member!r}. It holds {held}.{advice}")


def _only_model(folder: Path, files: Files, wanted: Wanted) -> Path:
    for rank in wanted.ranks:
        choices = _tensorflow_models(files, rank & _TENSORFLOWS)
        choices += _of(files, rank - _TENSORFLOWS)
        if len(choices) > 1:
            held = _listed(choices, folder)
            raise OptionNeeded(
                f"{folder} holds several models: {held}. {how_to_choose(choices[0])}"
            )
        if choices:
            return choices[0]
    if len(files) == 1:
        return next(iter(files))  # its reader says what it is
    if pointers := _of(files, _POINTERS):
        raise Error(f"{pointers[0]} {Identity(files[pointers[0]]).complaint(f'a {wanted.noun}')}")
    if others := _of(files, GRAPHS) + _of(files, {Kind.NETWORKS, *_TABLES, *_DATA}):
        other = Identity(files[others[0]])
        raise Error(f"{folder}, once unpacked, {other.complaint(f'a {wanted.noun}')}")
    raise Error(
        f"{folder} has no {wanted.noun} in it: it holds {_listed(list(files), folder)}. Check "
        "that this is the file you meant."
    )


def _tensorflow_models(files: Files, kinds: Set[Kind]) -> list[Path]:
    """The outermost folders with files of these kinds. A file that is alone stands for itself."""
    homes: dict[Path, list[Path]] = {path.parent: [] for path in _of(files, kinds)}
    # A state file may name a step in a folder below it.
    tables = [path for path in _of(files, _TABLES) if path.parent in homes]
    above = {folder for path in tables for folder in path.parents}
    homes |= {path.parent: [] for path in _of(files, {Kind.STATE_FILE}) if path.parent in above}
    for path in _of(files, {*kinds, *_TABLES, Kind.STATE_FILE}):
        homes.get(path.parent, []).append(path)
    return [
        home if len(held) > 1 else held[0]
        for home, held in homes.items()
        if homes.keys().isdisjoint(home.parents)
    ]


def needed_for(model: Path, files: Files) -> set[Path]:
    """TensorFlow's files refer to others. The rest are unpacked alone, without any data set."""
    if alone := [each for each in (model, *model.parents) if files.get(each) in _SELF_CONTAINED]:
        return {alone[0], Path(f"{model}.meta")}
    return {path for path, kind in files.items() if kind is not Kind.PICTURE or path == model}


def how_to_choose(example: str | Path) -> str:
    """The last sentence of an error that lists several models."""
    if (path := as_named(str(example))).startswith(UNNAMED):
        saved = path.replace(UNNAMED, "ARCHIVE", 1)
        return f"Write the archive to a file, and pass a path into it, such as {saved}."
    return f"Pass one of them, such as {path}."


def _of(files: Files, kinds: Set[Kind]) -> list[Path]:
    return sorted(path for path, kind in files.items() if kind in kinds)


def _listed(paths: list[Path], folder: Path) -> str:
    names = sorted(str(each.relative_to(folder)) for each in paths)
    return listing(names, _MAX_LISTED) or "nothing"
