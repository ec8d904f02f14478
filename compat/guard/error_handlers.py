"""Whether running source is ready for an error, as when it tests for a name in a `try` block.

A name that did not exist is an error only then. Elsewhere it is refused on use, so that a
leftover import does no harm.
"""

import ast
import functools
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

from torchtfutil.compat.ir import supervisor

_BROAD = {"Exception", "BaseException"}


class _Block(NamedTuple):
    lines: range
    caught: set[str]  # the names of the classes
    makes_calls: bool


def would_catch(error: type[Exception]) -> bool:
    """Whether a handler anywhere in the running source would catch the error."""
    frame = supervisor.source_frame()
    while frame is not None:
        if any(caught & _kinds(error) for caught, _ in _handlers(frame)):
            return True
        frame = frame.f_back
    return False


def tests_for(error: type[Exception]) -> bool:
    """Whether the running line is plainly a test. `except Exception` around a call is none."""
    frame = supervisor.source_frame()
    return frame is not None and any(
        caught & (_kinds(error) - _BROAD if makes_calls else _kinds(error))
        for caught, makes_calls in _handlers(frame)
    )


def _kinds(error: type[Exception]) -> set[str]:
    return {kind.__name__ for kind in error.__mro__}


def _handlers(frame: FrameType) -> Iterator[tuple[set[str], bool]]:
    """For each block around the frame's line: what it catches, and whether it makes calls."""
    module = frame.f_globals.get(supervisor.GUARD_KEY)
    for block in _blocks(module.text) if module else ():
        if frame.f_lineno in block.lines:
            # A name may be the module's own, as in `ERRORS = (ImportError, AttributeError)`.
            values = map(frame.f_globals.get, block.caught)
            own = (x for each in values for x in (each if type(each) is tuple else [each]))
            yield block.caught | {x.__name__ for x in own if type(x) is type}, block.makes_calls


@functools.lru_cache(maxsize=16)
def _blocks(text: str) -> list[_Block]:
    if "except" not in text and "suppress" not in text:
        return []
    nodes = ast.walk(ast.parse(text.removeprefix("\ufeff")))
    return [_block(node) for node in nodes if isinstance(node, ast.Try | ast.With)]


def _block(node: ast.Try | ast.With) -> _Block:
    if isinstance(node, ast.Try):  # a handler that raises an error has no other way to offer
        handlers = (each for each in node.handlers if not isinstance(each.body[-1], ast.Raise))
        caught = [_names(each.type) if each.type else _BROAD for each in handlers]
    else:
        caught = [found for found in map(_names, node.items) if "suppress" in found]
    makes_calls = any(isinstance(x, ast.Call) for each in node.body for x in ast.walk(each))
    lines = range(node.body[0].lineno, (node.body[-1].end_lineno or 0) + 1)
    return _Block(lines, set().union(*caught), makes_calls)


def _names(node: ast.AST) -> set[str]:
    return {getattr(each, "id", None) or getattr(each, "attr", "") for each in ast.walk(node)}
