"""Modules whose members come from a table, and the finder that puts them ahead of any others."""

from collections.abc import Mapping
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from torchtfutil.base.errors import Error
from torchtfutil.compat.guard.import_aliases import LEGACY_PACKAGES

_SAME_AS = {
    "tensorflow.compat.v1": "tensorflow",
    "dnnlib.tflib.tfutil": "dnnlib.tflib",
}


def not_covered(what: str) -> NoReturn:
    raise Error(
        f"The script uses {what}, which torchtfutil does not support. `torchtfutil run --check "
        "SCRIPT` lists all such names."
    )


class Alias(ModuleType):
    """A module, or a member that the table lacks. Scripts import much that they never call."""

    def __init__(self, name: str, finder: "Finder") -> None:
        super().__init__(name)
        self.__spec__ = ModuleSpec(name, finder, is_package=True)
        self.__path__: list[str] = []
        self._finder = finder
        self.__all__ = []
        for key, member in finder.table.items():
            package, _, last = key.rpartition(".")
            if package == name:
                setattr(self, last, member)
                self.__all__ += [] if last.startswith("_") else [last]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return self._finder.module(f"{self.__name__}.{name}")

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        not_covered(self.__name__.replace("tensorflow", "tf", 1))

    __mro_entries__ = __iter__ = __getitem__ = __call__


class Finder(MetaPathFinder, Loader):
    def __init__(self, table: Mapping[str, Any]) -> None:
        self.table = table
        self._modules: dict[str, Alias] = {}

    def module(self, name: str) -> Alias:
        for spelling, meaning in _SAME_AS.items():
            if f"{name}.".startswith(f"{spelling}."):
                name = meaning + name.removeprefix(spelling)
        if name not in self._modules:
            self._modules[name] = Alias(name, self)
        return self._modules[name]

    def find_spec(self, fullname: str, path: Any, target: Any = None) -> ModuleSpec | None:
        is_ours = fullname.partition(".")[0] in LEGACY_PACKAGES
        return ModuleSpec(fullname, self, is_package=True) if is_ours else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return self.module(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """An alias is complete when it is created."""
