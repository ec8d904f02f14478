"""A module of stored source, and the guard that its rewritten code calls."""

import builtins
import functools
import sys
from collections.abc import Iterable, Mapping
from types import FrameType
from typing import Any, NoReturn, Protocol

from torchtfutil.base import keywords
from torchtfutil.base.errors import Error
from torchtfutil.compat.guard import (
    attributes,
    calls,
    guarded_operators,
    keyword_reads,
    missing_names,
    ownership,
    rewriter,
    texts,
    value_sizes,
)
from torchtfutil.compat.guard.feature_probes import Probes
from torchtfutil.compat.guard.presence import Guesses, Presence
from torchtfutil.compat.guard.safe_builtins import guarded_builtins
from torchtfutil.compat.guard.stand_ins import StandIn
from torchtfutil.compat.ir import supervisor
from torchtfutil.compat.ir.supervisor import GUARD_KEY
from torchtfutil.compat.trace import tracer

# The source's handlers never run for these. GeneratorExit is among them because a dropped generator
# may be closed at any time, and Python prints whatever it raises then.
_UNSTOPPABLE = (RecursionError, MemoryError, KeyboardInterrupt, GeneratorExit)


class Imports(Protocol):
    """The `Importer` that made a module, and that answers its imports."""

    trusted: bool
    siblings: dict[str, str]
    guesses: Guesses

    def module(self, name: str) -> Any: ...
    def by_name(self, dotted: str) -> Any: ...
    def presence(self, name: str) -> Presence: ...


