"""Budgets for running stored source, and refusals that the source cannot swallow."""

import mmap
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NoReturn

from torchtfutil.base import modes
from torchtfutil.base.errors import (
    Error,
    InternalError,
    NetworkWarning,
    is_from_check,
    own_fault,
    printable,
)
from torchtfutil.base.limits import limits
from torchtfutil.base.torch_internals import hidden_from_export

# Marks the globals of stored source. It is no identifier, so the source cannot name it.
GUARD_KEY = "<guard>"

# The resources are named after their fields in `limits`.
_UNITS = {
    "source_steps": "loop turns and calls",
    "graph_operations": "graph operations",
    "source_bytes": "bytes of arrays, lists and text",
    "variable_bytes": "bytes of variables",
    "source_seconds": "seconds of processor time",
    "integer_bits": "bits for one integer",
    "source_characters": "characters for one module",
}
STEPS, OPERATIONS, ARRAY_BYTES, VARIABLE_BYTES, SECONDS, INTEGER_BITS, CHARACTERS = _UNITS
TRUST_HINT = "If you trust the file, load it with trust=True (--trust on the command line)."
_GUARD_PACKAGES = ("torchtfutil.compat.guard.", "torchtfutil.compat.source.")
_LIBRARIES = ("torchtfutil.", "contextlib")
_CALLER_OF_SOURCE = "torchtfutil.compat.source.source_function"
_SOURCE_HINT = "`torchtfutil inspect --source FILE` prints that source."
_LOOK_INTERVAL = 0.02  # seconds between readings of processor time and memory
_LARGE = 2**20  # bytes of an allocation that calls for a reading at once


class Refusal(Error):
    """The guard forbids something, or it is not supported. The message is complete."""


class Unsupported(Refusal):
    """The trace may go on with a guess, but only to find out what else is missing."""

    #: The tensors whose values are all that is missing. A program can wait for those.
    needed: Sequence[Any] = ()


class SourceFailure(Error):
    """Stored source raised an exception. The message is complete."""


def _resident_bytes() -> int:
    try:
        with open("/proc/self/statm", "rb") as file:
            return int(file.read().split()[1]) * mmap.PAGESIZE
    except OSError:
        if sys.platform != "darwin":
            return 0
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


@dataclass
class Supervisor:
    """Watches one import or trace, with all the traces nested in it."""

    subject: str
    trusted: bool
    spent: Counter[str] = field(default_factory=Counter)
    refusal: Refusal | None = None
    exhausted: bool = False
    importing: bool = False
    #: It builds a program's graph, or imports a file into one. No stored source runs under it.
    for_program: bool = False
    #: Unsupported names that the trace reached, and others in code that it did not, with places.
    missing: dict[str, str] = field(default_factory=dict)
    suspects: dict[str, str] = field(default_factory=dict)
    start_seconds: float = field(default_factory=time.thread_time)
    start_bytes: int = field(default_factory=_resident_bytes)
    next_look: float = field(default_factory=lambda: time.monotonic() + _LOOK_INTERVAL)

    def look(self, wanted_bytes: int) -> None:
        """Measures time and memory. Counting bytes would miss small objects and freed ones."""
        self.next_look = time.monotonic() + _LOOK_INTERVAL
        require(SECONDS, time.thread_time() - self.start_seconds)
        require(ARRAY_BYTES, max(_resident_bytes() - self.start_bytes, 0) + wanted_bytes)

    def report(self) -> Unsupported:
        (first, place), *others = self.missing.items()
        problem = f"{first}, which is not supported{_in_brackets(place)}"
        if others:
            are_names = all(name.startswith("tf.") and " " not in name for name in self.missing)
            things = f"{len(self.missing)} {'TensorFlow functions' if are_names else 'things'}"
            problem = f"{things} that are not supported: {_with_places(self.missing)}"
        if later := {k: v for k, v in self.suspects.items() if k not in self.missing}:
            problem += f". The trace ended early, so it may also need {_with_places(later)}"
        return Unsupported(f"{self.subject} uses {problem}. {_SOURCE_HINT}")


