"""The standard library's plain objects, made from a file's parts without running any of them."""

import argparse
import datetime
import os
import pathlib
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import numpy as np

from torchtfutil.base.easydict import EasyDict

NAMESPACES = (argparse.Namespace, SimpleNamespace)
MOMENTS = (datetime.date, datetime.time, datetime.datetime)
#: These cannot change, and hold nothing but numbers and text.
PATHS_AND_TIMES = (pathlib.PurePath, *MOMENTS, datetime.timedelta, datetime.timezone)
#: What a `defaultdict` may call, apart from NumPy's types of numbers.
FACTORIES = (bool, int, float, str, list, tuple, dict, set, frozenset)
CONTAINER_FACTORIES = (OrderedDict, EasyDict, Counter, deque)
#: A path of another system cannot be made here, so it becomes a pure one.
PATHS: dict[str, type] = {
    "PurePosixPath": pathlib.PurePosixPath,
    "PureWindowsPath": pathlib.PureWindowsPath,
    "PosixPath": pathlib.PosixPath if os.name == "posix" else pathlib.PurePosixPath,
    "WindowsPath": pathlib.WindowsPath if os.name == "nt" else pathlib.PureWindowsPath,
}


class OddObject(ValueError):
    """It may be sound, but it is more than data."""


def check_attributes(kind: type, names: Iterable[Any]) -> None:
    """Python and NumPy would call a special attribute, or read any address through it."""
    for name in names:
        if type(name) is not str or name.startswith("__") or name in dir(kind):
            raise OddObject(f"a {kind.__name__} has the attribute {name!r:.60}")


def namespace(kind: type, attributes: Any) -> Any:
    if not isinstance(attributes, dict | None):
        raise OddObject(f"the state of a {kind.__name__} is not a dict of attributes")
    check_attributes(kind, attributes or {})
    made = kind()
    vars(made).update(attributes or {})
    return made


def is_factory(value: Any) -> bool:
    is_number = type(value) is type and issubclass(value, np.number | np.bool_)
    return is_number or any(value is each for each in (None, *FACTORIES, *CONTAINER_FACTORIES))


def default_dict(items: Any, factory: Any = None) -> Any:
    if not isinstance(items, dict):
        raise ValueError("a defaultdict is not filled from a dict")
    if not is_factory(factory):
        raise OddObject("a defaultdict has a factory that is no plain type")
    return defaultdict(factory, items)


def queue(items: Any = (), maxlen: Any = None) -> deque[Any]:
    if not isinstance(items, list | tuple):
        raise ValueError("a deque is filled from a lone value")
    return deque(items, maxlen)


def moment(kind: Any, *args: Any) -> Any:
    """The constructor hardly checks its pickled bytes, and `replace` does."""
    return kind(*args).replace()
