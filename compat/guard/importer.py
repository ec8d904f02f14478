"""Answering the imports of stored source."""

import ast
import functools
import importlib
import importlib.util
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NoReturn

from torchtfutil.base.dotted_names import is_absent
from torchtfutil.base.errors import Error, warn
from torchtfutil.compat import ops
from torchtfutil.compat.guard import (
    error_handlers,
    import_aliases,
    known_names,
    numpy_facade,
    ownership,
    standard_library,
)
from torchtfutil.compat.guard.missing_names import Missing
from torchtfutil.compat.guard.presence import Guesses, Presence, shared_guesses
from torchtfutil.compat.guard.source_module import SourceModule
from torchtfutil.compat.guard.stand_ins import Inert, OpaqueClass, StandIn, opaque
from torchtfutil.compat.ir import supervisor
from torchtfutil.compat.ir.dtypes import DType, as_dtype
from torchtfutil.compat.trace.tensor import Tensor, Variable

# Standard modules that are often called at import, to no effect on a network.
_HARMLESS = ("argparse", "logging", "typing")
_LIBRARIES = sys.stdlib_module_names | {"numpy"}
_PRIVATE_PARENTS = tuple(f"tensorflow.python{p}" for p in ("", ".ops", ".framework", ".layers"))
_DTYPE = OpaqueClass(DType, as_dtype)
#: What fills the modules of a new importer. A whole program has its own way.
module_runner = ContextVar[Callable[[SourceModule], None]]("runner", default=SourceModule.execute)


class Facade(StandIn):
    """A package or module whose members come from the importer's table."""

    is_library = True

    def __init__(self, name: str, path: str, importer: "Importer") -> None:
        """`name` is the table's, and `path` the source's: `tf.compat.v1` has less than `tf`."""
        self._name, self._importer = name, importer
        self.path = path if path == "tensorflow.compat.v1" else name

    def member(self, name: str) -> Any:
        return self._importer.from_table(f"{self._name}.{name}")

    def presence(self, name: str) -> Presence:
        return self._importer.presence(f"{self.path}.{name}")

    def public_names(self) -> Iterable[str]:
        prefix = f"{import_aliases.private_package(self._name) or self._name}."
        inside = (
            key.removeprefix(prefix) for key in self._importer.table if key.startswith(prefix)
        )
        return [name for name in inside if "." not in name and not name.startswith("_")]


class _Absent(Inert):
    """A module that the file does not hold. It may be the stored module itself, by its old name."""

    def __init__(self, name: str, importer: "Importer") -> None:
        super().__init__(name, _refuse_outside, may_wait=True)
        self._importer = importer

    def member(self, name: str) -> Any:
        dotted = f"{self.name}.{name}"[:200]
        if name in ("dnnlib", "tfutil"):
            return self._importer.module(name)
        function, frame = self._importer.own_function(name), supervisor.source_frame()
        # If `f` itself calls `module.f`, it is a wrapper and means another module's function.
        if function is None or (frame and frame.f_code is function.__code__):
            return _Absent(dotted, self._importer)
        warn(
            f"The stored source uses {dotted}, and its own {name} was taken for that. If "
            f"{self.name} is another module, pass its folder as source_path=."
        )
        return function

    def presence(self, name: str) -> Presence:
        if name in ("dnnlib", "tfutil") or self._importer.own_function(name):
            return Presence.PRESENT
        known = super().presence(name)
        return Presence.GUESSED_ABSENT if known is Presence.UNKNOWN else known


class _NotInLibrary(Missing):
    """A name in dnnlib or tfutil that we lack. A fork's copy may have had it."""

    def __init__(self, name: str, importer: "Importer") -> None:
        super().__init__(name)
        self._importer = importer

    def member(self, name: str) -> "_NotInLibrary":
        return _NotInLibrary(f"{self.name}.{name}"[:200], self._importer)

    def presence(self, name: str) -> Presence:
        return self._importer.presence(f"{self.name}.{name}")


