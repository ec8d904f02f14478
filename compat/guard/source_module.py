"""A module of stored source, and the guard that its rewritten code calls."""

import builtins
import functools
import sys
from collections.abc import Iterable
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

    def module(self, name: str) -> Any: ...
    def by_name(self, dotted: str) -> Any: ...


class SourceModule(StandIn):
    def __init__(self, text: str, name: str, label: str, importer: Imports) -> None:
        self.text, self.name, self.label, self.importer = text, name, label, importer
        self.globals: dict[str, Any] = {
            GUARD_KEY: self,
            "__name__": name if name not in ("", "__main__") else "stored_source",
            "__file__": f"{name or 'stored_source'}.py",
        }
        trusted = importer.trusted
        self.globals["__builtins__"] = vars(builtins) if trusted else guarded_builtins(self.globals)
        self.globals[rewriter.BUILTINS_COPY] = dict(self.globals["__builtins__"])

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
        package = self.name.removesuffix(".__init__")
        if package == self.name:
            raise AttributeError(f"{self.label} has no {name!r}")
        return self.importer.module(f"{package}.{name}")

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
        if self.importer.trusted and not isinstance(owner, StandIn):
            return getattr(owner, name)
        return attributes.read(owner, name)

    def writable(self, owner: Any, name: str) -> Any:
        if isinstance(owner, SourceModule) and not name.startswith("__"):
            return _GlobalsWriter(owner.globals)
        return owner if self.importer.trusted else attributes.writable(owner, name)

    def refuse_syntax(self, statement: str) -> NoReturn:
        supervisor.unsupported(f"the statement {statement}")

    def import_module(self, name: str) -> Any:
        return self.importer.module(name)

    def import_from(self, module_name: str, level: int, name: str) -> Any:
        if level:
            module_name = ".".join(filter(None, [*self.name.split(".")[:-level], module_name]))
        if not module_name:
            return self.importer.module(name)
        module = self.importer.module(module_name)
        if name != "*":
            if isinstance(module, StandIn) or hasattr(module, name):
                return self.attribute(module, name)
            return self.importer.module(f"{module_name}.{name}")
        if isinstance(module, StandIn):
            names = module.public_names()
        else:
            names = getattr(module, "__all__", [each for each in dir(module) if each[0] != "_"])
        wanted = [each for each in names if each.isidentifier() and each != "__builtins__"]
        self.globals.update({each: self.attribute(module, each) for each in wanted})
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
