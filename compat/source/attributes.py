"""Which attributes stored source may read and write."""

import functools
import re
import weakref
from collections import OrderedDict, defaultdict, deque
from types import FunctionType, MappingProxyType
from typing import Any

import numpy as np

from torchtfutil.compat.source import texts
from torchtfutil.compat.source.stand_ins import StandIn, opaque
from torchtfutil.compat.trace import supervisor
from torchtfutil.compat.trace.exposed import Exposed, names
from torchtfutil.compat.trace.shapes import Dimension, TensorShape
from torchtfutil.easydict import EasyDict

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
    (re.Match, names("group groups groupdict start end span")),
    (MappingProxyType, names("get keys values items")),
    (BaseException, names("args")),
    (property, names("setter")),
    (FunctionType | type, names("__name__ __doc__ fromkeys")),
)
_OWN_SPECIAL = names("__init__ __call__ __name__ __doc__ __getitem__ __setitem__ __len__")
_source_classes: weakref.WeakSet[type] = weakref.WeakSet()


def own_class(created: Any) -> Any:
    """Let the source read and change a class and its instances."""
    _source_classes.add(created)
    return created


def is_source_class(value: Any) -> bool:
    return type(value) is type and value in _source_classes


def is_source_function(value: Any) -> bool:
    return type(value) is FunctionType and supervisor.GUARD_KEY in value.__globals__


def type_of(value: Any) -> Any:
    kind: Any = type(value)
    is_safe = kind in (*_PLAIN_TYPES, *CONTAINERS) or issubclass(kind, np.number)
    return kind if is_safe or is_source_class(kind) else opaque(kind)


def read(owner: Any, name: str) -> Any:
    kind = type(owner)
    if issubclass(kind, StandIn):
        return owner.member(name)
    if issubclass(kind, str) and name == "format":
        return functools.partial(texts.Formatter(read).format, owner)
    if name == "__class__" and is_source_class(kind):
        return kind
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
    return is_source_function(value) or is_source_class(type(value)) or is_source_class(value)


def _may_read(owner: Any, kind: type, name: str) -> bool:
    if issubclass(kind, Exposed):
        return name in kind.EXPOSED
    if _belongs_to_source(owner.__self__ if kind is super else owner):
        return name in _OWN_SPECIAL or not (name.startswith("__") or name == "mro")
    if kind in CONTAINERS:
        return not name.startswith("__")
    return any(issubclass(kind, kinds) and name in allowed for kinds, allowed in _BY_TYPE)
