"""Which attributes stored source may read and write, and which classes it may define."""

import builtins
import functools
import string
import weakref
from collections import OrderedDict, defaultdict
from types import FunctionType, MappingProxyType
from typing import Any

import numpy as np

from torchtfutil.compat.source.stand_ins import Inert, StandIn
from torchtfutil.compat.trace import supervisor
from torchtfutil.compat.trace.exposed import Exposed, names
from torchtfutil.easydict import EasyDict

CONTAINERS = (list, tuple, dict, set, frozenset, OrderedDict, defaultdict, EasyDict)
_ARRAY = names(
    "shape ndim size dtype itemsize T real imag all any argmax argmin astype clip copy cumsum "
    "fill flatten item max mean min prod ravel reshape round squeeze std sum swapaxes tolist "
    "transpose var is_integer"
)
_TEXT = names(
    "capitalize count endswith find index isalnum isalpha isdigit islower isnumeric isspace "
    "isupper join lower lstrip partition replace rfind rpartition rsplit rstrip split splitlines "
    "startswith strip title upper"
)
_BY_TYPE: tuple[tuple[Any, frozenset[str]], ...] = (
    (np.ndarray | np.generic, _ARRAY),
    (str, _TEXT),
    (np.dtype, names("name kind itemsize")),
    (int | float | complex, names("real imag bit_length is_integer")),
    (slice | range, names("start stop step")),
    (MappingProxyType, names("get keys values items")),
    (BaseException, names("args")),
    (FunctionType | type, names("__name__ __doc__")),
)
_BASES = (object, list, tuple, dict, OrderedDict, EasyDict, Exception, ValueError, RuntimeError)
# Not __array_interface__ and its kin, through which NumPy reads any address; and not __del__.
_SPECIAL_METHODS = frozenset(
    f"__{name}__"
    for name in names(
        "module qualname doc annotations classcell classdictcell firstlineno static_attributes "
        "init call repr str len iter next contains bool getitem setitem delitem getattr setattr "
        "delattr enter exit eq ne lt le gt ge hash neg add radd sub rsub mul rmul truediv"
    )
)
_source_classes: weakref.WeakSet[type] = weakref.WeakSet()


def is_source_class(value: Any) -> bool:
    return type(value) is type and value in _source_classes


def read(owner: Any, name: str) -> Any:
    kind = type(owner)
    if issubclass(kind, StandIn):
        return owner.member(name)
    if issubclass(kind, str) and name == "format":
        return functools.partial(_Formatter().format, owner)
    if _may_read(owner, kind, name):
        return getattr(owner, name)
    if not hasattr(owner, name):
        raise AttributeError(f"{kind.__name__} has no attribute {name!r}")
    supervisor.forbid(f"read the attribute {name} of a {kind.__name__}")


def writable(owner: Any, name: str) -> Any:
    if not name.startswith("__") and (type(owner) is EasyDict or _belongs_to_source(owner)):
        return owner
    supervisor.forbid(f"change the attribute {name} of a {type(owner).__name__}")


def _belongs_to_source(value: Any) -> bool:
    if type(value) is FunctionType:
        return supervisor.GUARD_KEY in value.__globals__
    return is_source_class(type(value)) or is_source_class(value)


def _may_read(owner: Any, kind: type, name: str) -> bool:
    if issubclass(kind, Exposed):
        return name in kind.EXPOSED
    if _belongs_to_source(owner.__self__ if kind is super else owner):
        is_internal = name.startswith("__") or name == "mro"
        return not is_internal or name in ("__init__", "__call__", "__name__", "__doc__")
    if kind in CONTAINERS:
        return not name.startswith("__")
    return any(issubclass(kind, kinds) and name in allowed for kinds, allowed in _BY_TYPE)


class _Formatter(string.Formatter):
    """`"{0.attribute}".format(x)` looks attributes up too."""

    def get_field(self, field_name: str, args: Any, kwargs: Any) -> Any:
        if "[" in field_name:
            supervisor.unsupported("indexing inside a format string")
        first, *attributes = field_name.split(".")
        value = self.get_value(int(first) if first.isdigit() else first, args, kwargs)
        return functools.reduce(read, attributes, value), first


def build_class(body: Any, name: str, *bases: Any, **keywords: Any) -> Any:
    """The `class` statement."""
    for base in bases:
        if isinstance(base, Inert):
            return base
    if keywords or not all(is_source_class(b) or any(b is x for x in _BASES) for b in bases):
        return _forbidden_class(f"define the class {name} on a metaclass or an outside class")

    def create(name: str, bases: tuple[type, ...], members: dict[str, Any]) -> Any:
        if odd := [k for k in members if k.startswith("__") and k not in _SPECIAL_METHODS]:
            return _forbidden_class(f"use the class {name}, which defines {odd[0]}")
        if (fallback := members.get("__getattr__")) is not None:
            members["__getattr__"] = _without_special_names(fallback)
        created = type(name, bases, members)
        _source_classes.add(created)
        return created

    return builtins.__build_class__(body, name, *bases, metaclass=create)


def _forbidden_class(action: str) -> Inert:
    return Inert("a class", lambda _: supervisor.forbid(action), may_wait=False)


def _without_special_names(fallback: Any) -> Any:
    def lookup(self: Any, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return fallback(self, name)

    return lookup
