"""Regular expressions for stored source.

A match cannot be interrupted, so one that could backtrack for too long is refused first.
"""

import functools
import math
import re
from collections.abc import Callable
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from torchtfutil.base.structures import TUPLES
from torchtfutil.compat.guard.stand_ins import Members
from torchtfutil.compat.guard.value_sizes import afford, ticking
from torchtfutil.compat.ir import supervisor
from torchtfutil.compat.ir.exposed import names

_MAX_TRIES = 2e9
_MAX_PATTERN_LENGTH = 10_000
_FLAGS = names("A ASCII I IGNORECASE M MULTILINE S DOTALL U UNICODE X VERBOSE")
_KNOWN_FLAGS = int(re.A | re.I | re.M | re.S | re.U | re.X)  # not DEBUG, which prints
# The position of `flags` among the arguments that follow the pattern.
_FUNCTIONS = {
    **dict.fromkeys(names("match search fullmatch findall finditer"), 1),
    "split": 2,
    "sub": 3,
    "subn": 3,
}


def members() -> dict[str, Any]:
    table: dict[str, Any] = {name: int(getattr(re, name)) for name in _FLAGS}
    table |= {name: _module_function(name) for name in _FUNCTIONS}
    table |= {"compile": _compile, "escape": re.escape}
    return {f"re.{name}": member for name, member in table.items()}


def _compile(pattern: Any, flags: int = 0) -> Members:
    if isinstance(pattern, Members):
        return pattern
    if len(pattern) > _MAX_PATTERN_LENGTH:
        supervisor.forbid(f"use a regular expression of over {_MAX_PATTERN_LENGTH:,} characters")
    compiled = re.compile(pattern, flags & _KNOWN_FLAGS)
    methods = {name: _method(compiled, name) for name in _FUNCTIONS}
    return Members("a regular expression", {**methods, "pattern": pattern})


def _module_function(name: str) -> Callable[..., Any]:
    def call(pattern: Any, *args: Any, flags: int = 0, **kwargs: Any) -> Any:
        position = _FUNCTIONS[name]
        compiled = _compile(pattern, args[position] if len(args) > position else flags)
        return compiled.member(name)(*args[:position], **kwargs)

    return call


def _method(compiled: re.Pattern[str], name: str) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        texts = [len(each) for each in (*args, *kwargs.values()) if isinstance(each, str | bytes)]
        length = max(texts, default=0) + 1
        if length * _tries(_parsed(compiled), length) * len(compiled.pattern) > _MAX_TRIES:
            supervisor.forbid("match a regular expression that could take very long")
        afford(64 * (compiled.groups + 1) * math.prod(size + 1 for size in texts))
        result = getattr(compiled, name)(*args, **kwargs)
        return ticking(result) if name == "finditer" else result

    return call


@functools.lru_cache(maxsize=64)
def _parsed(compiled: re.Pattern[str]) -> Any:
    return _parser.parse(compiled.pattern, compiled.flags)


def _tries(sequence: Any, length: int) -> float:
    """An upper bound on the ways to match a parsed pattern at one place in a text."""
    total = 1.0
    for code, argument in sequence:
        parts = [_tries(part, length) for part in _subpatterns(argument)]
        if code.name.endswith("_REPEAT"):
            least, most, body = argument
            turns = min(most, least + length)
            # All turns together read the text once, so the body branches at most once a character.
            ways = _power(parts[0], turns)
            if parts[0] > 1:
                ways = min(ways, _power(_choices(body) + 1, least + length))
            total *= ways * (turns - least + 1) * (1 + least / 1000)
        else:
            total *= sum(parts) or 1
    return total


def _choices(sequence: Any) -> int:
    """The number of branches and repeats, with those of a counted repeat for each turn."""
    total = 0
    for code, argument in sequence:
        parts = _subpatterns(argument)
        turns = max(argument[0], 1) if code.name.endswith("_REPEAT") else 1
        own = 1 if code.name.endswith("_REPEAT") else max(len(parts) - 1, 0)
        total += own + turns * sum(map(_choices, parts))
    return total


def _subpatterns(argument: Any) -> list[Any]:
    return [each for each in TUPLES.leaves(argument) if isinstance(each, _parser.SubPattern)]


def _power(base: float, exponent: int) -> float:
    return math.exp(min(math.log(base) * exponent, 100))
