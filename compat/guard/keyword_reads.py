"""The reads of keyword arguments that only the rewritten source can report."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from torchtfutil.base import keywords, modes
from torchtfutil.base.errors import Error


class Question:
    """A dummy value for a keyword, in a trace made only to learn whether the keyword is read."""

    is_read = False


class Answered(Error):
    """Ends a trace as soon as its `Question` is known to be read."""


@dataclass
class _Call:
    function_name: str
    given: dict[str, Any]
    kept: set[str] = field(default_factory=set)
    replaced: set[str] = field(default_factory=set)


_call: ContextVar[_Call | None] = ContextVar("build function", default=None)


@contextmanager
def watching(function: Any, kwargs: Mapping[str, Any]) -> Iterator[None]:
    """Counts a keyword as unread if the function ignores it, or overwrites it before each use."""
    uses, code = keywords.uses_of(function), getattr(function, "__code__", None)
    name = "" if code is None or keywords.reads_locals(code) else code.co_name
    call = _Call(name, keywords.plain(kwargs))
    for key, value in call.given.items():
        if isinstance(value, Question) and uses.reads(key):
            value.is_read = True
            raise Answered
    try:
        with modes.holding(_call, call):
            yield
    finally:
        unread = uses.idle | (call.replaced - call.kept)
        for key in kwargs:
            if isinstance(key, keywords.Keyword):
                key.is_read &= str(key) not in unread
                if key.is_read and isinstance(value := kwargs[key], Question):
                    value.is_read = True


def loaded(function_name: str, parameter: str, value: Any) -> Any:
    """Rewritten code calls this at each use of a parameter that its function also assigns to."""
    call = _call.get()
    if call is not None and call.function_name == function_name and parameter in call.given:
        (call.kept if value is call.given[parameter] else call.replaced).add(parameter)
    return value
