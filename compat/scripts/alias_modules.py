"""Modules whose members come from a table, and the finder that puts them ahead of any others."""

import json
import os
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from torchtfutil.compat.guard import import_aliases, known_names
from torchtfutil.compat.scripts import absent_names
from torchtfutil.compat.scripts.absent_names import Lacking, is_unknown_to_tensorflow
from torchtfutil.compat.scripts.program_names import FALLBACKS

PACKAGES = (*import_aliases.LEGACY_PACKAGES, "tensorflow_core", "keras")
# Each pair is one module, so that an assignment to an attribute shows under both names.
_SAME_AS = {
    "tensorflow_core": "tensorflow",
    "keras": "tensorflow.keras",  # a real Keras would need a real TensorFlow
    "tensorflow.compat.v1": "tensorflow",
    "tensorflow.python.platform.app": "tensorflow.app",
    "tensorflow.python.platform.flags": "tensorflow.flags",
    "tensorflow.python.platform.gfile": "tensorflow.gfile",
    "tensorflow.python.platform.tf_logging": "tensorflow.logging",
    "tensorflow.app.flags": "tensorflow.flags",
    "tensorflow.contrib.framework.nest": "tensorflow.python.util.nest",
    "dnnlib.tflib.tfutil": "dnnlib.tflib",
}


def is_replaced(module: str) -> bool:
    """A Keras that is set to another backend needs no TensorFlow, so it stays the real one."""
    package = module.partition(".")[0]
    return package in PACKAGES and (package != "keras" or _keras_backend() == "tensorflow")


def _keras_backend() -> str:
    if backend := os.environ.get("KERAS_BACKEND"):
        return backend
    file = Path(os.environ.get("KERAS_HOME", "~/.keras"), "keras.json")
    with suppress(OSError, RuntimeError, ValueError, LookupError, TypeError):
        return json.loads(file.expanduser().read_bytes())["backend"]
    return "tensorflow"


def usual_name(name: str) -> str:
    for spelling, meaning in _SAME_AS.items():
        if f"{name}.".startswith(f"{spelling}."):
            return usual_name(meaning + name.removeprefix(spelling))
    return name


class Alias(ModuleType):
    def __init__(self, name: str, finder: "Finder") -> None:
        super().__init__(name)
        self.__spec__ = ModuleSpec(name, finder, is_package=True)
        self.__path__: list[str] = []
        self._finder = finder
        vars(self).update(finder.members_of(name))

    def __getattr__(self, name: str) -> Any:
        if name == "__all__":
            return [each for each in dir(self) if not each.startswith("_")]
        if absent_names.is_protocol(name):
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return self._finder.look_up(f"{self.__name__}.{name}")

    def __dir__(self) -> set[str]:
        return {*vars(self), *self._finder.names_in(self.__name__)}

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        """We may have members of a class, such as its constants, without the class."""
        absent_names.refuse_use(self.__name__)


class Finder(MetaPathFinder, Loader):
    def __init__(self, table: Mapping[str, Any]) -> None:
        self.table = {k: v for k, v in table.items() if not is_unknown_to_tensorflow(k)}
        self._contents: dict[str, set[str]] = defaultdict(set)
        for name in self.table:
            while "." in name:
                name, _, last = name.rpartition(".")
                self._contents[name].add(last)
        self._modules: dict[str, Alias] = {}
        self._lacking: dict[str, Lacking] = {}

    def module(self, name: str) -> Alias:
        name = usual_name(name)
        if name not in self._modules:
            self._modules[name] = Alias(name, self)
        return self._modules[name]

    def members_of(self, package: str) -> dict[str, Any]:
        keys = {name: f"{package}.{name}" for name in self._contents.get(package, ())}
        held = ((name, key) for name, key in keys.items() if key in self.table)
        return {name: _added_by_fork(key) or self.table[key] for name, key in held}

    def names_in(self, package: str) -> set[str]:
        """With those that we lack, where we know what TensorFlow has."""
        behind = self._contents.get(import_aliases.private_package(package) or "", ())
        known = (name for name in known_names.members(package) if not name.startswith("_"))
        offered = (x for x in behind if not is_unknown_to_tensorflow(f"{package}.{x}"))
        return {*self._contents.get(package, ()), *offered, *known}

    def look_up(self, name: str, asks_forks: bool = True) -> Any:
        """A member, a module or a `Lacking`. For what TensorFlow lacks, an `AttributeError`."""
        name = usual_name(name)
        if is_unknown_to_tensorflow(name):
            raise AttributeError(f"TensorFlow 1.15 has no {known_names.short(name)}")
        if (key := import_aliases.canonical(name, self.table)) in self.table:
            return self.table[key]
        if name in self._contents or name in self._modules or import_aliases.private_package(name):
            return self.module(name)
        if asks_forks and (added := _added_by_fork(name)) is not None:
            return added
        return self._lacking.setdefault(name, Lacking(name, self.look_up))

    def find_spec(self, fullname: str, path: Any, target: Any = None) -> ModuleSpec | None:
        name = usual_name(fullname)
        if not is_replaced(fullname) or is_unknown_to_tensorflow(name):
            return None
        found = self.look_up(name)
        if isinstance(found, Lacking):
            found = self.module(name)
        if not isinstance(found, ModuleType):  # importing it would replace the member
            return None
        state = found, found.__spec__
        return ModuleSpec(fullname, self, loader_state=state, is_package=True)

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return spec.loader_state[0]

    def exec_module(self, module: ModuleType) -> None:
        """The module is complete. Python has only replaced its spec, with that of a second name."""
        if module.__spec__ and module.__spec__.loader_state:
            module.__spec__ = module.__spec__.loader_state[1] or module.__spec__


def _added_by_fork(name: str) -> Any:
    answers = () if name.startswith("tensorflow.") else (ask(name) for ask in FALLBACKS)
    return next((each for each in answers if each is not None), None)