_active: ContextVar[Supervisor | None] = ContextVar("supervisor", default=None)
#: In force outside stored source, where the caller of an op is the user's own program.
PROGRAM = Supervisor("The program", trusted=True, for_program=True)
# Networks share module globals and trace caches, so only one thread runs source at a time.
lock = threading.RLock()


@contextmanager
def supervised(subject: str, trusted: bool, for_program: bool = False) -> Iterator[Supervisor]:
    """Run source. Whatever goes wrong leaves the outermost block as an `Error` with its line."""
    # Trusted source may open a stranger's file, which must not share that trust.
    if (outer := _active.get()) and (trusted or not outer.trusted):
        with _ending_without_guesses(outer):
            yield outer
        return
    supervisor = Supervisor(subject, trusted, for_program=for_program)
    with lock, modes.holding(_active, supervisor), hidden_from_export():
        try:
            with _ending_without_guesses(supervisor):
                yield supervisor
        except NetworkWarning:  # the user has made warnings errors
            raise
        except Exception as error:
            failure = _as_error(supervisor, error)
            # Tracebacks print the cause, whose text the source may choose, so keep only a safe one.
            cause = error.__cause__ if failure is error else error
            is_shown = cause is not None and not isinstance(failure, Refusal) and _is_plain(cause)
            raise failure from cause if is_shown else None


@contextmanager
def _ending_without_guesses(supervisor: Supervisor) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if supervisor.missing and (frames := _source_frames(error)):
            frame, line = frames[0]
            supervisor.suspects |= frame.f_globals[GUARD_KEY].unsupported_names(line)
        raise
    check()


def _as_error(supervisor: Supervisor, error: Exception) -> Error:
    if supervisor.refusal is not None:
        return supervisor.refusal
    if supervisor.missing:
        return supervisor.report()
    if isinstance(error, Error):
        return error
    if supervisor is not PROGRAM and not _blames_source(error):
        frames = _source_frames(error)
        place = f" at {_place(*frames[-1])}" if frames else ""
        return own_fault(f"building {supervisor.subject}{place}", error)
    return SourceFailure(f"{supervisor.subject} cannot be built: {explain(error)}")


def _blames_source(error: Exception) -> bool:
    """Whether a check raised it, or the source did: by itself, or in a call that the guard made."""
    if is_from_check(error) or isinstance(error, RecursionError | MemoryError | SyntaxError):
        return True
    callers: list[str] = []
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        if GUARD_KEY in frame.f_globals:
            return all(name.startswith(_GUARD_PACKAGES) for name in callers)
        if (name := str(frame.f_globals.get("__name__"))).startswith("torchtfutil."):
            callers.append(name)
    # The arguments do not fit the build function, so that no source has run yet.
    return isinstance(error, TypeError) and callers[:1] == [_CALLER_OF_SOURCE]


def _is_plain(error: BaseException) -> bool:
    kind = type(error)  # the source's own classes can claim any module and name
    home = sys.modules.get(kind.__module__) if type(kind.__module__) is str else None
    if home is None or vars(home).get(kind.__name__) is not kind:
        return False
    is_alone = error.__cause__ is None and error.__context__ is None
    is_short_text = all(type(each) is str and len(each) < 2000 for each in error.args)
    is_ours = kind.__module__.partition(".")[0] in ("builtins", "torchtfutil")
    return is_alone and is_short_text and is_ours and "".join(error.args).isprintable()


def current() -> Supervisor:
    return _active.get() or PROGRAM


def check() -> None:
    """Raise again a refusal that the source has caught."""
    supervisor = current()
    if supervisor.refusal or supervisor.missing:
        raise supervisor.refusal or supervisor.report()


