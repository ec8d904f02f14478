"""Paths that lead into archives, such as `zoo.tar.gz/ssd/model.ckpt`, and file objects.

An archive stands for the folder that it unpacks to. `Unpacker` makes that folder for a while, so
whatever reads folders reads archives, and `errors.stand_ins` keeps its name out of messages.
"""

import gzip
import io
import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Set
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

from torchtfutil.base.errors import Error, as_named, listing, stand_ins
from torchtfutil.compat.formats import archives
from torchtfutil.compat.formats.archives import ARCHIVES, COMPRESSIONS, UNNAMED, Allowance
from torchtfutil.compat.formats.file_kinds import (
    GRAPHS,
    MODEL_NOTES,
    Kind,
    identify,
    uncompressed_name,
)

_TABLES = {Kind.TABLE, Kind.CUT_TABLE}
_ARRAYS = {Kind.NPY, Kind.NPZ, Kind.SAFETENSORS}
_NETWORKS = {Kind.PICKLE, Kind.SAFETENSORS}
_POINTERS = {Kind.LFS_POINTER, Kind.ANNEX_POINTER}
_BY_ENDING = {".index": Kind.TABLE, ".meta": Kind.GRAPH, ".pb": Kind.GRAPH}
_V2_FILE = re.compile(r"\.(index|data-\d{5}-of-\d{5})$")
_MAX_NESTING = 3
_MAX_LISTED = 20


class Wanted(NamedTuple):
    """What to look for in an archive. The first of `kinds` that it has is taken."""

    noun: str
    kinds: list[Set[Kind]]

    @property
    def takes_arrays(self) -> bool:
        return any(Kind.NPY in each for each in self.kinds)


NETWORKS = Wanted("pickle or saved file", [_NETWORKS])
GRAPH = Wanted("TensorFlow graph", [GRAPHS])
VARIABLES = Wanted("checkpoint", [_TABLES | _ARRAYS, _NETWORKS])
ANY_MODEL = Wanted("model", [GRAPHS | _TABLES, _NETWORKS, _ARRAYS])


class Unpacker:
    """What it has unpacked is removed when it is closed, or else with the last reference to it."""

    def __init__(self) -> None:
        #: The copies of file objects, which have no files beside them.
        self.streams: set[Path] = set()
        self._removals: list[weakref.finalize] = []
        self._folders: dict[Path, Path] = {}

    def local(self, source: Any, wanted: Wanted) -> Any:
        """The path of plain files that `source` stands for. If it is one, it is left as it is.

        A compressed graph or pickle is left too: its reader decompresses it.
        """
        if hasattr(source, "read"):
            with archives.reading(source) as title:
                source = _path_of(source) or self.copy(source, title)
        if not isinstance(source, str | bytes | os.PathLike):
            return source
        path = Path(os.path.expanduser(os.fsdecode(source)))
        if os.path.exists(path) and path.is_fifo():
            with path.open("rb") as pipe:
                return self.local(pipe, wanted)
        if (outermost := file_at(path)) is None or os.path.isfile(f"{path}.index"):
            return source
        allowance = Allowance(str(outermost), outermost.stat().st_size)
        for _ in range(_MAX_NESTING + 1):
            if (inner := self._one_step_in(path, wanted, allowance)) is None:
                return source
            source, path = str(inner), inner
        raise Error(f"{outermost} has archives more than {_MAX_NESTING} deep. Unpack it.")

    def _one_step_in(self, path: Path, wanted: Wanted, allowance: Allowance) -> Path | None:
        if (file := file_at(path)) is None:
            return None
        kind, member = identify(file).kind, "/".join(path.relative_to(file).parts)
        if kind in COMPRESSIONS:
            with file.open("rb") as opened:
                stream, kind = archives.decompressed(opened, str(file))
                name = uncompressed_name(file.name)
                has_reader = kind in {Kind.TAR, Kind.PICKLE, *GRAPHS} or name.endswith(".meta")
                if kind is Kind.ZIP or (wanted.takes_arrays and not has_reader):
                    if _V2_FILE.search(name):
                        raise Error(
                            f"{file} is one of a checkpoint's files, compressed on its own. Unpack "
                            "each of them, or pack the whole checkpoint into one tar or zip."
                        )
                    allowance.write(stream, plain := self._stand_in(name, as_named(str(file))))
                    return plain / member
        is_zip = kind is Kind.POSSIBLE_NPZ and not wanted.takes_arrays
        is_zip |= kind in (Kind.NPZ, Kind.POSSIBLE_NPZ) and bool(member)
        if kind not in ARCHIVES and not is_zip:
            return None
        if file not in self._folders:
            self._folders[file] = self._new_folder(as_named(str(file)))
            with file.open("rb") as opened:
                archives.extract(opened, str(file), self._folders[file], allowance)
        return _named(self._folders[file], archives.inside(member), wanted)

    def copy(self, stream: Any, title: str) -> str:
        name = "graph" if title == UNNAMED else Path(title).name
        Allowance(title).write(stream, path := self._stand_in(name, title))
        self.streams.add(path)
        return str(path)

    def _stand_in(self, name: str, title: str) -> Path:
        path = self._new_folder(os.path.dirname(title) or os.curdir) / name
        stand_ins[str(path)] = title
        return path

    def _new_folder(self, title: str) -> Path:
        with archives.writing(title):
            folder = tempfile.mkdtemp(prefix="torchtfutil-")
        self._removals.append(weakref.finalize(self, _remove, folder))
        stand_ins[folder] = title
        return Path(folder)

    @property
    def has_removed_files(self) -> bool:
        return not all(each.alive for each in self._removals)

    def close(self) -> None:
        for remove in self._removals:
            remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _remove(folder: str) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    for path in list(stand_ins):
        if path.startswith(folder):
            del stand_ins[path]


