"""Finding modules and objects by dotted name."""

import functools
import importlib
from types import ModuleType
from typing import Any

from torchtfutil.base.errors import Error, suggestion

_ALIASES = {"np": "numpy", "tf": "tensorflow"}


class ModuleMissing(Error, ImportError):
    pass


class ObjectMissing(Error, AttributeError):
    pass


def import_module(module_or_obj_name: str) -> tuple[ModuleType, str]:
    """The longest prefix of the name that is a module, and the rest of the name."""
    head, dot, tail = module_or_obj_name.partition(".")
    module_name = full_name = _ALIASES.get(head, head) + dot + tail
    while head and module_name:
        try:
            return importlib.import_module(module_name), full_name[len(module_name) + 1 :]
        except ModuleNotFoundError as error:
            if not f"{module_name}.".startswith(f"{error.name}."):
                raise ModuleMissing(
                    f"{module_name} was found, but it imports {error.name}, which is not installed."
                ) from error
        module_name = module_name.rpartition(".")[0]
    raise ModuleMissing(
        f"No module for {module_or_obj_name!r} is on sys.path. Check the name, or add the folder "
        "that holds the module to sys.path."
    )


def find_obj_in_module(module: Any, relative_obj_name: str) -> Any:
    """The member at a dotted path inside a module."""

    def member(owner: Any, name: str) -> Any:
        if not hasattr(owner, name):
            title = getattr(owner, "__name__", type(owner).__name__)
            raise ObjectMissing(f"{title} has no {name!r}.{suggestion(name, dir(owner))}")
        return getattr(owner, name)

    return functools.reduce(member, filter(None, relative_obj_name.split(".")), module)


def import_obj(obj_name: str) -> Any:
    """The object with this dotted name."""
    return find_obj_in_module(*import_module(obj_name))


def call_func_by_name(*args: Any, func: str | None = None, **kwargs: Any) -> Any:
    """Call the object with the dotted name `func`."""
    if not isinstance(func, str):
        raise Error("call_func_by_name needs func=, a dotted name such as 'math.sqrt'.")
    return import_obj(func)(*args, **kwargs)
