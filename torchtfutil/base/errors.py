"""The library's error and warning, and helpers that keep their wording alike."""

import difflib
import dis
import numbers
import sys
import traceback
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch

from torchtfutil.base.addresses import without_secrets

#: The paths of unpacked archives and of downloads, with the names that the user knows them by.
temporary_names: dict[str, str] = {}


def as_named(text: str) -> str:
    """`text` with the user's names in place of temporary paths."""
    # The order puts a file before its folder.
    for path, name in sorted(temporary_names.copy().items(), reverse=True):
        text = text.replace(path, name)
    return text


class Error(Exception):
    """Base of every error that a user's file or call can cause."""

    def __init__(self, *args: Any, **options: Any) -> None:
        named = (without_secrets(as_named(x)) if isinstance(x, str) else x for x in args)
        super().__init__(*named, **options)

    def __str__(self) -> str:
        return printable(super().__str__(), keep="\n")  # messages quote strangers' files


class InternalError(Error):
    """Something failed that no check of the file or the call accounts for. See `own_fault`."""


class OptionNeeded(Error):
    """The file is in order, but the call must say more, such as which of its models is meant."""


class NetworkWarning(UserWarning):
    """A call went through, but its result may not be what was meant."""


def own_fault(doing: str, error: BaseException) -> InternalError:
    """For an exception that no check raised. `doing` is such as "reading model.pb"."""
    text = traceback.format_exception_only(error)[0][:300].rstrip(".\n")
    return InternalError(
        f"torchtfutil failed while {doing} ({text}). No check found anything wrong with your file "
        "or call, so this is a bug in torchtfutil. Please report it, with the traceback and the "
        "version of torch."
    )


@contextmanager
def owning_faults(doing: str) -> Iterator[None]:
    """For a block that runs none of the user's code, so that an accident in it must be ours."""
    try:
        yield
    except (Error, Warning, OSError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise own_fault(doing, error) from error


def is_from_check(error: BaseException) -> bool:
    """Whether the library raised it on purpose, with a `raise` statement.

    Ops reject their arguments with TensorFlow's ValueError and TypeError, which stored source
    catches, so the type alone does not tell a check from an accident.
    """
    if isinstance(error, Error):
        return not isinstance(error, InternalError)
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if last is None or isinstance(error, AssertionError):
        return False
    instruction = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]]
    return _package(last.tb_frame) == "torchtfutil" and instruction == "RAISE_VARARGS"


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def warn(message: str) -> None:
    """Issue a NetworkWarning that points at the first caller outside the library and torch."""
    frame, level = sys._getframe(), 1
    while frame.f_back and _package(frame) in ("torchtfutil", "torch"):
        frame, level = frame.f_back, level + 1
    warnings.warn(printable(without_secrets(as_named(message))), NetworkWarning, stacklevel=level)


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


def whole_number(value: Any, what: str, least: int) -> int:
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise Error(f"{what} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the nearest known names; or nothing."""
    nearest = difflib.get_close_matches(name, list(known))
    return f" Did you mean {' or '.join(map(repr, nearest))}?" if nearest else ""
