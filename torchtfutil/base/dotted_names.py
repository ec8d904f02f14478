"""Finding modules and objects by dotted name."""

import importlib
import operator
from types import ModuleType
from typing import Any

from torchtfutil.base.errors import Error, suggestion

_ALIASES = {"np": "numpy", "tf": "tensorflow"}


class ModuleMissing(Error, ImportError):
    pass


class ObjectMissing(Error, AttributeError):
    pass


def is_absent(name: str, error: Exception) -> bool:
    """Whether importing `name` failed because it does not exist, and not one of its own imports."""
    return isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}.")


def import_module(module_or_obj_name: str) -> tuple[ModuleType, str]:
    """The longest prefix of the name that is a module, and the rest of the name."""
    head, dot, tail = module_or_obj_name.partition(".")
    module_name = full_name = _ALIASES.get(head, head) + dot + tail
    while head and module_name:
        try:
            return importlib.import_module(module_name), full_name[len(module_name) + 1 :]
        except ModuleNotFoundError as error:
            if not is_absent(module_name, error):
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
    found = module
    for name in filter(None, relative_obj_name.split(".")):
        if not hasattr(found, name):
            title = getattr(found, "__name__", type(found).__name__)
            raise ObjectMissing(f"{title} has no {name!r}.{suggestion(name, dir(found))}")
        found = getattr(found, name)
    return found


def read_only(path: str, doc: str) -> Any:
    """A property that shows the attribute at a dotted path from its object."""
    return property(operator.attrgetter(path), doc=doc)


def import_obj(obj_name: str) -> Any:
    """The object with this dotted name."""
    return find_obj_in_module(*import_module(obj_name))


def call_func_by_name(*args: Any, func: str | None = None, **kwargs: Any) -> Any:
    """Call the object with the dotted name `func`."""
    if not isinstance(func, str):
        raise Error("call_func_by_name needs func=, a dotted name such as 'math.sqrt'.")
    return import_obj(func)(*args, **kwargs)
