"""What a program's pickles may hold beyond plain data: dnnlib's settings, and its own objects.

They stay inert records while the file is read, and are made last, without a call of any method.
A class must be mere data: the file chooses the class and the attributes, so a method that the
program calls later, such as `run` on what it takes for a network, could be made to do harm.
"""

import abc
import argparse
import collections
import copy
import enum
import functools
import sys
import sysconfig
import types
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from torchtfutil.base.errors import Error
from torchtfutil.compat.formats.pickles import allowed_names, plain_objects
from torchtfutil.compat.formats.pickles.extent import Excess, Tables, parts_of
from torchtfutil.compat.formats.pickles.records import Name, StoredNetwork
from torchtfutil.compat.ir.exposed import names
from torchtfutil.compat.ir.supervisor import TRUST_HINT
from torchtfutil.compat.scripts.library import submission

_BASES = (dict, collections.Counter, abc.ABC, types.SimpleNamespace, *argparse.Namespace.__mro__)
# Python would call one of these to make, file or free an object.
_HOOKS = ("__new__", "__setstate__", "__reduce__", "__reduce_ex__", "__hash__", "__del__")
_HOOKS += ("__getattribute__", "__class__", "__slots__")  # type: ignore[assignment]
# The only methods that such a class may have. Dataclasses and named tuples come with some.
_METHODS = names(
    "__init__ __post_init__ __repr__ __str__ __eq__ __lt__ __le__ __gt__ __ge__ __getattr__ "
    "__setattr__ __delattr__ __dict__ __weakref__ __replace__ __annotate_func__ __new__ "
    "__getnewargs__ _make _replace _asdict"
)
_ARRAY_HOOKS = ("__array", "__cuda_array", "__dlpack")
_NOTHING = Name("a part of a RandomState", lambda *args: None, takes_state=True, value="")
_SIMPLE = {
    ("numpy.random._pickle", "__bit_generator_ctor"): _NOTHING,
    ("numpy.random._mt19937", "MT19937"): _NOTHING,
    ("numpy.random.bit_generator", "__pyx_unpickle_SeedSequence"): _NOTHING,
    ("numpy.random.bit_generator", "SeedSequence"): _NOTHING,
}


@dataclass(eq=False)
class _Record:
    make: Callable[..., Any]
    parts: list[Any]  # its state, its items, and its arguments


class ProgramObjects:
    """Those of one pickle."""

    def __init__(self) -> None:
        self.are_present = False
        self._made: dict[int, tuple[Any, Any]] = {}
        self._tables = Tables()

    def name_for(self, module: str, name: str) -> Name | None:
        if allowed_names.legacy_name(module, name) or (module, name) in _SIMPLE:
            return _SIMPLE.get((module, name))
        if module.startswith("dnnlib.submission.") or module == submission.__name__:
            if name in ("SubmitConfig", "TargetOptions", "PlatformExtras"):
                return allowed_names.EASY_DICT
            module = submission.__name__
        if (make := _maker(module, name)) is None:
            return None

        def record(state: Any, items: Any, *args: Any) -> _Record:
            self.are_present = True
            return _Record(make, [state, items, *args])

        return Name(name, record, takes_state=True, takes_items=True)

    def made(self, content: Any, build: Callable[[StoredNetwork], Any], title: str) -> Any:
        def walk(value: Any) -> Any:
            if id(value) not in self._made:
                self._made[id(value)] = value, convert(value)  # holding it keeps its id unique
            return self._made[id(value)][1]

        def convert(value: Any) -> Any:
            if isinstance(value, StoredNetwork):
                _refuse_records_in(value, title)
                return build(value)
            if isinstance(value, _Record):
                try:
                    return value.make(*map(walk, value.parts))
                except (TypeError, ValueError, LookupError, OverflowError) as error:
                    raise Error(f"{title} is not plain data: {error}. {TRUST_HINT}") from error
            if isinstance(value, dict):
                # As an attribute, NumPy or torch would read any address through it.
                if any(type(k) is str and k.startswith(_ARRAY_HOOKS) for k in value):
                    raise TypeError("an object poses as an array")
                pairs = [(walk(k), walk(v)) for k, v in value.items()]
                (emptied := copy.copy(value)).clear()  # a defaultdict keeps its factory
                return self._tables.fill(emptied, pairs)
            if type(value) in plain_objects.NAMESPACES:
                return plain_objects.namespace(type(value), convert(vars(value)))
            if type(value) is collections.deque:
                return collections.deque(map(walk, value), value.maxlen)
            if isinstance(value, np.ndarray) and value.dtype.hasobject:
                return np.fromiter(map(walk, value.flat), object, value.size).reshape(value.shape)
            is_container = isinstance(value, list | tuple | set | frozenset)
            return type(value)(map(walk, value)) if is_container else value

        try:
            return walk(content)
        except Excess as excess:
            raise Error(f"{title} {excess}") from None
        except TypeError as error:  # a key that has turned out to be unhashable
            raise Error(f"{title} is not plain data: {error}. {TRUST_HINT}") from error


