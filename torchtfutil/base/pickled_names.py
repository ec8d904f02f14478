"""What Python's pickles of a network or its module name, so that our files are free to move.

Since version 2 a pickle calls `torchtfutil._unpickle` with its version and a name in `_HOMES`. One
of version 1 imports inner modules that are gone, and an import hook answers for those.
"""

import copyreg
import inspect
import pkgutil
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, TypeVar

from torchtfutil.base.errors import Error

#: Raise it, and convert older files here, when an attribute of one of these classes changes.
VERSION = 3
# Files hold the keys, so none may change or go.
_HOMES = {
    "Network": "network.network",
    "trusted_network": "network.network",
    "TorchBuilder": "network.torch_builder",
    "FunctionModule": "network.function_body",
    "Tuning": "network.speed_settings",
    "TracedModule": "compat.runtime.traced_module",
    "LayerModule": "compat.runtime.layer_modules",
    "Slot": "compat.runtime.arguments",
    "Foreign": "compat.runtime.fork_variables",
    "SourceFunction": "compat.source.source_function",
    "GraphFunction": "compat.graphs.graph_function",
    "GraphModule": "compat.graphs.graph_module",
    "as_dtype": "compat.ir.dtypes",
    "Dimension": "compat.ir.shapes",
    "TensorShape": "compat.ir.shapes",
    "Reuse": "state.scopes",
    "VariableScope": "state.scopes",
    "TensorSpec": "towers.specs",
}
# From `easydict` on they held public names, which a user's module or arguments may refer to.
# `limits` cannot be among them: importing it would replace the object `torchtfutil.limits`.
_MODULES_OF_VERSION_1 = (
    "compat.graphs.function compat.graphs.module compat.source.arguments compat.source.function "
    "compat.source.foreign_variables compat.source.traced_module compat.trace.dtypes "
    "compat.trace.shapes network.tuning "
    "easydict blending collection_store distributed errors images importing maths scopes session "
    "specs summaries variables backend.graphs backend.state checkpoints.opening "
    "checkpoints.pairing checkpoints.updating compat.checkpoints compat.checkpoints.naming "
    "compat.checkpoints.reader exporting.checking exporting.formats network.copying "
    "storage.graph_loading storage.loading storage.restoring storage.safetensors_file "
    "towers.functions towers.lookup video.encoding video.gradients video.joining video.losses "
    "video.recurrent video.summaries video.tensors"
)
_PUBLIC_PACKAGES = ("", ".checkpoints", ".towers", ".backend", ".video")

Kind = TypeVar("Kind", bound=type)


def _find(name: str) -> Any:
    first = name.partition(".")[0]
    if first in _HOMES:
        return pkgutil.resolve_name(f"torchtfutil.{_HOMES[first]}:{name}")
    for package in _PUBLIC_PACKAGES:
        if first in pkgutil.resolve_name(f"torchtfutil{package}:__all__"):
            return pkgutil.resolve_name(f"torchtfutil{package}:{name}")
    raise AttributeError(f"torchtfutil has no {name}")


def check_version(version: Any) -> None:
    if version not in range(2, VERSION + 1):
        raise Error(
            f"This pickle has version {version!r:.20}, and this torchtfutil reads up to {VERSION}. "
            "Upgrade torchtfutil."
        )


def _unpickle(version: int, name: str, *args: Any) -> Any:
    """A class without arguments gives an empty object, which pickle then hands its state."""
    check_version(version)
    found = _find(name)
    return found.__new__(found) if inspect.isclass(found) and not args else found(*args)


_unpickle.__module__ = "torchtfutil"


def _reduced(value: Any) -> tuple[Any, ...]:
    maker, args, *rest = value.__reduce_ex__(2)
    if maker is copyreg.__newobj__:  # type: ignore[attr-defined]
        maker, *args = args
    return _unpickle, (VERSION, maker.__qualname__, *args), *rest


def pickled_by_name(kind: Kind) -> Kind:
    """For a class in `_HOMES`, or one whose `__reduce__` names a function there."""
    copyreg.pickle(kind, _reduced)
    return kind


class _OldModules:
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        package, _, inner = name.partition(".")
        is_old = package == "torchtfutil" and inner in _MODULES_OF_VERSION_1.split()
        return ModuleSpec(name, self, is_package=True) if is_old else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        def member(name: str) -> Any:
            if name.startswith("_") or not name.isidentifier():  # such as `__file__`
                raise AttributeError(name)
            return _find(name)

        vars(module)["__getattr__"] = member


sys.meta_path.append(_OldModules())
