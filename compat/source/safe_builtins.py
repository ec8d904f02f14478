"""The built-in names that stored source sees."""

import builtins
import functools
from collections.abc import Iterator
from types import MappingProxyType
from typing import Any

import numpy as np

from torchtfutil.compat.source import attributes, operations
from torchtfutil.compat.source.stand_ins import Inert, OpaqueClass, opaque
from torchtfutil.compat.trace import supervisor
from torchtfutil.compat.trace.exposed import names
from torchtfutil.compat.trace.shapes import Dimension, TensorShape

_UNCHANGED = names(
    "abs all any bool callable chr classmethod complex dict divmod enumerate filter float format "
    "frozenset hash int isinstance issubclass len list map max min next object ord property repr "
    "reversed round set slice sorted staticmethod str sum super tuple zip Ellipsis NotImplemented "
    "ArithmeticError AssertionError AttributeError Exception ImportError IndexError KeyError "
    "LookupError ModuleNotFoundError NameError NotImplementedError RuntimeError StopIteration "
    "TypeError ValueError ZeroDivisionError"
)
_PLAIN_TYPES = (bool, int, float, complex, str, type(None), Dimension, TensorShape)
_MISSING = object()


def guarded_builtins(module_globals: dict[str, Any]) -> dict[str, Any]:
    def own_globals() -> MappingProxyType[str, Any]:
        visible = (k for k in module_globals if k.isidentifier() and k != "__builtins__")
        return MappingProxyType({key: module_globals[key] for key in visible})

    forbidden = [name for name in dir(builtins) if not name.startswith("_")]
    return {
        **{name: Inert(name, _forbid_builtin, may_wait=False) for name in forbidden},
        **{name: getattr(builtins, name) for name in _UNCHANGED},
        "__build_class__": attributes.build_class,
        # NumPy's C code imports its own helpers through the caller's built-ins. Returning
        # nothing serves it, because it then looks in sys.modules.
        "__import__": lambda *args, **kwargs: None,
        "BaseException": Exception,
        "getattr": _getattr,
        "globals": own_globals,
        "hasattr": lambda owner, name: _getattr(owner, name, _MISSING) is not _MISSING,
        "iter": _iter,
        "pow": functools.partial(operations.binary, "pow"),
        "print": lambda *args, **kwargs: None,
        "range": _range,
        "setattr": _setattr,
        "type": _type,
    }


def _forbid_builtin(name: str) -> Any:
    supervisor.forbid(f"use {name}")


def _getattr(owner: Any, name: Any, *default: Any) -> Any:
    try:
        return attributes.read(owner, str.__str__(name))
    except AttributeError:
        if not default:
            raise
        return default[0]


def _setattr(owner: Any, name: Any, value: Any) -> None:
    name = str.__str__(name)
    setattr(attributes.writable(owner, name), name, value)


def _iter(iterable: Any) -> Iterator[Any]:
    """Without the two-argument form, which loops where no budget can see it."""
    return iter(iterable)


def _range(*args: Any) -> range:
    numbers = range(*args)
    supervisor.spend(supervisor.STEPS, (numbers.stop - numbers.start) // numbers.step // 8)
    return numbers


def _type(value: Any) -> type | OpaqueClass:
    kind: Any = type(value)
    is_safe = kind in (*_PLAIN_TYPES, *attributes.CONTAINERS) or issubclass(kind, np.number)
    return kind if is_safe or attributes.is_source_class(kind) else opaque(kind)
