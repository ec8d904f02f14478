"""Executing build modules, and answering their imports."""

import builtins
import importlib
import importlib.util
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NoReturn

from torchtfutil.compat import ops
from torchtfutil.compat.source import attributes, facades, operations, rewrite
from torchtfutil.compat.source.safe_builtins import guarded_builtins
from torchtfutil.compat.source.stand_ins import Inert, StandIn, opaque
from torchtfutil.compat.trace import graph, supervisor
from torchtfutil.compat.trace.dtypes import DType
from torchtfutil.compat.trace.supervisor import GUARD_KEY
from torchtfutil.compat.trace.tensor import Tensor, Variable
from torchtfutil.errors import Error

LEGACY_PACKAGES = ("tensorflow", "dnnlib", "tfutil")
# Standard modules that are often called at import, to no effect on a network.
_HARMLESS = ("argparse", "logging", "re", "time", "typing")


class Facade(StandIn):
    """A package or module whose members come from the importer's table."""

    def __init__(self, name: str, importer: "Importer") -> None:
        self._name, self._importer = name, importer

    def member(self, name: str) -> Any:
        return self._importer.from_table(f"{self._name}.{name}")

    def public_names(self) -> Iterable[str]:
        inside = (k.removeprefix(f"{self._name}.") for k in self._importer.table)
        return [name for name in inside if "." not in name]


class SourceModule(StandIn):
    """A module of source text. It is also the guard that its own rewritten code calls."""

    def __init__(self, text: str, name: str, label: str, importer: "Importer") -> None:
        self.text, self.name, self.label, self.importer = text, name, label, importer
        self.globals: dict[str, Any] = {
            GUARD_KEY: self,
            "__name__": name if name not in ("", "__main__") else "stored_source",
            "__file__": f"{name or 'stored_source'}.py",
        }
        trusted = importer.trusted
        self.globals["__builtins__"] = vars(builtins) if trusted else guarded_builtins(self.globals)

    def execute(self) -> None:
        watcher = supervisor.current()
        was_importing, watcher.importing = watcher.importing, True
        try:
            with graph.tracing(None):
                exec(rewrite.compile_source(self.text, self.label), self.globals)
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

    # The rest is called by rewritten code.

    binary = staticmethod(operations.binary)

    def tick(self) -> bool:
        supervisor.spend(supervisor.STEPS)
        return True

    def caught(self) -> None:
        """A handler may not swallow a refusal, an interrupt, or the end of stack or memory."""
        self.tick()
        error = sys.exception()
        if isinstance(error, RecursionError | MemoryError | KeyboardInterrupt):
            raise error

    def attribute(self, owner: Any, name: str) -> Any:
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
        wanted = [each for each in names if each.isidentifier()]
        self.globals.update({each: self.attribute(module, each) for each in wanted})
        return None


class _GlobalsWriter:
    def __init__(self, module_globals: dict[str, Any]) -> None:
        self.__dict__ = module_globals


class Importer:
    """The modules of one network and its components.

    `siblings` maps dotted names to text, with `.__init__` after a package's name. Those that are
    read from `folder` are added, so that they are saved with the network. With `only`, just that
    package is read from there.
    """

    def __init__(
        self, siblings: Mapping[str, str], folder: Path | None, trusted: bool, only: str = ""
    ) -> None:
        self.siblings, self.folder, self.trusted, self._only = dict(siblings), folder, trusted, only
        self.table = {**ops.MEMBERS, **facades.numpy_members()}
        self.table |= {} if trusted else facades.standard_members()
        self.table |= {f"tensorflow.{c.__name__}": opaque(c) for c in (Tensor, Variable, DType)}
        self._packages = {
            key[:index] for key in self.table for index, c in enumerate(key) if c == "."
        }
        self._loaded: dict[str, Any] = {}

    def module(self, name: str) -> Any:
        supervisor.spend(supervisor.STEPS, 100)
        root = name.partition(".")[0]
        if root in self._packages:
            return self.from_table(name)
        if name not in self._loaded:
            is_standard = root in sys.stdlib_module_names
            if is_standard or not self._load_sibling(name):
                self._loaded[name] = self._outside(name, root in _HARMLESS or not is_standard)
        return self._loaded[name]

    def from_table(self, name: str) -> Any:
        name = name.replace("tensorflow.compat.v1", "tensorflow", 1)
        if name in self.table:
            return self.table[name]
        if name in self._packages or name == "tensorflow.compat":
            return Facade(name, self)
        if name.partition(".")[0] in LEGACY_PACKAGES:
            return Inert(name.replace("tensorflow", "tf", 1), supervisor.unsupported, may_wait=True)
        return self._outside(name, may_wait=False)

    def _outside(self, name: str, may_wait: bool) -> Any:
        """A real module or NumPy member under `trust`, and otherwise nothing."""
        if not self.trusted:
            return Inert(name, _refuse_outside, may_wait)
        try:
            parent, _, last = name.rpartition(".")
            if parent == "numpy":
                return getattr(importlib.import_module(parent), last)
            return importlib.import_module(name)
        except (ImportError, AttributeError) as error:
            return _failed_import(name, f"{error}.")

    def _load_sibling(self, name: str) -> bool:
        for key in (name, f"{name}.__init__"):
            if (text := self._sibling_text(key)) is not None:
                # Registered first, so that circular imports end.
                self._loaded[name] = module = SourceModule(text, key, key, self)
                self.siblings[key] = text
                with supervisor.postponing_failure() as failures:
                    module.execute()
                if failures:
                    self._loaded[name] = _failed_import(name, failures[0])
                return True
        return False

    def _sibling_text(self, key: str) -> str | None:
        if key in self.siblings:
            return self.siblings[key]
        parts = key.split(".")
        if self.folder is None or self._only not in ("", parts[0]):
            return None
        if not all(part.isidentifier() for part in parts):  # so that none can leave the folder
            return None
        path = self.folder.joinpath(*parts).with_suffix(".py")
        if path.is_file():
            return read_source(path)
        return "" if parts[-1] == "__init__" and path.parent.is_dir() else None


def read_source(path: Path) -> str:
    try:
        return importlib.util.decode_source(path.read_bytes())
    except (OSError, SyntaxError, UnicodeDecodeError) as error:
        raise Error(f"Cannot read {path} as Python source: {error}.") from error


def _refuse_outside(name: str) -> NoReturn:
    remedy = "If that is one of the project's own modules, pass its folder as source_path=."
    if name.partition(".")[0] in (*sys.stdlib_module_names, "numpy"):
        supervisor.forbid(f"use {name}")
    supervisor.refuse(
        f"uses {name}, which the file does not hold", f"{remedy} {supervisor.TRUST_HINT}"
    )


def _failed_import(name: str, reason: str) -> Inert:
    def refuse(used: str) -> NoReturn:
        supervisor.refuse(f"uses {used}", f"Importing {name} failed: {reason}")

    return Inert(name, refuse, may_wait=True)
