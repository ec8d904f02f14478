"""The text file called `checkpoint`, which names the newest checkpoint of its folder."""

import os
import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from torchtfutil.base.errors import warn
from torchtfutil.compat.formats.file_kinds import as_text

NAME = "checkpoint"
_CURRENT = "model_checkpoint_path"
_MAX_BYTES = 1 << 24
# Not protobuf's parser: that refuses a Windows path typed with single backslashes.
_ENTRY = re.compile(
    r"""^[^\S\n]*(model_checkpoint_path|all_model_checkpoint_paths)[^\S\n]*:[^\S\n]*"""
    r"""(?:"((?:[^"\\\n]|\\.)*)"|'((?:[^'\\\n]|\\.)*)'|(\S.*))""",
    re.MULTILINE,
)

#: The ways to read one entry: with its escapes undone, and as it was typed.
Spellings = list[str]


def read_state(path: Path) -> list[Spellings]:
    """The checkpoints that it names, newest first. Nothing, if it is no state file.

    A byte that is no Unicode becomes U+FFFD. `paths` refuses such a name if it needs it.
    """
    try:
        with path.open("rb") as file:
            text = as_text(file.read(_MAX_BYTES), "replace").replace("\r", "\n")
    except OSError:
        return []
    lines = _ENTRY.findall(text)[::-1]
    entries = [(key, value) for key, *forms in lines if (value := "".join(forms).strip())]
    entries.sort(key=lambda entry: entry[0] != _CURRENT)
    if entries and entries[0][0] != _CURRENT:
        warn(f'{path} has no line {_CURRENT}: "NAME", so the last that it lists counts as current.')
    return [_spellings(value) for _, value in entries]


def _spellings(value: str) -> Spellings:
    with suppress(ValueError), warnings.catch_warnings(action="ignore"):
        return [os.fsdecode(value.encode().decode("unicode_escape").encode("latin-1")), value]
    return [value]


def state_text(names: Sequence[str]) -> bytes:
    """For checkpoints beside the file, oldest first."""
    from google.protobuf.text_encoding import CEscape  # slow to import

    quoted = [f'"{CEscape(os.fsencode(name), as_utf8=False)}"' for name in names]
    lines = [f"model_checkpoint_path: {quoted[-1]}\n"]
    return "".join(lines + [f"all_model_checkpoint_paths: {each}\n" for each in quoted]).encode()
