"""Which files a command may replace.

A command replaces only its own earlier output, and only if nobody has edited that since. A mark in
the file could not show an edit, and not every format has room for one. So the user's cache folder
keeps a record of each output: a digest of its bytes, and the command and sources that made it.
"""

import hashlib
import itertools
import json
import os
import shlex
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from torchtfutil.base.addresses import as_address, without_secrets
from torchtfutil.base.cache_folder import cache_folder
from torchtfutil.base.errors import Error, OptionNeeded
from torchtfutil.compat.formats.archive_paths import file_at
from torchtfutil.storage.model_sources import on_this_machine

AnyPath = str | Path


class _Record(NamedTuple):
    name: str
    origin: str
    digest: str


class Outputs:
    """The files of one command. `sources` are its models, as the user named them."""

    def __init__(self, command: str, sources: Iterable[AnyPath | None], force: bool) -> None:
        self._sources = [str(each) for each in sources if each]
        self._origin = shlex.join([command, *map(_known_as, self._sources)])
        self._force = force
        self._records: dict[Path, dict[str, _Record]] = {}

    def check(self, paths: Sequence[AnyPath], read: Iterable[AnyPath] = ()) -> None:
        """Raises unless all `paths` may be written. Even `force` replaces no source or `read`."""
        local = [on_this_machine(each) for each in self._sources if not as_address(each)]
        for source, out in itertools.product([*local, *read], paths):
            if any(os.path.samefile(a, b) for a in _files(source) for b in _files(out)):
                raise Error(f"{out} is the input itself. Choose another name for the output.")
        for path in () if self._force else paths:
            if objection := self._objection(_real(path)):
                raise OptionNeeded(
                    f"{path} {objection}. Choose another name, or add --force to replace it."
                )

    def record(self, paths: Iterable[AnyPath]) -> None:
        """Notes files that were just written. Without a cache folder, a rerun needs `force`."""
        for path in map(_real, paths):
            with suppress(OSError):
                record = _Record(path.name, self._origin, _digest(path))
                if self._records_of(path.parent).get(path.name) != record:
                    self._records[path.parent][path.name] = record
                    with _ledger(path.parent).open("a", encoding="ascii") as file:
                        file.write(f"\n{json.dumps(record)}")

    def _objection(self, path: Path) -> str | None:
        is_file = os.path.isfile(path)
        if not os.path.exists(path) or path.is_dir() or (is_file and not path.stat().st_size):
            return None  # there is nothing to lose, and no writer replaces a folder
        if not is_file or (record := self._records_of(path.parent).get(path.name)) is None:
            return "exists, and nothing shows that this command wrote it"
        try:
            if _digest(path) != record.digest:
                return "has changed since torchtfutil wrote it"
        except OSError as error:
            return f"exists, and cannot be read ({error.strerror})"
        if record.origin != self._origin:
            return f"is the result of another command (torchtfutil {record.origin})"
        return None

    def _records_of(self, folder: Path) -> dict[str, _Record]:
        if folder not in self._records:
            records = self._records[folder] = {}
            with suppress(OSError):
                for line in _ledger(folder).read_bytes().splitlines():
                    with suppress(ValueError, TypeError):  # a line that a kill has cut off
                        record = _Record(*json.loads(line))
                        records[record.name] = record
        return self._records[folder]


def _ledger(folder: Path) -> Path:
    """The records of one folder, a line each. Lines are only added, so commands can share it."""
    return cache_folder("outputs") / xxhash.xxh3_128_hexdigest(os.fsencode(folder))


def _digest(path: Path) -> str:
    method: Any = xxhash.xxh3_128
    with path.open("rb") as file:
        return hashlib.file_digest(file, method).hexdigest()


def _known_as(source: str) -> str:
    address = as_address(source)
    return without_secrets(address) if address else str(_real(source))


def _real(path: AnyPath) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))


def _files(path: AnyPath) -> list[str]:
    """The file itself, the archive that it is in, or the index if it is a checkpoint's prefix."""
    text = os.path.expanduser(path)
    return list(filter(os.path.isfile, (str(file_at(Path(text)) or text), f"{text}.index")))
