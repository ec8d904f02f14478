"""The classes and functions that a pickle may name, and what stands for each."""

import datetime
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from functools import partial
from pickle import UnpicklingError
from typing import Any

import numpy as np

from torchtfutil.base import pickled_names
from torchtfutil.base.easydict import EasyDict
from torchtfutil.compat.formats.pickles import numpy_objects, plain_objects
from torchtfutil.compat.formats.pickles.records import Name, NotPlain, StoredNetwork
from torchtfutil.compat.ir import dtypes
from torchtfutil.compat.ir.shapes import Dimension, TensorShape

NETWORK = Name("Network", lambda state: StoredNetwork(state), takes_state=True)
DICT, SET, FROZENSET = (Name(kind.__name__, kind, value=kind) for kind in (dict, set, frozenset))
EASY_DICT = Name("EasyDict", EasyDict, takes_state=True, value=EasyDict)
ORDERED_DICT = Name("OrderedDict", OrderedDict, takes_state=True, value=OrderedDict)
COUNTER = Name("Counter", Counter, value=Counter)
TABLES = (DICT, SET, FROZENSET, EASY_DICT, ORDERED_DICT, COUNTER)
DEQUE = Name("deque", plain_objects.queue, value=deque)
#: Protocols 0 and 1 make an instance with this function of `copyreg`.
RECONSTRUCTOR = Name("copyreg._reconstructor")
_MAX_PATH_PARTS = 1000


def _latin_1(text: str, encoding: str) -> bytes:
    """How protocol 2 spells bytes."""
    if encoding not in ("latin1", "latin-1"):
        raise UnpicklingError("it holds bytes in another encoding than Latin-1")
    return text.encode("latin-1")


def _bytearray(data: Any = b"", *encoding: str) -> bytearray:
    return bytearray(memoryview(_latin_1(data, *encoding) if encoding else data))  # never a size


def _shape(dims: Any) -> TensorShape:
    if not isinstance(dims, list | tuple | None):
        raise UnpicklingError("it holds a shape that is no list")
    return TensorShape(dims)


def _called(module: str, **makers: Callable[..., Any]) -> dict[tuple[str, str], Name]:
    return {(module, name): Name(name, make) for name, make in makers.items()}


_TYPES = {("numpy", name): np.dtype(name).type for name in dtypes.BY_NAME if name != "bfloat16"}
_TYPES |= {("numpy", "bool_"): np.bool_, ("numpy", "ndarray"): np.ndarray}
_TYPES |= {("builtins", kind.__name__): kind for kind in (*plain_objects.FACTORIES, object)}
_PLAIN = {
    **{key: Name(key[1], value=kind) for key, kind in _TYPES.items()},
    **{("builtins", name.title): name for name in (DICT, SET, FROZENSET)},
    **_called("builtins", bytes=lambda: b"", bytearray=_bytearray),
    **_called("builtins", complex=complex, range=range, slice=slice),
    **_called("_codecs", encode=_latin_1),
    **_called("numpy.core.multiarray", scalar=numpy_objects.make_scalar),
    **_called("numpy.core.numeric", _frombuffer=numpy_objects.from_buffer),
    ("numpy.core.multiarray", "_reconstruct"): Name(
        "array", numpy_objects.make_array, takes_state=True
    ),
    ("numpy", "dtype"): Name("dtype", numpy_objects.make_dtype, takes_state=True),
    ("collections", "OrderedDict"): ORDERED_DICT,
    ("collections", "Counter"): COUNTER,
    ("collections", "deque"): DEQUE,
    ("collections", "defaultdict"): Name(
        "defaultdict", lambda state, *args: plain_objects.default_dict(*args), takes_items=True
    ),
    **{
        (kind.__module__, kind.__name__): Name(
            kind.__name__, partial(plain_objects.namespace, kind), takes_state=True
        )
        for kind in plain_objects.NAMESPACES
    },
    **{
        ("pathlib", name): Name(name, kind, max_arguments=_MAX_PATH_PARTS)
        for name, kind in plain_objects.PATHS.items()
    },
    **_called("datetime", timedelta=datetime.timedelta, timezone=datetime.timezone),
    **_called(
        "datetime", **{x.__name__: partial(plain_objects.moment, x) for x in plain_objects.MOMENTS}
    ),
    ("copyreg", "_reconstructor"): RECONSTRUCTOR,
}
_TENSORFLOW = {
    "Dimension": Name("Dimension", Dimension),
    "TensorShape": Name("TensorShape", _shape),
    "TensorShapeV1": Name("TensorShape", _shape),
    "as_dtype": Name("a data type", dtypes.as_dtype),
}
# Python 2's spellings, which Python 3 writes too in protocols up to 2.
_OLD_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}
_OLD_NAMES = {"long": "int", "xrange": "range", "unicode": "str"}


def _ours(state: Any, version: Any, name: Any, *args: Any) -> Any:
    """Stands for `torchtfutil._unpickle`."""
    pickled_names.check_version(version)
    found = legacy_name("torchtfutil", name) if isinstance(name, str) else None
    if found is NETWORK:
        return StoredNetwork(state)
    if found not in _TENSORFLOW.values():
        raise NotPlain(f"it holds torchtfutil's {name!r:.80}")
    return found.make(*args)  # type: ignore[misc, union-attr]


OURS = Name("torchtfutil._unpickle", _ours, takes_state=True)


def legacy_name(module: str, name: str) -> Name | None:
    """What the old libraries defined, which forks keep under any package, and what we write."""
    package = module.partition(".")[0]
    if (module, name) == ("torchtfutil", "_unpickle"):
        return OURS
    # Only the caller can give trust, so a file's own request for it is ignored.
    if name == "Network" or (package, name) == ("torchtfutil", "trusted_network"):
        return NETWORK
    if name == "EasyDict":
        return EASY_DICT
    is_tensorflow = package in ("tensorflow", "tensorflow_core", "torchtfutil")
    return _TENSORFLOW.get(name) if is_tensorflow else None


def plain_name(module: str, name: str) -> Name | None:
    module = _OLD_MODULES.get(module, module).replace("numpy._core", "numpy.core")
    module = "pathlib" if module in ("pathlib._local", "pathlib2") else module
    return _PLAIN.get((module, _OLD_NAMES.get(name, name)))
