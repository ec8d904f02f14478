"""Variable scopes and name scopes for torch code. Each thread has its own."""

import enum
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

from torchtfutil.base import modes
from torchtfutil.base.errors import Error
from torchtfutil.base.names import join_path
from torchtfutil.state.variable_store import VariableStore


class Reuse(enum.Enum):
    AUTO_REUSE = enum.auto()


AUTO_REUSE = Reuse.AUTO_REUSE


@dataclass(frozen=True)
class VariableScope:
    """`name` prefixes variables, and `name_scope` names layers."""

    name: str = ""
    reuse: bool | Reuse = False
    name_scope: str = ""
    # Set while a network runs: its variables, where new ones go, and its own name scope.
    _store: VariableStore | None = None
    _device: Any = None
    _root: str = ""
    # Set by `towers.device`: gives the device of a new session variable from its name.
    _placement: Callable[[str], Any] | None = None


_OUTERMOST = VariableScope()
_current: ContextVar[VariableScope] = ContextVar("scope", default=_OUTERMOST)


def get_variable_scope() -> VariableScope:
    return _current.get()


def scoped_name(name: str) -> str:
    """The full name of a tensor or a summary. A network's scopes start afresh, within the tower."""
    scope, run = _current.get(), modes.tower.get()
    tower = run.context.ns_name if run and scope._store is not None else ""
    return join_path(tower, scope.name_scope, name)


def variable_scope(
    name_or_scope: str | VariableScope, *, reuse: bool | Reuse | None = None
) -> AbstractContextManager[VariableScope]:
    """Prefix the names of variables, or enter an earlier scope again.

    `reuse=True` finds existing variables, and `AUTO_REUSE` also creates missing ones. Inner
    scopes inherit either.
    """
    outer = _current.get()
    if isinstance(name_or_scope, VariableScope):
        reuse = reuse or name_or_scope.reuse
        return entered(replace(name_or_scope, reuse=reuse, _placement=outer._placement))
    if not isinstance(name_or_scope, str):
        raise Error(f"variable_scope needs a name or a scope, not {name_or_scope!r}.")
    name, layer = join_path(outer.name, name_or_scope), join_path(outer.name_scope, name_or_scope)
    return entered(replace(outer, name=name, name_scope=layer, reuse=reuse or outer.reuse))


@contextmanager
def name_scope(name: str | None) -> Iterator[str]:
    """Name a layer without touching variable names. `None`, or a final slash, starts afresh."""
    outer = _current.get()
    start = outer.name_scope if name and not name.endswith("/") else outer._root
    with entered(replace(outer, name_scope=join_path(start, (name or "").rstrip("/")))) as scope:
        yield f"{scope.name_scope}/" if scope.name_scope else ""


def absolute_name_scope(scope: str) -> AbstractContextManager[str]:
    """Enter a name scope whatever scopes surround the call."""
    return name_scope(f"{scope}/")


def absolute_variable_scope(
    scope: str, *, reuse: bool | Reuse | None = None
) -> AbstractContextManager[VariableScope]:
    """Enter a variable scope whatever scopes surround the call."""
    outer = _current.get()
    return entered(replace(outer, name=scope, reuse=reuse or outer.reuse))


@contextmanager
def entered(scope: VariableScope) -> Iterator[VariableScope]:
    token = _current.set(scope)
    try:
        yield scope
    finally:
        _current.reset(token)
