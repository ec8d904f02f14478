"""Variable scopes and name scopes, for torch code and for traced TensorFlow code alike."""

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


#: As a scope's `reuse`: find the variables that exist, and create the others.
AUTO_REUSE = Reuse.AUTO_REUSE


@dataclass(frozen=True)
class VariableScope:
    """`name` prefixes variables, and `name_scope` names layers. A network starts both afresh."""

    name: str = ""
    reuse: bool | Reuse = False
    name_scope: str = ""
    # Set while a torch network runs: its variables, where new ones go, and its own name scope.
    _store: VariableStore | None = None
    _device: Any = None
    _root: str = ""
    # Set by `towers.device`: gives the device of a new session variable from its name.
    _placement: Callable[[str], Any] | None = None
    # Set in a trace: the object that TensorFlow code holds for this scope.
    _handle: Any = None

    def nested(self, name: str, reuse: Any = None) -> "VariableScope":
        """The scope `name` inside this one. It inherits `reuse`, unless one is switched on."""
        return replace(self, name=join_path(self.name, name), reuse=reuse or self.reuse)


class ScopeStack:
    """Holds the current scope.

    Torch code has one stack in each thread, and each trace has its own, so that neither sees the
    other's scopes. `number` gives a repeated name scope its suffix, as in `Dense_1`. `prefix`
    begins the full names that the stack's users give and get.
    """

    def __init__(self, number: Callable[[str], str] = str, prefix: str = "") -> None:
        self._number, self._prefix = number, prefix
        self.current = _OUTERMOST

    @contextmanager
    def entered(self, scope: VariableScope) -> Iterator[VariableScope]:
        outer, self.current = self.current, scope
        try:
            yield scope
        finally:
            self.current = outer

    @contextmanager
    def name_scope(self, name: str | None) -> Iterator[str]:
        """A name with a final slash is absolute, and no name is the outermost scope."""
        if name and not name.endswith("/"):
            path = self._number(join_path(self.current.name_scope, name))
        else:
            within = (name or "").removeprefix(self._prefix).rstrip("/")
            path = join_path(self.current._root, within)
        with self.naming(path):
            yield f"{self._prefix}{path}/" if path else self._prefix

    def naming(self, path: str) -> AbstractContextManager[VariableScope]:
        """Enter the name scope `path` exactly as it is written."""
        return self.entered(replace(self.current, name_scope=path))


_OUTERMOST = VariableScope()
_in_thread: ContextVar[VariableScope] = ContextVar("scope", default=_OUTERMOST)


class _ThreadStack(ScopeStack):
    @property
    def current(self) -> VariableScope:
        return _in_thread.get()

    @current.setter
    def current(self, scope: VariableScope) -> None:
        _in_thread.set(scope)


# A layer of torch code runs in every step, so its name scope is never numbered.
_torch = _ThreadStack()
entered = _torch.entered


def get_variable_scope() -> VariableScope:
    """The calling thread's current scope, which `variable_scope` can enter again later."""
    return _in_thread.get()


def scoped_name(name: str) -> str:
    """The full name of a tensor or a summary. Inside a network it begins with the tower's name."""
    if not isinstance(name, str):
        raise Error(f"name must be text, not {type(name).__name__}.")
    scope, run = get_variable_scope(), modes.tower.get()
    tower = run.context.ns_name if run and scope._store is not None else ""
    return join_path(tower, scope.name_scope, name)


def current_place() -> str:
    """The full name scope. Unlike `scoped_name`, it has a network's name, as its variables do."""
    scope = get_variable_scope()
    if scope._store is None:
        return scope.name_scope
    within = scope.name_scope.removeprefix(scope._root).lstrip("/")
    with _torch.naming(join_path(str(scope._store.network_name), within)):
        return scoped_name("")


def variable_scope(
    name_or_scope: str | VariableScope, *, reuse: bool | Reuse | None = None
) -> AbstractContextManager[VariableScope]:
    """Prefix the names of variables, or enter an earlier scope again.

    `reuse=True` finds existing variables, and `AUTO_REUSE` also creates missing ones. Inner
    scopes inherit either.
    """
    outer = get_variable_scope()
    if isinstance(name_or_scope, VariableScope):
        return entered(replace(name_or_scope.nested("", reuse), _placement=outer._placement))
    if not isinstance(name_or_scope, str):
        raise Error(f"variable_scope needs a name or a scope, not {name_or_scope!r}.")
    layer = join_path(outer.name_scope, name_or_scope)
    return entered(replace(outer.nested(name_or_scope, reuse), name_scope=layer))


def name_scope(name: str | None) -> AbstractContextManager[str]:
    """Name a layer without touching variable names. `None`, or a final slash, starts afresh."""
    return _torch.name_scope(name)


def absolute_name_scope(scope: str) -> AbstractContextManager[str]:
    """Enter a name scope whatever scopes surround the call."""
    return name_scope(f"{scope}/")


def absolute_variable_scope(
    scope: str, *, reuse: bool | Reuse | None = None
) -> AbstractContextManager[VariableScope]:
    """Enter a variable scope whatever scopes surround the call."""
    outer = get_variable_scope()
    return entered(replace(outer, name=scope, reuse=reuse or outer.reuse))
