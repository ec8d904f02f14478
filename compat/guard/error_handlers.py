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
    """Whether any handler of the running source would."""
    kinds, frame = {kind.__name__ for kind in error.__mro__}, supervisor.source_frame()
    while frame is not None:
        if supervisor.GUARD_KEY in frame.f_globals and any(
            kinds & block.caught for block in _blocks_around(frame)
        ):
            return True
        frame = frame.f_back
    return False


def tests_for(error: type[Exception]) -> bool:
    """Whether the running line is plainly a test. A broad handler around real work is none."""
    kinds, frame = {kind.__name__ for kind in error.__mro__}, supervisor.source_frame()
    blocks = _blocks_around(frame) if frame else ()
    return any(each.caught & (kinds - _BROAD if each.makes_calls else kinds) for each in blocks)


def _blocks_around(frame: FrameType) -> Iterator[_Block]:
    text = frame.f_globals[supervisor.GUARD_KEY].text
    return (block for block in _blocks(text) if frame.f_lineno in block.lines)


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
