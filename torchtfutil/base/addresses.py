"""Telling URLs and hub names from paths, and showing them without their secrets."""

import os
import re
from typing import Any
from urllib.parse import unquote

# `pathlib` leaves one slash of the two.
_ADDRESS = re.compile(r"(?i)(https?|hf)://?(?=[^/])")
_URL = re.compile(r"(?i)\b(https?://?)(?:[^\s/]*@)?([^\s?]*)(?:\?([^\s#]*[^\s#.,:;)'\"]))?")
#: Keys of a query that only say which file is meant.
_HARMLESS_KEYS = ("id", "export", "download", "raw", "dl", "usp")


def as_address(source: Any) -> str | None:
    """The text of an http or https URL, or of an `hf://` name. `None` for anything else."""
    text = os.fsdecode(source) if isinstance(source, str | os.PathLike) else ""
    start = _ADDRESS.match(text)
    return f"{start[1].lower()}://{text[start.end() :].strip()}" if start else None


def without_secrets(text: str) -> str:
    """`text` without the user and password of any URL in it, and with their queries masked."""

    def masked(pair: str) -> str:
        key, has_value, _ = pair.partition("=")
        return pair if key in _HARMLESS_KEYS else f"{key}=***" if has_value else "***"

    def shown(url: re.Match[str]) -> str:
        query = "?" + "&".join(map(masked, url[3].split("&"))) if url[3] else ""
        return url[1] + url[2] + query

    return _URL.sub(shown, text)


def file_name(address: str) -> str:
    """The last part of its path, made safe to use as a file's name."""
    last = re.split("[?#]", without_secrets(address))[0].rstrip("/").rpartition("/")[2]
    return re.sub(r"[^\w.-]", "_", unquote(last), flags=re.ASCII)[-100:].lstrip(".") or "download"