def _refuse_records_in(value: Any, title: str) -> None:
    """Stored source could set off an object's methods."""
    if isinstance(value, _Record):
        raise Error(f"A network in {title} holds an object that is not plain data. {TRUST_HINT}")
    for part in parts_of(value):
        _refuse_records_in(part, title)


def _maker(module: str, name: str) -> Callable[..., Any] | None:
    """Nothing is imported, since that would run code."""
    if (module, name) == ("numpy.random._pickle", "__randomstate_ctor"):
        return _random_state
    kind: Any = sys.modules.get(module)
    for part in name.split("."):
        is_open = type(kind) is types.ModuleType or issubclass(type(kind), type)
        kind = vars(kind).get(part) if is_open else None
    is_class = issubclass(type(kind), type)
    if not (kind is submission.SubmitTarget or (is_class and _is_the_programs(kind))):
        return None
    if issubclass(kind, enum.Enum):
        return functools.partial(_member, kind)
    own = [each for each in kind.__mro__ if each not in _BASES]
    if any(_has_methods(each) for each in own if each is not tuple):
        return None
    if issubclass(kind, tuple) and "_fields" in vars(kind) and own == [kind, tuple]:
        has_hooks = any(each in vars(kind) for each in _HOOKS[1:-1])
        return None if has_hooks else lambda state, items, *args: tuple.__new__(kind, args)
    is_inert = all(vars(each).get(hook) is None for each in own for hook in _HOOKS)
    is_plain = type(kind) in (type, abc.ABCMeta) and all(map(_is_the_programs, own))
    return functools.partial(_instance, kind) if is_inert and is_plain else None


def _has_methods(kind: type) -> bool:
    usual = {*_METHODS, *vars(kind).get("_fields", ())} if issubclass(kind, tuple) else _METHODS
    others = (value for name, value in vars(kind).items() if name not in usual)
    return any(callable(each) or hasattr(type(each), "__get__") for each in others)


def _is_the_programs(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__dict__", {}).get("__file__")
    if kind.__module__ == "__main__" or not file:
        return kind.__module__ == "__main__"
    path = Path(file).resolve()
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    is_pythons = path.is_relative_to(Path(sysconfig.get_path("stdlib")).resolve())
    return not (is_installed or is_pythons or kind.__module__.startswith("torchtfutil"))


def _instance(kind: Any, state: Any, items: dict[Any, Any], *args: Any) -> Any:
    is_dict, tables = issubclass(kind, dict), [*args, items]
    if any(type(each) is not dict or (each and not is_dict) for each in tables):
        raise TypeError(f"it passes values to the class {kind.__name__}")
    if state is not None and (type(state) is not dict or any(type(k) is not str for k in state)):
        raise TypeError(f"the state of a {kind.__name__} is not a dict of attributes")
    made = kind.__new__(kind)
    for each in tables if is_dict else ():
        dict.update(made, each)
    object.__getattribute__(made, "__dict__").update(state or {})
    return made


def _member(kind: Any, state: Any, items: Any, value: Any) -> Any:
    for each in kind if type(value) in (int, float, str, bool) else ():
        if type(each.value) is type(value) and each.value == value:
            return each
    raise ValueError(f"it holds an unknown member of {kind.__name__}")


def _random_state(state: Any, items: Any, *args: Any) -> np.random.RandomState:
    if type(state) is not dict or type(inner := state["state"]) is not dict:
        raise TypeError("a RandomState is damaged")
    fields = (
        state["bit_generator"],
        inner["key"],
        inner["pos"],
        state["has_gauss"],
        state["gauss"],
    )
    if [*map(type, fields)] != [str, np.ndarray, int, int, float] or fields[1].dtype != np.uint32:
        raise TypeError("a RandomState is damaged")
    if fields[1].shape != (624,) or not 0 <= fields[2] <= 624:  # NumPy would read past the key
        raise ValueError("a RandomState is damaged")
    made = np.random.RandomState(0)
    made.set_state(fields)
    return made
