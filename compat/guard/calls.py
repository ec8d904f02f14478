"""Calls from stored source to anything but its own functions."""

import functools
import inspect
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, GeneratorType, MethodType
from typing import Any

import numpy as np

from torchtfutil.base import keywords
from torchtfutil.compat.guard import array_costs, ownership, texts
from torchtfutil.compat.guard.value_sizes import ITERATOR_STEPS, afford, bounded, ticking, weight
from torchtfutil.compat.ir import supervisor
from torchtfutil.compat.ir.exposed import names

# By identity, because a stand-in refuses to be compared.
_READS_ITS_CALLER = frozenset(map(id, (super, globals, locals, vars, dir, eval, exec)))
_CONSTANT_TIME = frozenset(map(id, (len, isinstance, issubclass, callable, bool, next)))
_TAKES_FUNCTIONS = names("map filter sorted sort min max")
_BOXES = names("list tuple set frozenset dict sorted extend update fromkeys OrderedDict join")
_IGNORES_ITS_OWNER = names(
    "append extend insert pop popitem get setdefault update add discard keys values items clear"
)


def is_direct(function: Any) -> bool:
    """Whether the source may call it without `call`. Its own functions count their own steps."""
    inner = function.__func__ if type(function) is MethodType else function
    if ownership.is_source_function(inner):
        if inner.__code__.co_flags & inspect.CO_GENERATOR:
            supervisor.spend(supervisor.STEPS, ITERATOR_STEPS)
        return True
    return id(function) in _CONSTANT_TIME or id(function) in _READS_ITS_CALLER


def metered(function: Any) -> Any:
    """Makes a built-in pass through `call` even when C code calls it, as `map` does."""
    is_native = type(function) in (type, BuiltinFunctionType)
    return functools.partial(call, function) if is_native else function


def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    keywords.note_read(args[:2])  # as in `kwargs.pop(key)` and `setattr(self, key, value)`
    if supervisor.current().trusted:
        return function(*args, **kwargs)
    if type(function) not in (type, BuiltinFunctionType):
        afford(sum(map(weight, (*args, *kwargs.values()))))
        return bounded(function(*args, **kwargs))

    name, owner = function.__name__, getattr(function, "__self__", None)
    if name == "join":
        args = tuple(list(each) if isinstance(each, Iterator) else each for each in args)
    if name in _TAKES_FUNCTIONS:
        args, kwargs = tuple(map(metered, args)), {k: metered(v) for k, v in kwargs.items()}
    _admit(name, owner, args, kwargs)
    result = function(*args, **kwargs)
    if type(result) is range:
        supervisor.spend(supervisor.STEPS, (result.stop - result.start) // result.step // 8)
    elif isinstance(result, Iterator) and type(result).__module__ in ("builtins", "itertools"):
        return result if type(result) is GeneratorType else ticking(result)
    return bounded(result)


def _admit(name: str, owner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    size = sum(map(functools.partial(weight, boxed=name in _BOXES), (*args, *kwargs.values())))
    if name not in _IGNORES_ITS_OWNER:
        size += weight(owner, boxed=name == "tolist")
    afford(size)
    if isinstance(owner, str):
        texts.admit_method(owner, name, args)
    elif isinstance(owner, np.ndarray | np.generic):
        array_costs.admit(name, (owner, *args), kwargs)
    elif name == "round" and args and isinstance(args[0], int):
        digits = args[1] if len(args) > 1 else kwargs.get("ndigits")
        supervisor.require(supervisor.INTEGER_BITS, -3 * int(digits or 0))