class Importer:
    """The modules of one network and its components.

    `siblings` maps dotted names to text, with `.__init__` after a package's name. Those that are
    read from `folder` are added, so that they are saved with the network. With `only`, just that
    package is read from there.
    """

    #: If the source is the user's own, a module that cannot be found is truly absent.
    is_users_own = False

    def __init__(
        self, siblings: Mapping[str, str], folder: Path | None, trusted: bool, only: str = ""
    ) -> None:
        self.siblings, self.folder, self.trusted, self._only = dict(siblings), folder, trusted, only
        self.table = {**ops.MEMBERS, **numpy_facade.members(), **self._lookups()}
        self.table |= {} if trusted else standard_library.members()
        self.table["tensorflow.Tensor"] = opaque(Tensor)
        self.table["tensorflow.Variable"] = OpaqueClass(Variable, self.table["tensorflow.Variable"])
        self.table |= dict.fromkeys(("tensorflow.DType", "tensorflow.dtypes.DType"), _DTYPE)
        self._packages = {"tensorflow.compat", *_packages_of(self.table)}
        self._loaded: dict[str, Any] = {}
        self._main: SourceModule | None = None
        self._run = module_runner.get()
        self.guesses = shared_guesses.get() or Guesses()

    def run_main(self, text: str, name: str, label: str) -> SourceModule:
        """Execute the module of the build function. `name` is empty if it is not known."""
        self._main = module = SourceModule(text, name, label, self)
        if name:
            self._loaded[name.removesuffix(".__init__")] = module
        self._run(module)
        self._collect_late_imports(module)
        return module

    def modules(self) -> list[SourceModule]:
        return [each for each in self._loaded.values() if isinstance(each, SourceModule)]

    def module(self, name: str) -> Any:
        supervisor.spend(supervisor.STEPS, 100)
        spelled, name = name, import_aliases.canonical(name, self.table)
        root = name.partition(".")[0]
        if root in self._packages:
            return self.from_table(spelled)
        if name not in self._loaded and (root in sys.stdlib_module_names or not self._load(name)):
            self._loaded[name] = self._outside(name)
        return self._loaded[name]

    def presence(self, spelled: str) -> Presence:
        """Whether the module, or the member of a facade, was there when the source first ran."""
        name = import_aliases.canonical(spelled, self.table)
        root, parent = name.partition(".")[0], name.rpartition(".")[0]
        known = Presence.of(known_names.exists(known_names.spelled_out(spelled)))
        if root in ("dnnlib", "tfutil") and known is Presence.UNKNOWN:
            return self._presence_in_library(name)
        if root in self._packages or (root in _LIBRARIES and not self.trusted):
            return known
        if not isinstance(found := self.module(name), Inert):
            return Presence.PRESENT
        if not isinstance(found, _Absent):  # its import has failed
            is_sibling = name in self.siblings or f"{name}.__init__" in self.siblings
            return Presence.UNKNOWN if is_sibling else Presence.ABSENT
        has_parent = self._sibling_text(f"{parent}.__init__") is not None
        has_parent |= self.trusted and parent in sys.modules
        is_certain = self.is_users_own or has_parent or known is Presence.ABSENT
        return Presence.ABSENT if is_certain else Presence.GUESSED_ABSENT

    def _presence_in_library(self, name: str) -> Presence:
        if name in self.table or name in self._packages or known_names.is_nvidias(name):
            return Presence.PRESENT
        if not isinstance(self._added_by_fork(name), Missing):
            return Presence.PRESENT
        texts = [text for home in _homes(name) if (text := self._sibling_text(home))]
        if any(_mentions(text, name) for text in texts):  # in a file that cannot run here
            return Presence.UNKNOWN
        return Presence.ABSENT if texts else Presence.GUESSED_ABSENT

    def from_table(self, spelled: str) -> Any:
        name = import_aliases.canonical(spelled, self.table)
        root, _, rest = name.partition(".")
        if self.trusted and name == "numpy.random":
            return self._outside(name)
        if name in self.table:
            return self.table[name]
        is_private = import_aliases.private_package(name) or name in _PRIVATE_PARENTS
        if name in self._packages or is_private:
            return Facade(name, spelled, self)
        if root == "tensorflow":
            return Missing(f"tf.{rest}")
        if root in import_aliases.LEGACY_PACKAGES:
            return self._added_by_fork(name)
        is_forbidden = rest.partition(".")[0] in numpy_facade.FORBIDDEN
        if root == "numpy" and not (self.trusted or is_forbidden):
            return self.from_table(rest) if rest == "math" else Missing(f"np.{rest}")
        return self._outside(name)

    def by_name(self, dotted: str) -> Any:
        """`dnnlib.util.get_obj_by_name`. A pickle does not say what its own module was called."""
        first, *rest = dotted.split(".")
        parts = ["numpy" if first == "np" else "tensorflow" if first == "tf" else first, *rest]
        if not all(part.isidentifier() for part in parts):
            raise ImportError(f"{dotted!r} is not a dotted name")
        for count in range(len(parts) - 1, 0, -1):
            module = self.module(".".join(parts[:count]))
            # Under `trust`, an installed package may happen to have the project's name.
            is_unrelated = not isinstance(module, StandIn) and not hasattr(module, parts[count])
            if not (isinstance(module, Inert) or is_unrelated or _is_empty_package(module)):
                assert self._main is not None
                return functools.reduce(self._main.attribute, parts[count:], module)
        return self.own_function(parts[-1]) or self.module(".".join(parts))

    def own_function(self, name: str) -> Any:
        found = self._main.globals.get(name) if self._main else None
        return found if ownership.is_source_function(found) else None

    def _lookups(self) -> dict[str, Any]:
        def call_func_by_name(*args: Any, func_name: Any = None, **kwargs: Any) -> Any:
            assert self._main is not None
            return self._main.callee(self.by_name(func_name))(*args, **kwargs)

        def call_by_func(*args: Any, func: Any = None, **kwargs: Any) -> Any:
            return call_func_by_name(*args, func_name=func, **kwargs)

        return {
            "dnnlib.util.call_func_by_name": call_func_by_name,
            "dnnlib.util.get_obj_by_name": lambda name: self.by_name(name),
            "tfutil.call_func_by_name": call_by_func,
            "tfutil.import_obj": lambda obj_name: self.by_name(obj_name),
        }

    def _added_by_fork(self, name: str) -> Any:
        """A module or function in the project's own copy of dnnlib or tfutil."""
        if name in self._loaded or self._load(name):
            return self._loaded[name]
        last = name.rpartition(".")[2]
        for key in _homes(name):
            home, text = key.removesuffix(".__init__"), self._sibling_text(key)
            # A package's own file imports all the rest, so it runs only if it may have the name.
            is_wanted = text is not None and (home == key or _mentions(text, name))
            if home in self._loaded or (is_wanted and self._load(home)):
                module = self._loaded[home]
                if isinstance(module, SourceModule) and last in module.public_names():
                    return module.member(last)
        return _NotInLibrary(name, self)

    def _outside(self, name: str) -> Any:
        """A real module or NumPy member under `trust`, and otherwise a stand-in that refuses."""
        root, (parent, _, last) = name.partition(".")[0], name.rpartition(".")
        if not self.trusted and root in _LIBRARIES:
            return Inert(name, _refuse_outside, may_wait=root in _HARMLESS)
        if not self.trusted:
            return _Absent(name, self)
        try:
            if root == "numpy":
                return getattr(importlib.import_module(parent), last)
            return importlib.import_module(name)
        except (ImportError, AttributeError) as error:
            if is_absent(name, error) and root not in _LIBRARIES:
                return _Absent(name, self)
            return _failed_import(name, f"{error}.")

    def _load(self, name: str) -> bool:
        for key in (name, f"{name}.__init__"):
            if (text := self._sibling_text(key)) is not None:
                # Registered first, so that circular imports end.
                self._loaded[name] = module = SourceModule(text, key, key, self)
                self.siblings[key] = text
                expected = None
                with supervisor.postponing_failure() as failures:
                    try:
                        self._run(module)
                    except ImportError as error:
                        if not error_handlers.would_catch(type(error)):
                            raise
                        expected = error  # the importing source has another way
                    self._collect_late_imports(module)
                if expected:
                    del self._loaded[name]
                    raise expected
                if failures:
                    self._loaded[name] = _failed_import(name, failures[0])
                return True
        return False

    def _collect_late_imports(self, module: SourceModule) -> None:
        """Reads the siblings that functions import only when called, so that `save` stores them."""
        pending = [(module.name, module.text)] if self.folder else []
        while pending:
            for name in _imports_in(*pending.pop()):
                if name.partition(".")[0] in (*self._packages, *sys.stdlib_module_names):
                    continue
                for key in (name, f"{name}.__init__"):
                    is_new = key not in self.siblings and name not in self._loaded
                    if is_new and (text := self._sibling_text(key)) is not None:
                        self.siblings[key] = text
                        pending.append((key, text))

    def _sibling_text(self, key: str) -> str | None:
        parts = key.split(".")
        if not all(part.isidentifier() for part in parts):  # so that none can leave the folder
            return None
        if key in self.siblings:
            return self.siblings[key]
        if self.folder is None or self._only not in ("", parts[0]):
            return None
        path = self.folder.joinpath(*parts).with_suffix(".py")
        if path.is_file():
            return read_source(path)
        return "" if parts[-1] == "__init__" and path.parent.is_dir() else None


