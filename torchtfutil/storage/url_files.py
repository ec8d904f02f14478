"""The cache of models from URLs. Each has a folder of its own, so no two models' files meet."""

import posixpath
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import SplitResult, unquote

from torchtfutil.base.addresses import file_name, without_secrets
from torchtfutil.base.cache_folder import cache_folder
from torchtfutil.base.errors import temporary_names
from torchtfutil.base.files import atomic_write
from torchtfutil.compat.formats import archives
from torchtfutil.compat.formats.archive_choice import kind_within
from torchtfutil.compat.formats.checkpoints import bundle
from torchtfutil.storage import downloader
from torchtfutil.storage.downloader import Refused

_ARCHIVE = re.compile(r"(?i)(.+?\.(?:zip|tar|tgz|tar\.(?:gz|bz2|xz)))/(.+)")
_CHECKPOINT_FILE = re.compile(r"(.+)\.(meta|index|data-\d{5}-of-\d{5})")
#: It is written once all files are there, and holds their size once they have opened as a model.
_RECORD = ".record"


class _Reading(NamedTuple):
    """One way to read a URL: the file to ask for, and the member meant if that is an archive."""

    parts: SplitResult
    member: str = ""

    @property
    def folder(self) -> Path:
        key = self.parts._replace(netloc=self.parts.netloc.rpartition("@")[2]).geturl()
        return cache_folder("downloads") / downloader.digest(key)

    @property
    def file(self) -> Path:
        return self.folder / file_name(self.parts.geturl())


class UrlFiles:
    """The local copy of a URL, which is downloaded unless it is cached."""

    def __init__(self, url: str) -> None:
        reading = _present(_readings(url))
        self._folder, self._record = reading.folder, reading.folder / _RECORD
        self.path = reading.file / archives.inside(reading.member)
        parts = reading.parts
        home = parts._replace(path=posixpath.dirname(parts.path), query="")
        temporary_names[str(self._folder)] = without_secrets(home.geturl())
        title = without_secrets(parts.geturl())
        # Errors give a member as the archive's title, a slash and its name. That must be a URL.
        is_plain = not parts.query and _ARCHIVE.fullmatch(f"{parts.path}/member")
        needs_mark = not is_plain and kind_within(reading.file) in archives.ARCHIVES
        temporary_names[str(reading.file)] = f"{title}#" if needs_mark else title

    def keep(self) -> None:
        with suppress(OSError):  # a cache may be read-only
            if not self._has_opened():
                self._record.write_text(self._size())

    def drop_if_bad(self) -> None:
        """After a failure. If these very files have opened before, the fault is not theirs."""
        with suppress(OSError):
            if not self._has_opened():
                self._record.unlink()
                shutil.rmtree(self._folder)

    def _has_opened(self) -> bool:
        return self._record.read_text() == self._size()

    def _size(self) -> str:
        return str(sum(each.stat().st_size for each in self._folder.rglob("[!.]*")))


def _readings(url: str) -> list[_Reading]:
    """Only the server knows whether `a.zip/b` is a member, or `model.ckpt` a prefix."""
    parts = downloader.split_url(url)
    member = unquote(parts.fragment) if parts.fragment.startswith("/") else ""
    parts = parts._replace(fragment="")
    readings = [_Reading(parts, member)]
    if inside := _ARCHIVE.fullmatch(parts.path):
        readings.append(_Reading(parts._replace(path=inside[1]), unquote(inside[2])))
    elif re.search(r"(/[^/.]+|\.ckpt|-\d+)$", parts.path) and not parts.query:
        readings.append(_Reading(parts._replace(path=f"{parts.path}.index")))
    return readings


def _present(readings: list[_Reading]) -> _Reading:
    def is_cached(reading: _Reading) -> bool:
        return (reading.folder / _RECORD).is_file() and reading.file.is_file()

    if cached := next(filter(is_cached, readings), None):
        return cached
    refusals = []
    for reading in readings:
        try:
            with downloader.turn_at(str(reading.folder)):
                if not is_cached(reading):
                    _download(reading)
            return reading
        except Refused as refusal:
            refusals.append(refusal)
    raise refusals[-1 if readings[-1].member else 0]


def _download(reading: _Reading) -> None:
    try:
        downloader.download_to(reading.parts.geturl(), reading.file)
        _download_companions(reading)
        with atomic_write(reading.folder / _RECORD):
            pass
    except BaseException:
        shutil.rmtree(reading.folder, ignore_errors=True)
        raise


def _download_companions(reading: _Reading) -> None:
    """A checkpoint or a SavedModel is several files. Their reader names any that it misses."""

    def fetch(name: str) -> None:
        path = posixpath.join(posixpath.dirname(reading.parts.path), name)
        if not (target := reading.folder / name).exists():
            downloader.download_to(reading.parts._replace(path=path).geturl(), target)

    member = _CHECKPOINT_FILE.fullmatch(reading.file.name)
    if member or reading.file.name == "saved_model.pb":
        prefix = member[1] if member else "variables/variables"
        with suppress(Refused):
            fetch(f"{prefix}.index")
            count = bundle.shard_count(str(reading.folder / prefix))
            for number in range(count):
                fetch(bundle.shard_path(prefix, number, count).as_posix())
            if member:
                fetch(f"{prefix}.meta")
