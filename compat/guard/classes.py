"""The classes that stored source may define."""

import builtins
import collections
import functools
from collections import OrderedDict
from typing import Any

from torchtfutil.base.easydict import EasyDict
from torchtfutil.compat.guard import ownership
from torchtfutil.compat.guard.stand_ins import Inert
from torchtfutil.compat.guard.value_sizes import spread
from torchtfutil.compat.ir import supervisor
from torchtfutil.compat.ir.exposed import Extensible, names

_BASES = (
    *(object, list, tuple, dict, OrderedDict, EasyDict),
    *(Exception, ValueError, TypeError, KeyError, RuntimeError, NotImplementedError),
)
# Never add __del__, or __array_interface__ and the like, through which NumPy reads any address.
_SPECIAL_METHODS = frozenset(
    f"__{name}__"
    for name in names(
        "module qualname doc annotations classcell classdictcell firstlineno static_attributes "
        "slots init call repr str len iter next contains bool getitem setitem delitem getattr "
        "setattr delattr enter exit eq ne lt le gt ge hash neg add radd sub rsub mul rmul truediv "
        "floordiv pow matmul"
    )
)
_MAX_FIELDS = 1000

#: Markers that replace the bases `enum.Enum` and `typing.NamedTuple`, which have metaclasses.
ENUM, NAMED_TUPLE = object(), object()


def build_class(body: Any, name: str, *bases: Any, **keywords: Any) -> Any:
    """The `class` statement."""
    for base in bases:
        if isinstance(base, Inert):
            return base
    marker = bases[0] if len(bases) == 1 and type(bases[0]) is object else None
    bases = () if marker is ENUM or marker is NAMED_TUPLE else bases
    if keywords or not all(map(_is_allowed_base, bases)):
        return _forbidden_class(f"define the class {name} on a metaclass or an outside class")

    def create(name: str, bases: tuple[type, ...], members: dict[str, Any]) -> Any:
        if odd := [k for k in members if k.startswith("__") and k not in _SPECIAL_METHODS]:
            return _forbidden_class(f"use the class {name}, which defines {odd[0]}")
        members.pop("__slots__", None)  # a slot could have any special name
        if (fallback := members.get("__getattr__")) is not None:
            members["__getattr__"] = _without_special_names(fallback)
        if marker is NAMED_TUPLE:
            fields = list(members.get("__annotations__", ()))
            defaults = [members.pop(field) for field in fields if field in members]
            bases = (namedtuple(name, fields, defaults=defaults),)
        # From Python 3.14 on, a partial in a class would be handed `self`.
        unbound = {k: staticmethod(v) for k, v in members.items() if type(v) is functools.partial}
        created = ownership.own_class(type(name, bases, members | unbound))
        return _with_enum_members(created, members) if marker is ENUM else created

    return builtins.__build_class__(body, name, *bases, metaclass=create)


def namedtuple(typename: str, field_names: Any, **options: Any) -> Any:
    fields = field_names.replace(",", " ").split() if isinstance(field_names, str) else field_names
    if len(fields := list(spread(fields))) > _MAX_FIELDS:
        supervisor.forbid(f"make a named tuple of more than {_MAX_FIELDS:,} fields")
    return ownership.own_class(collections.namedtuple(typename, fields, **options))


def _is_allowed_base(base: Any) -> bool:
    if type(base) is type and issubclass(base, Extensible):
        return True
    return ownership.is_source_class(base) or any(base is each for each in _BASES)


def _with_enum_members(created: Any, members: dict[str, Any]) -> Any:
    """Members have `name` and `value`. Looking one up by either fails, as does iterating."""
    found: list[Any] = []
    for name, value in members.items():
        if not name.startswith("_") and not hasattr(type(value), "__get__"):
            if type(value) is object:  # enum.auto()
                value = found[-1].value + 1 if found else 1
            member = next((each for each in found if each.value == value), None)
            if member is None:
                found.append(member := object.__new__(created))
                vars(member).update(name=name, value=value)
            setattr(created, name, member)
    if "__str__" not in members:
        created.__str__ = lambda self: f"{created.__name__}.{self.name}"
    return created


def _forbidden_class(action: str) -> Inert:
    return Inert("a class", lambda _: supervisor.forbid(action), may_wait=False)


def _without_special_names(fallback: Any) -> Any:
    def lookup(self: Any, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return fallback(self, name)

    return lookup
