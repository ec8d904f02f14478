"""The library's error and warning, and helpers that keep their wording alike."""

import difflib
import sys
import warnings
from collections.abc import Iterable


class Error(Exception):
    """Base of every error that a user's file or call can cause."""

    def __str__(self) -> str:
        return printable(super().__str__(), keep="\n")  # messages quote strangers' files


class NetworkWarning(UserWarning):
    """A call went through, but its result may not be what was meant."""


def warn(message: str) -> None:
    """Issue a NetworkWarning that points at the first caller outside the library and torch."""
    frame, level = sys._getframe(), 1
    ours = ("torchtfutil", "torch")
    while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] in ours:
        frame, level = frame.f_back, level + 1
    warnings.warn(printable(message), NetworkWarning, stacklevel=level)


def printable(text: str, keep: str = "") -> str:
    """Text that cannot steer a terminal: control characters, except `keep`, become escapes."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)


def listing(items: Iterable[str], limit: int = 8) -> str:
    items = list(items)
    shown = ", ".join(items[:limit])
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit} more"


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the nearest known names; or nothing."""
    nearest = difflib.get_close_matches(name, list(known))
    return f" Did you mean {' or '.join(map(repr, nearest))}?" if nearest else ""