def spend(resource: str, amount: int = 1) -> None:
    """Call it before the work. Amounts add up, except `ARRAY_BYTES`, which must only fit now."""
    supervisor = current()
    if supervisor.refusal:
        raise supervisor.refusal.with_traceback(None)
    if supervisor.trusted:
        return
    wanted_bytes = amount if resource == ARRAY_BYTES else 0
    if resource != ARRAY_BYTES:
        supervisor.spent[resource] += max(amount, 0)
        require(resource, supervisor.spent[resource])
    if wanted_bytes > _LARGE or time.monotonic() > supervisor.next_look:
        supervisor.look(wanted_bytes)


def require(resource: str, amount: float) -> None:
    if amount > (limit := getattr(limits, resource)) and not current().trusted:
        current().exhausted = True
        refuse(f"tried to use more than {limit:,} {_UNITS[resource]}", limit_hint(resource))


def limit_hint(name: str) -> str:
    return (
        f"That is the guard's limit, torchtfutil.limits.{name}, which you can raise. {TRUST_HINT}"
    )


def forbid(action: str) -> NoReturn:
    refuse(f"tried to {action}", f"The guard does not allow that. {TRUST_HINT}")


def unsupported(what: str) -> NoReturn:
    supervisor = current()
    if supervisor is PROGRAM:
        raise Unsupported(f"The program uses {what}, which torchtfutil does not support.")
    supervisor.missing.setdefault(what, location())
    raise supervisor.refusal or supervisor.report()


def refuse(problem: str, remedy: str) -> NoReturn:
    supervisor = current()
    message = f"{supervisor.subject} {problem}{_in_brackets(location())}. {remedy}"
    refusal = supervisor.refusal or Refusal(message)
    if supervisor is not PROGRAM:  # which may catch it and go on
        supervisor.refusal = refusal
    raise refusal


@contextmanager
def postponing_failure() -> Iterator[list[str]]:
    """For code that may never be needed: a failure ends the block, and is left in the list."""
    spend(STEPS)
    supervisor = current()
    missing, supervisor.missing = supervisor.missing, {}
    failures: list[str] = []
    try:
        yield failures
        check()
    except Exception as error:
        if supervisor.exhausted:  # running out of a budget is never postponed
            raise
        failure = _as_error(supervisor, error)
        is_complete = isinstance(failure, Refusal | InternalError)
        failures.append(str(failure) if is_complete else explain(error))
        supervisor.refusal = None
    finally:
        supervisor.missing = missing


def source_frame() -> FrameType | None:
    """The innermost frame of stored source."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and GUARD_KEY not in frame.f_globals:
        frame = frame.f_back
    return frame


def _program_frame() -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and str(frame.f_globals.get("__name__")).startswith(_LIBRARIES):
        frame = frame.f_back
    return frame


def location() -> str:
    """The line of stored source that is running, or else that of the user's program."""
    frame = source_frame() if _active.get() else _program_frame()
    return "" if frame is None else _place(frame, frame.f_lineno)


def explain(error: BaseException) -> str:
    frames = _source_frames(error)
    where = f" ({_place(*frames[-1])})" if frames else ""
    try:
        text = printable(str(error).rstrip(".")[:600])
    except Exception:  # the source's own class may define __str__
        text = ""
    return (
        f"{type(error).__name__}{': ' if text else ''}{text}{where}. Check the arguments; "
        "`torchtfutil inspect --source FILE` prints a file's source."
    )


def _source_frames(error: BaseException) -> list[tuple[FrameType, int]]:
    frames = traceback.walk_tb(error.__traceback__)
    return [(frame, line) for frame, line in frames if GUARD_KEY in frame.f_globals]


def _place(frame: FrameType, line: int) -> str:
    return f"{frame.f_code.co_filename.strip('<>')}, line {line}"


def _in_brackets(place: str) -> str:
    return f" ({place})" if place else ""


def _with_places(places: dict[str, str]) -> str:
    """A module is named only where it differs from the one before."""
    parts, previous = [], ""
    for name, place in places.items():
        parts.append(name + _in_brackets(place.removeprefix(f"{previous}, ")))
        previous = place.rpartition(", ")[0]
    return ", ".join(parts)
