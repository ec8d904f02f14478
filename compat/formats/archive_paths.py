"""Paths that lead into archives, such as `zoo.tar.gz/ssd/model.ckpt`, and file objects.

An archive stands for the folder that it unpacks to. `Unpacker` makes that folder for a while, so
whatever reads folders reads archives. `errors.temporary_names` keeps its path out of messages.
"""

import gzip
import io
import os
import re
import shutil
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from torchtfutil.base.errors import Error, as_named, temporary_names
from torchtfutil.compat.formats import archive_choice, archives
from torchtfutil.compat.formats.archive_choice import PACKED, Wanted
from torchtfutil.compat.formats.archives import ARCHIVES, COMPRESSIONS, UNNAMED, Allowance
from torchtfutil.compat.formats.file_kinds import GRAPHS, Kind, identify, uncompressed_name

_V2_FILE = re.compile(r"\.(index|data-\d{5}-of-\d{5})$")
_MAX_LAYERS = 4  # a .tar.gz is two


class Unpacker:
    """What it has unpacked is removed when it is closed, or else with the last reference to it."""

    def __init__(self) -> None:
        #: The copies of file objects, which have no files beside them.
        self.streams: set[Path] = set()
        self._removals: list[weakref.finalize] = []
        self._unpacked: dict[Path, Path] = {}  # a graph and its checkpoint may share an archive

    def local(self, source: Any, wanted: Wanted) -> Any:
        """The path of plain files that `source` stands for. If it is one, it is left as it is.

        A compressed graph or pickle is left too: its reader decompresses it.
        """
        if hasattr(source, "read"):
            with archives.reading(source) as title:
                source = self.path_for(source, title)
        if not isinstance(source, str | bytes | os.PathLike):
            return source
        path = Path(os.path.expanduser(os.fsdecode(source)))
        if os.path.exists(path) and path.is_fifo():
            with path.open("rb") as pipe:
                return self.local(pipe, wanted)
        if (outermost := file_at(path)) is None or os.path.isfile(f"{path}.index"):
            return source
        for _ in range(_MAX_LAYERS + 1):
            allowance = Allowance(str(outermost), outermost.stat().st_size)
            if (inner := self._one_layer_in(path, wanted, allowance)) is None:
                return source
            source, path = str(inner), inner
        raise Error(f"{outermost} is packed more than {_MAX_LAYERS} times over. Unpack it.")

    def path_for(self, stream: Any, title: str) -> str:
        """Its own path if it has just been opened, or else that of a copy."""
        if own := _path_of(stream):
            return own
        path = self._new_file("graph" if title == UNNAMED else Path(title).name, title)
        Allowance(title).write(stream, path)
        self.streams.add(path)
        return str(path)

    def _one_layer_in(self, path: Path, wanted: Wanted, allowance: Allowance) -> Path | None:
        if (file := file_at(path)) is None:
            return None
        kind, member = identify(file).kind, "/".join(path.relative_to(file).parts)
        if kind in COMPRESSIONS and _needs_decompressing(file, wanted):
            return self._decompress(file, kind, allowance) / member
        if kind in (Kind.NPZ, Kind.POSSIBLE_NPZ) and member:
            kind = Kind.ZIP
        if kind is Kind.POSSIBLE_NPZ and not (wanted.takes_arrays and _is_npz(file, allowance)):
            kind = Kind.ZIP
        return self._extract(file, member, wanted, allowance) if kind in ARCHIVES else None

    def _decompress(self, file: Path, kind: Kind, allowance: Allowance) -> Path:
        if _V2_FILE.search(name := uncompressed_name(file.name)):
            raise Error(
                f"{file} is one of a checkpoint's files, compressed on its own. Unpack each of "
                "them, or pack the whole checkpoint into one tar or zip."
            )
        if file not in self._unpacked:
            self._unpacked[file] = self._new_file(name, as_named(str(file)))
            with archives.decompressing(file, kind, str(file)) as inner:
                allowance.write(inner, self._unpacked[file])
        return self._unpacked[file]

    def _extract(self, file: Path, member: str, wanted: Wanted, allowance: Allowance) -> Path:
        """Writes only plain files, so nothing leads out of the folder."""
        if file not in self._unpacked:
            self._unpacked[file] = self._new_folder(as_named(str(file)))
        top = self._unpacked[file]
        with archives.members(file) as members:
            # `top / name` would obey a drive's letter.
            paths = {name: Path(f"{top}/{name}") for name in members}
            by_name = archive_choice.kinds_of(members, allowance)
            kinds = {path: by_name[name] for name, path in paths.items()}
            chosen = archive_choice.find(top, archives.inside(member), kinds, wanted)
            needed = archive_choice.needed_for(chosen, kinds)
            for name, path in paths.items():
                if path in needed and not os.path.isfile(path):
                    allowance.write(members[name](), path)
        return chosen

    def _new_file(self, name: str, title: str) -> Path:
        path = self._new_folder(os.path.dirname(title) or os.curdir) / name
        temporary_names[str(path)] = title
        return path

    def _new_folder(self, title: str) -> Path:
        with archives.writing(title):
            folder = tempfile.mkdtemp(prefix="torchtfutil-")
        self._removals.append(weakref.finalize(self, _remove, folder))
        temporary_names[folder] = title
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


def _needs_decompressing(file: Path, wanted: Wanted) -> bool:
    """The readers of checkpoints and arrays take only plain files."""
    kind = archive_choice.kind_within(file)
    has_reader = kind in {Kind.PICKLE, *GRAPHS} or uncompressed_name(file.name).endswith(".meta")
    return kind in PACKED or (wanted.takes_arrays and not has_reader)


def _is_npz(file: Path, allowance: Allowance) -> bool:
    """Arrays beside a model, such as its latents, make no .npz file of a zip."""
    with archives.members(file) as members:
        held = set(archive_choice.kinds_of(members, allowance).values())
    models = set().union(*archive_choice.ANY_MODEL.ranks)
    return held & models <= {Kind.NPY, Kind.PICKLE}


def _remove(folder: str) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    for path in list(temporary_names):
        if path.startswith(folder):
            del temporary_names[path]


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
