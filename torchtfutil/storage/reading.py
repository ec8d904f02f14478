"""Opening a file of networks as inert records, whatever its name. No source runs here."""

import io
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from rich.filesize import decimal

from torchtfutil.compat.pickles.unpickler import StoredNetwork, read_pickle
from torchtfutil.errors import Error
from torchtfutil.network.state import field
from torchtfutil.storage.safetensors_file import is_safetensors, read_safetensors

PathOrFile = str | os.PathLike[str] | IO[bytes]


@dataclass
class StoredFile:
    title: str
    is_pickle: bool
    content: Any


def read_file(path_or_file: PathOrFile, trust: bool) -> StoredFile:
    if not isinstance(path_or_file, str | os.PathLike):
        return _read_stream(path_or_file, trust)
    title = os.fspath(path_or_file)
    if title.startswith(("http://", "https://")):
        raise Error(f"{title} is a URL. Download the file, and pass its path.")
    path = Path(os.path.expanduser(title))
    try:
        with path.open("rb") as file:
            is_pipe = not file.seekable()
            return _read(io.BytesIO(file.read()) if is_pipe else file, path, title, trust)
    except OSError as error:
        raise Error(f"Cannot read {title}: {error.strerror or error}. Check the path.") from error


def _read_stream(file: Any, trust: bool) -> StoredFile:
    if not hasattr(file, "read") or isinstance(file, io.TextIOBase):
        raise Error(
            f"Expected a path or a file opened with 'rb', not a {type(file).__name__}. Wrap bytes "
            "in io.BytesIO."
        )
    name = getattr(file, "name", None)
    title = name if isinstance(name, str) else "The file"
    try:
        can_seek = hasattr(file, "seekable") and file.seekable()
        return _read(file if can_seek else io.BytesIO(file.read()), None, title, trust)
    except (OSError, ValueError, EOFError) as error:
        raise Error(f"{title} cannot be read: {error}.") from error


def _read(file: IO[bytes], path: Path | None, title: str, trust: bool) -> StoredFile:
    start = file.tell()
    head = file.read(1024)
    if is_safetensors(head):
        file.seek(start)
        mappable = path if path and path.is_file() else None
        return StoredFile(title, False, read_safetensors(file, mappable, title))
    if not head.startswith(b"\x80"):  # the mark of pickle protocols 2 and up
        raise Error(_describe_other(head, file.seek(0, os.SEEK_END) - start, title))
    file.seek(start)
    return StoredFile(title, True, read_pickle(file, title, trust))


def _describe_other(head: bytes, size: int, title: str) -> str:
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not head:
        return f"{title} is empty. The download or copy probably failed; get it again."
    if text.startswith(b"<"):
        return (
            f"{title} is a web page ({decimal(size)}), not a network. The download probably hit a "
            "sign-in or quota page; download it again."
        )
    if text.startswith(b"version https://git-lfs"):
        return f"{title} is a Git LFS pointer, not a network. Run `git lfs pull` to get the file."
    return (
        f"{title} ({decimal(size)}) is neither a pickle (of protocol 2 to 5) nor a safetensors "
        f"file; it begins with {head[:8]!r}. If it is an archive, unpack it first."
    )


def find(content: Any, kind: type, label: str = "") -> Iterator[tuple[str, Any]]:
    """Each `kind` in nested containers, with the indices and keys that lead to it."""
    if isinstance(content, kind):
        yield label or "0", content
    elif isinstance(content, dict | list | tuple):
        for key, value in content.items() if isinstance(content, dict) else enumerate(content):
            yield from find(value, kind, f"{label}/{key}" if label else str(key))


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
