"""Which attributes stored source may read and write."""

import datetime
import functools
import inspect
import re
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator, MutableMapping
from pathlib import PurePath
from types import FunctionType
from typing import Any

import numpy as np

from torchtfutil.base.easydict import EasyDict
from torchtfutil.base.keywords import Keyword
from torchtfutil.compat.formats.pickles import plain_objects
from torchtfutil.compat.guard import calls, texts
from torchtfutil.compat.guard.ownership import belongs_to_source, is_source_class
from torchtfutil.compat.guard.stand_ins import OpaqueClass, StandIn, opaque
from torchtfutil.compat.ir import supervisor
from torchtfutil.compat.ir.exposed import Exposed, Extensible, names
from torchtfutil.compat.ir.shapes import Dimension, TensorShape

CONTAINERS = (list, tuple, dict, set, frozenset, OrderedDict, defaultdict, deque, EasyDict)
_PLAIN_TYPES = (bool, int, float, complex, str, range, slice, type(None), Dimension, TensorShape)
_ARRAY = names(
    "shape ndim size dtype itemsize nbytes T real imag all any argmax argmin argsort astype clip "
    "conj conjugate copy cumprod cumsum diagonal dot fill flatten item max mean min nonzero prod "
    "ravel repeat reshape round sort squeeze std sum swapaxes take tolist trace transpose var "
    "is_integer"
)
_TEXT = names(
    "capitalize center count endswith find index isalnum isalpha isdecimal isdigit islower "
    "isnumeric isspace isupper join ljust lower lstrip partition replace rfind rindex rjust "
    "rpartition rsplit rstrip split splitlines startswith strip title upper zfill"
)
_BY_TYPE: tuple[tuple[Any, frozenset[str]], ...] = (
    (np.ndarray | np.generic, _ARRAY),
    (str, _TEXT),
    (np.dtype, names("name kind itemsize type")),
    (np.finfo | np.iinfo, names("min max eps tiny bits")),
    (int | float | complex, names("real imag conjugate bit_length is_integer")),
    (slice | range, names("start stop step")),
    (Counter, names("get keys values items copy most_common")),
    (PurePath, names("name stem suffix suffixes parent parts as_posix is_absolute")),
    (datetime.date | datetime.time, names("year month day hour minute second isoformat")),
    (datetime.timedelta, names("days seconds microseconds total_seconds")),
    (re.Match, names("group groups groupdict start end span")),
    (BaseException, names("args")),
    (property, names("setter")),
    (FunctionType | type, names("__name__ __doc__")),
)
_OWN_SPECIAL = names(
    "__init__ __call__ __name__ __doc__ __getitem__ __setitem__ __delitem__ __len__"
)
_INHERITED_TRAPS = names("mro add_note")  # would give real classes, or write into a traceback


def _namespace_class(kind: type) -> OpaqueClass:
    return OpaqueClass(kind, lambda **values: plain_objects.namespace(kind, values))


#: What source holds in place of `argparse.Namespace` and `types.SimpleNamespace`.
NAMESPACE_CLASSES = {kind: _namespace_class(kind) for kind in plain_objects.NAMESPACES}