def _path_of(stream: Any) -> str | None:
    """The path of a file that has just been opened, so that the files beside it can be found."""
    if isinstance(stream, io.BufferedReader | io.FileIO | gzip.GzipFile):
        with suppress(OSError, AttributeError, TypeError):  # it is no file on a disk
            is_same = os.path.samestat(os.fstat(stream.fileno()), os.stat(stream.name))
            if is_same and os.path.isfile(stream.name) and stream.tell() == 0:
                return os.fsdecode(stream.name)
    return None


def file_at(path: Path) -> Path | None:
    """The file itself, or the one that the path leads into."""
    return next(filter(os.path.isfile, [path, *path.parents]), None)


def kind_within(path: Path) -> Kind:
    """The kind of a file, or of what it holds if it is compressed."""
    if (kind := identify(path).kind) in COMPRESSIONS:
        with suppress(Error), path.open("rb") as file:  # damage is for its reader to report
            return archives.decompressed(file, str(path))[1]
    return kind


def how_to_choose(example: str | Path) -> str:
    """The last sentence of an error that lists several models."""
    if (path := as_named(str(example))).startswith(UNNAMED):
        saved = path.replace(UNNAMED, "ARCHIVE", 1)
        return f"Write the archive to a file, and pass a path into it, such as {saved}."
    return f"Pass one of them, such as {path}."


def _named(top: Path, member: str, wanted: Wanted) -> Path:
    path = top / member
    if os.path.isdir(path) and not os.path.isfile(f"{path}.index"):
        return _choose(path, wanted)
    files = _files_in(top)
    start = str(path).partition("?")[0]  # a checkpoint's prefix, or a pattern for its shards
    if file_at(path) or any(str(each).startswith(start) for each in files):
        return path
    alike = [each for each in files if each.name.startswith(path.name)]
    advice = f" {how_to_choose(alike[0])}" if alike else ""
    raise Error(f"{top} has no member {member!r}. It holds {_listed(alike or files, top)}.{advice}")


def _choose(folder: Path, wanted: Wanted) -> Path:
    """The one model at or below a folder, whatever lies beside it."""
    files = {path: kind_within(path) for path in _files_in(folder)}

    # A damaged file counts by its name, as in a folder. Otherwise another model would be taken.
    named = {path: _BY_ENDING.get(path.suffix) for path in files if path.name not in MODEL_NOTES}

    def of(kinds: Set[Kind]) -> list[Path]:
        return [path for path, kind in files.items() if kind in kinds or named.get(path) in kinds]

    steps = of({*_TABLES, Kind.STATE_FILE})
    for kinds in [*wanted.kinds, ARCHIVES]:
        choices = _models(of(kinds), steps) if kinds & (GRAPHS | _TABLES) else of(kinds)
        if len(choices) > 1:
            raise Error(
                f"{folder} holds several models: {_listed(choices, folder)}. "
                f"{how_to_choose(choices[0])}"
            )
        if choices:
            return choices[0]
    if len(files) == 1:
        return next(iter(files))  # its reader says what it is
    for other in of(_POINTERS) + of(GRAPHS | _TABLES) + of(_NETWORKS | _ARRAYS):
        found = identify(other)._replace(kind=files[other])
        raise Error(f"{other} {found.complaint(f'a {wanted.noun}')}")
    raise Error(
        f"{folder} has no {wanted.noun} in it: it holds {_listed(list(files), folder)}. Check "
        "that this is the file you meant."
    )


def _models(found: list[Path], steps: list[Path]) -> list[Path]:
    """The outermost folders that have any of the files. A file that is alone stands for itself."""
    homes: dict[Path, set[Path]] = {}
    for path in found:
        homes.setdefault(path.parent, set()).add(path)
    for path in steps:
        homes.get(path.parent, set()).add(path)
    return [
        home if len(held) > 1 else held.pop()
        for home, held in homes.items()
        if homes.keys().isdisjoint(home.parents)
    ]


def _files_in(folder: Path) -> list[Path]:
    return sorted(Path(place, name) for place, _, names in os.walk(folder) for name in names)


def _listed(paths: list[Path], folder: Path) -> str:
    return listing((str(each.relative_to(folder)) for each in paths), _MAX_LISTED) or "nothing"
