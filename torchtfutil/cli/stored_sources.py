"""What `inspect --source` shows."""

import os
import stat
import sys
from collections.abc import Iterator

from torchtfutil.base.errors import Error, printable
from torchtfutil.compat.formats.pickles.unpickler import StoredNetwork
from torchtfutil.network.stored_state import field
from torchtfutil.storage import stored_file
from torchtfutil.storage.stored_file import StoredFile


def by_text(file: StoredFile) -> dict[str, list[str]]:
    """Each different text, with the networks and modules that it belongs to."""
    users: dict[str, list[str]] = {}
    for _, stored in stored_file.find(file.content, StoredNetwork):
        for user, text in _sources(stored):
            if user not in users.setdefault(text, []):
                users[text].append(user)
    if not users:
        raise Error(f"{file.title} holds no source text.")
    return users


def print_texts(users: dict[str, list[str]]) -> None:
    for text, names in users.items():
        # A lone source gets no heading, so that its line numbers are those of error messages.
        if len(users) > 1:
            text = f"# ===== {printable(', '.join(names))} =====\n{text}\n"
        if not _writes_to_file():  # a pipe may end at a terminal
            text = "\r\n".join(printable(part, keep="\n\t") for part in text.split("\r\n"))
        sys.stdout.buffer.write(text.encode("utf-8", "backslashreplace"))
    sys.stdout.buffer.flush()


def _writes_to_file() -> bool:
    try:
        return stat.S_ISREG(os.fstat(sys.stdout.fileno()).st_mode)
    except OSError:
        return False


def _sources(stored: StoredNetwork) -> Iterator[tuple[str, str]]:
    state = stored_file.state_of(stored)
    if "build_module_src" in state:
        yield str(state.get("name")), field(state, "build_module_src", str)
    for name, text in state.get("sibling_sources", {}).items():
        if text:
            yield f"module {name}", text
    for component in stored_file.components_of(stored):
        yield from _sources(component)