class Namespace(Exposed, MutableMapping[str, Any]):
    """`globals()` or an object's `__dict__`, without the names that Python or the guard acts on."""

    EXPOSED = names("get keys values items update setdefault pop copy")

    def __init__(self, entries: dict[str, Any]) -> None:
        self._entries = entries

    def copy(self) -> dict[str, Any]:
        return {k: v for k, v in self._entries.items() if _is_visible(k)}

    def __iter__(self) -> Iterator[str]:
        return iter(self.copy())

    def __len__(self) -> int:
        return len(self.copy())

    def __getitem__(self, name: str) -> Any:
        if not (isinstance(name, str) and _is_visible(name)):
            raise KeyError(name)
        if name not in self._entries and (module := self._entries.get(supervisor.GUARD_KEY)):
            module.note_undefined(name)
        return self._entries[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._entries[self._changeable(name)] = value

    def __delitem__(self, name: str) -> None:
        del self._entries[self._changeable(name)]

    def _changeable(self, name: str) -> str:
        if (name := str.__str__(name)).startswith(("__", "<")):
            supervisor.forbid(f"change the name {name}")
        return name


def _is_visible(name: str) -> bool:
    return name != "__builtins__" and not name.startswith("<")


def type_of(value: Any) -> Any:
    kind: Any = str if type(value) is Keyword else type(value)
    is_safe = kind in (*_PLAIN_TYPES, *CONTAINERS) or issubclass(kind, np.number)
    return kind if is_safe or is_source_class(kind) else NAMESPACE_CLASSES.get(kind) or opaque(kind)


def read(owner: Any, name: str) -> Any:
    kind = type(owner)
    if issubclass(kind, StandIn):
        return owner.member(name)
    if issubclass(kind, str) and name == "format":
        return functools.partial(texts.Formatter(read).format, owner)
    if name == "__class__" and is_source_class(kind):
        return kind
    if name == "__dict__" and (is_source_class(kind) or kind in NAMESPACE_CLASSES):
        return Namespace(vars(owner))
    if owner is str and name in _TEXT:
        return lambda text, *args: read(text, name)(*args)
    if _may_read(owner, kind, name):
        value = getattr(owner, name)
        if type(value) is FunctionType and _is_inherited(owner, name, value):
            return _only_for_instances(value)
        # Their methods can give huge results, so they are metered even if C code calls them.
        return calls.metered(value) if issubclass(kind, str | np.ndarray | np.generic) else value
    if not exists(owner, name):
        raise AttributeError(f"{kind.__name__} has no attribute {name!r}")
    supervisor.forbid(f"read the attribute {name} of a {kind.__name__}")


def _is_inherited(owner: Any, name: str, function: Any) -> bool:
    """Whether it is a method of ours, which is being read from a class and so is not bound."""
    kind = getattr(owner, "__self_class__", None) if type(owner) is super else owner
    bases = inspect.getmro(kind) if isinstance(kind, type) and _is_extensible(kind) else ()
    return any(vars(base).get(name) is function for base in bases if not is_source_class(base))


def _is_extensible(kind: Any) -> bool:
    return type(kind) is type and issubclass(kind, Extensible)


def _only_for_instances(method: Any) -> Any:
    """On any other object, the method could set attributes that the source may not."""

    def call(instance: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not _is_extensible(type(instance)):
            raise TypeError(f"{method.__qualname__} cannot take a {type(instance).__name__}")
        return method(instance, *args, **kwargs)

    return call


def exists(owner: Any, name: str) -> bool:
    """It runs no hidden property, since programs add their own to tensors and variables."""
    if issubclass(type(owner), Exposed) and name not in type(owner).EXPOSED:
        return inspect.getattr_static(owner, name, exists) is not exists
    return hasattr(owner, name)


def writable(owner: Any, name: str) -> Any:
    is_data = type(owner) is EasyDict or type(owner) in NAMESPACE_CLASSES
    if not name.startswith("__") and (is_data or belongs_to_source(owner)):
        return owner
    supervisor.forbid(f"change the attribute {name} of a {type(owner).__name__}")


def _may_read(owner: Any, kind: type, name: str) -> bool:
    if issubclass(kind, Exposed) and not is_source_class(kind):
        return name in kind.EXPOSED
    is_base = kind is type and (owner in (*CONTAINERS, object, Exception) or _is_extensible(owner))
    if is_base or belongs_to_source(owner.__self__ if kind is super else owner):
        return name in _OWN_SPECIAL or not (name.startswith("__") or name in _INHERITED_TRAPS)
    if kind in CONTAINERS or kind in NAMESPACE_CLASSES:
        return not name.startswith("__")
    return any(issubclass(kind, kinds) and name in allowed for kinds, allowed in _BY_TYPE)