def _packages_of(names: Iterable[str]) -> set[str]:
    parents = {name.rpartition(".")[0] for name in names} - {""}
    return parents and parents | _packages_of(parents)


def _homes(name: str) -> list[str]:
    """The files of a fork's library that could define a name."""
    parent = name.rpartition(".")[0]
    return [parent, f"{parent}.tfutil", f"{parent}.__init__"]


def _mentions(text: str, name: str) -> bool:
    return name.rpartition(".")[2] in re.findall(r"\w+", text)


def _is_empty_package(module: Any) -> bool:
    return isinstance(module, SourceModule) and not module.text


def _imports_in(module_name: str, text: str) -> set[str]:
    try:
        return imported_names(module_name, ast.parse(text.removeprefix("\ufeff")))
    except (SyntaxError, ValueError):  # which is reported if the module is ever used
        return set()


def imported_names(module_name: str, tree: ast.AST) -> set[str]:
    """Every module that the tree may import, with the packages around them."""
    nodes = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    found = {imported_name(module_name, node, alias) for node in nodes for alias in node.names}
    return found | _packages_of(found)


def imported_name(module_name: str, node: ast.Import | ast.ImportFrom, alias: ast.alias) -> str:
    if isinstance(node, ast.Import):
        return alias.name
    base = module_name.split(".")[: -node.level] if node.level else []
    return ".".join(filter(None, [*base, node.module, alias.name]))


def read_source(path: Path) -> str:
    try:
        return importlib.util.decode_source(path.read_bytes())
    except (OSError, SyntaxError, UnicodeDecodeError) as error:
        raise Error(f"Cannot read {path} as Python source: {error}.") from error


def _refuse_outside(name: str) -> NoReturn:
    remedy = "If that is one of the project's own modules, pass its folder as source_path=."
    if name.partition(".")[0] in _LIBRARIES:
        supervisor.forbid(f"use {name}")
    hint = "" if supervisor.current().trusted else f" {supervisor.TRUST_HINT}"
    supervisor.refuse(f"uses {name}, which the file does not hold", remedy + hint)


def _failed_import(name: str, reason: str) -> Inert:
    def refuse(used: str) -> NoReturn:
        supervisor.refuse(f"uses {used}", f"Importing {name} failed: {reason}")

    return Inert(name, refuse, may_wait=True)
