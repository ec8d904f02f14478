"""The text file called `checkpoint`, which names the newest checkpoint of its folder."""

import codecs
import os
import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

NAME = "checkpoint"
_MAX_BYTES = 1 << 24
# Not protobuf's parser: that refuses a Windows path typed with single backslashes.
_ENTRY = re.compile(
    rb"""^[ \t]*(model_checkpoint_path|all_model_checkpoint_paths)[ \t]*:[ \t]*"""
    rb"""(?:"((?:[^"\\\n]|\\.)*)"|'((?:[^'\\\n]|\\.)*)'|(\S.*))""",
    re.MULTILINE,
)

#: The ways to read one entry: with its escapes undone, and as it was typed.
Spellings = list[str]


def read_state(path: Path) -> list[Spellings]:
    """The checkpoints that it names, newest first. Nothing, if it is no state file."""
    try:
        with path.open("rb") as file:
            text = file.read(_MAX_BYTES)
    except OSError:
        return []
    if text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = text.decode("utf-16", "replace").encode()
    text = text.removeprefix(codecs.BOM_UTF8).replace(b"\r", b"\n")
    entries = _ENTRY.findall(text)[::-1]
    entries.sort(key=lambda entry: entry[0] != b"model_checkpoint_path")
    return [_spellings(value) for _, *forms in entries if (value := b"".join(forms).strip())]


def _spellings(value: bytes) -> Spellings:
    forms = [value]
    with suppress(ValueError), warnings.catch_warnings(action="ignore"):
        forms.insert(0, value.decode("unicode_escape").encode("latin-1"))
    texts = [os.fsdecode(form) for form in forms]
    texts += [form.decode("cp1252", "replace") for form in forms]  # as Windows saves accents
    return list(dict.fromkeys(texts))


def state_text(names: Sequence[str]) -> bytes:
    """For checkpoints beside the file, oldest first."""
    from google.protobuf.text_encoding import CEscape  # slow to import

    quoted = [f'"{CEscape(os.fsencode(name), as_utf8=False)}"' for name in names]
    lines = [f"model_checkpoint_path: {quoted[-1]}\n"]
    return "".join(lines + [f"all_model_checkpoint_paths: {each}\n" for each in quoted]).encode()
