"""Budgets for running stored source, and refusals that the source cannot swallow."""

import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from types import FrameType
from typing import NoReturn

from torchtfutil.errors import Error

# Marks the globals of stored source. It is no identifier, so the source cannot name it.
GUARD_KEY = "<guard>"

MAX_STEPS = 2_000_000
MAX_OPERATIONS = 200_000
MAX_ARRAY_BYTES = 2**30
MAX_VARIABLE_BYTES = 2**34
_LIMITS = {
    "loop turns and calls": MAX_STEPS,
    "graph operations": MAX_OPERATIONS,
    "bytes of arrays, lists and text": MAX_ARRAY_BYTES,
    "bytes of variables": MAX_VARIABLE_BYTES,
}
STEPS, OPERATIONS, ARRAY_BYTES, VARIABLE_BYTES = _LIMITS
TRUST_HINT = "If you trust the file, load it with trust=True (--trust on the command line)."


class Refusal(Error):
    """The guard forbids something, or it is not supported. The message is complete."""


class SourceFailure(Error):
    """Stored source raised an exception. The message is complete."""


@dataclass
class Supervisor:
    """Watches one import or trace, with all the traces nested in it."""

    subject: str
    trusted: bool
    spent: dict[str, int]
    refusal: Refusal | None = None
    importing: bool = False


_active: ContextVar[Supervisor | None] = ContextVar("supervisor", default=None)
# Networks share module globals and trace caches, so only one thread runs source at a time.
lock = threading.RLock()


@contextmanager
def supervised(subject: str, trusted: bool) -> Iterator[Supervisor]:
    """Run source. Whatever goes wrong leaves the outermost block as an `Error` with its line."""
    if outer := _active.get():
        yield outer
        return
    supervisor = Supervisor(subject, trusted, dict.fromkeys(_LIMITS, 0))
    token = _active.set(supervisor)
    try:
        with lock:
            yield supervisor
        check()
    except Exception as error:
        if supervisor.refusal is not None and supervisor.refusal is not error:
            raise supervisor.refusal from None
        if isinstance(error, Error):
            raise
        raise SourceFailure(f"{subject} cannot be built: {explain(error)}") from error
    finally:
        _active.reset(token)


def current() -> Supervisor:
    if (supervisor := _active.get()) is None:
        raise Error("Stored source ran outside a network build.")
    return supervisor


def check() -> None:
    """Raise again a refusal that the source has caught."""
    if refusal := current().refusal:
        raise refusal


def spend(resource: str, amount: int = 1) -> None:
    supervisor = current()
    if supervisor.refusal:
        raise supervisor.refusal
    supervisor.spent[resource] += max(amount, 0)
    if supervisor.spent[resource] > _LIMITS[resource] and not supervisor.trusted:
        forbid(f"use more than {_LIMITS[resource]:,} {resource}")


def forbid(action: str) -> NoReturn:
    refuse(f"tried to {action}", f"The guard does not allow that. {TRUST_HINT}")


def unsupported(what: str) -> NoReturn:
    remedy = "`torchtfutil inspect --source FILE` prints that source."
    refuse(f"uses {what}, which is not supported", remedy)


def refuse(problem: str, remedy: str) -> NoReturn:
    supervisor = current()
    where = f" ({place})" if (place := location()) else ""
    if supervisor.refusal is None:
        supervisor.refusal = Refusal(f"{supervisor.subject} {problem}{where}. {remedy}")
    raise supervisor.refusal


@contextmanager
def postponing_failure() -> Iterator[list[str]]:
    """For code that may never be needed: a failure ends the block, and is left in the list."""
    check()
    failures: list[str] = []
    try:
        yield failures
        check()
    except Exception as error:
        supervisor = current()
        failures.append(str(supervisor.refusal or explain(error)))
        supervisor.refusal = None
        for resource in _LIMITS:  # a spent budget is never forgiven
            spend(resource, 0)


def location() -> str:
    """The line of stored source that is running."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and GUARD_KEY not in frame.f_globals:
        frame = frame.f_back
    return "" if frame is None else _place(frame, frame.f_lineno)


def explain(error: BaseException) -> str:
    frames = [each for each in traceback.walk_tb(error.__traceback__) if _is_source(each[0])]
    where = f" ({_place(*frames[-1])})" if frames else ""
    text = str(error).rstrip(".")[:600]
    return (
        f"{type(error).__name__}{': ' if text else ''}{text}{where}. Check the arguments; "
        "`torchtfutil inspect --source FILE` prints a file's source."
    )


def _is_source(frame: FrameType) -> bool:
    return GUARD_KEY in frame.f_globals


def _place(frame: FrameType, line: int) -> str:
    return f"{frame.f_code.co_filename.strip('<>')}, line {line}"