class SourceModule(StandIn):
    def __init__(self, text: str, name: str, label: str, importer: Imports) -> None:
        self.text, self.name, self.label, self.importer = text, name, label, importer
        self.globals: dict[str, Any] = {
            GUARD_KEY: self,
            "__name__": name if name not in ("", "__main__") else "stored_source",
            "__file__": f"{name or 'stored_source'}.py",
        }
        self.path = name.removesuffix(".__init__")
        self._probes = probes = Probes(importer.trusted, importer.guesses)
        self._absent_stars: list[str] = []  # absent modules from which it imports `*`
        table = vars(builtins) if importer.trusted else guarded_builtins(self.globals, probes)
        self.globals |= {"__builtins__": table, rewriter.BUILTINS_COPY: dict(table)}
        # Trusted source has the real built-ins, and gets ours as it calls one of these.
        self._probe_for = {id(table[key]): ours for key, ours in probes.builtins.items()}

    def execute(self, part: str | None = None) -> None:
        """Runs its text, or that `part` of it."""
        watcher = supervisor.current()
        supervisor.require(supervisor.CHARACTERS, len(self.text))
        was_importing, watcher.importing = watcher.importing, True
        try:
            with tracer.tracing(None):
                text = self.text if part is None else part
                exec(rewriter.compile_source(text, self.label), self.globals)
        finally:
            watcher.importing = was_importing

    def member(self, name: str) -> Any:
        if name in self.globals and name.isidentifier() and name != "__builtins__":
            return self.globals[name]
        if self.path == self.name:
            raise AttributeError(f"{self.label} has no {name!r}")
        return self.importer.module(f"{self.path}.{name}")

    def presence(self, name: str) -> Presence:
        if name in self.globals and name.isidentifier():
            return Presence.PRESENT
        self.note_undefined(name)
        is_package = self.path != self.name
        return self.importer.presence(f"{self.path}.{name}") if is_package else Presence.ABSENT

    def namespace(self) -> Mapping[str, Any]:
        return attributes.Namespace(self.globals)

    def note_undefined(self, name: str) -> None:
        """A `from absent import *` might have defined it."""
        for module in self._absent_stars:
            self.importer.guesses.add(f"{module}.{name}")

    def public_names(self) -> Iterable[str]:
        names = [name for name in self.globals if name.isidentifier() and name[0] != "_"]
        return [f"{name}" for name in self.globals.get("__all__", names)]

    def unsupported_names(self, line: int) -> dict[str, str]:
        """For the supervisor: what the function at this line might have gone on to need."""
        found = missing_names.named_after(self.text.removeprefix("\ufeff"), line, self.globals)
        return {name: f"{self.label}, line {number}" for name, number in found.items()}

    # The rest is called by rewritten code.

    compared = staticmethod(guarded_operators.compared)
    formatted = staticmethod(texts.formatted)
    items = guarded_operators.Items
    loaded = staticmethod(keyword_reads.loaded)
    spread = staticmethod(value_sizes.spread)
    weighed = staticmethod(value_sizes.weighed)

    def binary(self, name: str, a: Any, b: Any) -> Any:
        return missing_names.attempt(guarded_operators.binary, name, a, b)

    def callee(self, function: Any) -> Any:
        if probe := self._probe_for.get(id(function)):  # which may be given a missing name
            return functools.partial(calls.call, probe)
        if calls.is_direct(function):
            return function
        return functools.partial(missing_names.attempt, calls.call, function)

    def joined(self, *parts: str) -> str:
        return "".join(value_sizes.weighed(parts))

    def tick(self, steps: int = 1) -> bool:
        if supervisor.current() is supervisor.PROGRAM and not self.importer.trusted:
            raise Error("Stored source ran outside a network build.")
        supervisor.spend(supervisor.STEPS, steps)
        return True

    def caught(self) -> None:
        """Runs first in each `except` and `finally`, to raise again what source may not catch."""
        error = sys.exception()
        if type(error) is NameError and type(error.name) is str:
            self.note_undefined(error.name)
        # The exception may be one that the code around the network is handling.
        if not (isinstance(error, _UNSTOPPABLE) and _was_caught_in(error, sys._getframe(1))):
            self.tick()
        elif not self.importer.trusted:
            raise error

    def managed(self, manager: Any) -> Any:
        is_watched = ownership.is_source_class(type(manager)) and not self.importer.trusted
        return _Manager(manager) if is_watched else manager

    def attribute(self, owner: Any, name: str) -> Any:
        if name in ("items", "values") and isinstance(owner, dict):
            keywords.note_read(dict.keys(owner))  # its values are taken without their names
        return self._probes.read(owner, name)

    def writable(self, owner: Any, name: str) -> Any:
        if isinstance(owner, SourceModule) and not name.startswith("__"):
            return _GlobalsWriter(owner.globals)
        return owner if self.importer.trusted else attributes.writable(owner, name)

    def refuse_syntax(self, statement: str) -> NoReturn:
        supervisor.unsupported(f"the statement {statement}")

    def import_module(self, name: str) -> Any:
        self._probes.raise_if_absent(self.importer.presence(name), name, ModuleNotFoundError)
        return self.importer.module(name)

    def import_from(self, module_name: str, level: int, name: str) -> Any:
        if level:
            module_name = ".".join(filter(None, [*self.name.split(".")[:-level], module_name]))
        if not module_name:
            return self.import_module(name)
        module, dotted = self.importer.module(module_name), f"{module_name}.{name}"
        presence = self.importer.presence(module_name)
        if presence is Presence.ABSENT or name == "*":
            self._probes.raise_if_absent(presence, module_name, ModuleNotFoundError)
        if name != "*":
            if not isinstance(module, StandIn):
                is_member = hasattr(module, name)
                return getattr(module, name) if is_member else self.import_module(dotted)
            error = ModuleNotFoundError if presence is Presence.GUESSED_ABSENT else ImportError
            self._probes.raise_if_absent(module.presence(name), dotted, error)
            return module.member(name)
        if presence is Presence.GUESSED_ABSENT and module_name not in self._absent_stars:
            self._absent_stars.append(module_name)
        if isinstance(module, StandIn):
            names = module.public_names()
        else:
            names = getattr(module, "__all__", [each for each in dir(module) if each[0] != "_"])
        wanted = [each for each in names if each.isidentifier() and each != "__builtins__"]
        read = module.member if isinstance(module, StandIn) else functools.partial(getattr, module)
        self.globals.update({each: read(each) for each in wanted})
        return None


def _was_caught_in(error: BaseException, frame: FrameType) -> bool:
    return error.__traceback__ is not None and error.__traceback__.tb_frame is frame


class _Manager:
    """A context manager of the source's own. It gets no traceback, which holds frames."""

    def __init__(self, manager: Any) -> None:
        self._manager = manager

    def __enter__(self) -> Any:
        return self._manager.__enter__()

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> Any:
        return not isinstance(error, _UNSTOPPABLE) and self._manager.__exit__(kind, error, None)


class _GlobalsWriter:
    def __init__(self, module_globals: dict[str, Any]) -> None:
        self.__dict__ = module_globals
