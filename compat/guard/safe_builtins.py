"""The built-in names that stored source sees."""

import builtins
import functools
from collections.abc import Iterator
from typing import Any

from torchtfutil.compat.guard import attributes, calls, classes, guarded_operators, texts
from torchtfutil.compat.guard.feature_probes import Probes, local_names
from torchtfutil.compat.guard.stand_ins import Inert, opaque
from torchtfutil.compat.guard.standard_library import ignore
from torchtfutil.compat.guard.value_sizes import ticking
from torchtfutil.compat.ir import supervisor
from torchtfutil.compat.ir.exposed import names

_UNCHANGED = names(
    "abs all any ascii bin bool callable chr classmethod complex dict divmod enumerate filter "
    "float frozenset hash hex id int isinstance issubclass len list map max min next object oct "
    "ord property range repr reversed set slice sorted staticmethod str super tuple zip "
    "Ellipsis NotImplemented ArithmeticError AssertionError AttributeError DeprecationWarning "
    "Exception FileNotFoundError FutureWarning IOError ImportError IndexError KeyError "
    "LookupError ModuleNotFoundError NameError NotImplementedError OSError OverflowError "
    "RuntimeError RuntimeWarning StopIteration TypeError UserWarning ValueError Warning "
    "ZeroDivisionError"
)
# Source names these in handlers. It gets look-alikes, since it may not catch or raise real ones.
_NEVER_RAISED = {
    name: type(name, (Exception,), {})
    for name in names("GeneratorExit KeyboardInterrupt MemoryError RecursionError SystemExit")
}


def guarded_builtins(module_globals: dict[str, Any], probes: Probes) -> dict[str, Any]:
    def look_up(expression: Any) -> Any:
        """`eval`, for a dotted name alone: source picks a function that way."""
        first, *rest = parts = str.split(expression, ".")
        known = {**table, **attributes.Namespace(module_globals), **local_names()}
        if not all(part.isidentifier() for part in parts) or first.startswith("__"):
            supervisor.forbid("use eval for more than a name")
        if first not in known:
            raise NameError(f"name {first!r} is not defined")
        return functools.reduce(probes.read, rest, known[first])

    forbidden = [name for name in dir(builtins) if not name.startswith("_")]
    table = {
        **{name: Inert(name, _forbid_builtin, may_wait=False) for name in forbidden},
        **{name: getattr(builtins, name) for name in _UNCHANGED},
        **_NEVER_RAISED,
        **probes.builtins,
        "__build_class__": classes.build_class,
        "__import__": _import,
        "BaseException": Exception,
        "bytes": opaque(bytes),
        "eval": look_up,
        "format": lambda value, spec="": texts.formatted(value, spec),
        "globals": lambda: attributes.Namespace(module_globals),
        "iter": _iter,
        "locals": local_names,
        "pow": functools.partial(guarded_operators.binary, "pow"),
        "print": ignore,
        "round": calls.metered(round),
        "setattr": _setattr,
        "sum": _sum,
        "type": attributes.type_of,
    }
    return table


def _forbid_builtin(name: str) -> Any:
    supervisor.forbid(f"use {name}")


def _import(name: Any, scope: Any = None, *args: Any, **kwargs: Any) -> None:
    """NumPy's C code imports its own helpers through the caller's built-ins, with its globals.

    Returning None is enough, because that code then takes the module from sys.modules.
    """
    if not (type(scope) is dict and supervisor.GUARD_KEY in scope):
        _forbid_builtin("__import__")


def _setattr(owner: Any, name: Any, value: Any) -> None:
    name = str.__str__(name)
    setattr(attributes.writable(owner, name), name, value)


def _iter(iterable: Any) -> Iterator[Any]:
    """Without the two-argument form."""
    return ticking(iter(iterable))


def _sum(iterable: Any, start: Any = 0) -> Any:
    for item in iterable:
        supervisor.spend(supervisor.STEPS)
        start = guarded_operators.binary("add", start, item)
    return start
