"""An unpickler that builds plain data and nothing else.

No real class gets a pickle's raw state: NumPy trusts that state enough to read any address. So
arrays, dtypes and networks arrive as records, and `_resolve` checks and converts them.
"""

import math
import pickle
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from torchtfutil.compat.trace import dtypes
from torchtfutil.compat.trace.shapes import Dimension, TensorShape
from torchtfutil.compat.trace.supervisor import TRUST_HINT
from torchtfutil.easydict import EasyDict
from torchtfutil.errors import Error


@dataclass(eq=False)
class StoredNetwork:
    """A network's state, before any of its source has run."""

    state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Record:
    """Takes the state that a pickle would give to a real object."""

    state: Any = None

    def __init__(self, *args: Any) -> None:
        self.args = args

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Array(_Record):
    pass


class _DType(_Record):
    pass


class _EasyDict(dict[str, Any]):
    def __setstate__(self, state: Any) -> None:
        self.update(state or {})


class _Function:
    """A callable that a pickle cannot set attributes on."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self, *args: Any) -> Any:
        return self._function(*args)

    def __setstate__(self, state: Any) -> None:
        raise pickle.UnpicklingError("it gives a state to a function")


def _real_dtype(record: Any) -> np.dtype:
    code = record.args[0]
    if record.state[2] is not None or record.state[3] is not None or not isinstance(code, str):
        raise pickle.UnpicklingError("it holds a structured array")
    dtype = np.dtype(code)
    if dtype.kind not in "biufcSUO":
        raise pickle.UnpicklingError(f"it holds an array of type {dtype}")
    return dtype.newbyteorder(record.state[1]) if record.state[1] in ("<", ">") else dtype


def _from_buffer(data: Any, dtype: Any, shape: Any, order: Any) -> np.ndarray:
    data = data.encode("latin-1") if isinstance(data, str) else data  # written by Python 2
    real = _real_dtype(dtype)
    if real.hasobject:
        raise pickle.UnpicklingError("it gives raw bytes to an array of objects")
    if not isinstance(data, bytes | bytearray) or len(data) != math.prod(shape) * real.itemsize:
        raise pickle.UnpicklingError(f"an array's data does not fill its shape {shape}")
    return np.frombuffer(data, real).reshape(shape, order=order)


def _object_array(items: list[Any], shape: Any) -> np.ndarray:
    """How `np.save` wraps a dict. The items are in C order, whatever the array's layout was."""
    if len(items) != math.prod(shape):
        raise pickle.UnpicklingError(f"an array's data does not fill its shape {shape}")
    return np.fromiter(items, object, len(items)).reshape(shape)


def _latin_1(text: str, encoding: str) -> bytes:
    """How protocol 2 spells bytes."""
    if encoding != "latin1":
        raise pickle.UnpicklingError(f"it holds text in the encoding {encoding!r}")
    return text.encode("latin-1")


def _scalar(dtype: Any, data: Any) -> Any:
    return np.str_("") if data == b"" else _from_buffer(data, dtype, (), "C")[()]


_PLAIN: dict[tuple[str, str], Callable[..., Any]] = {
    ("numpy.core.multiarray", "_reconstruct"): _Array,
    ("numpy.core.multiarray", "scalar"): _scalar,
    ("numpy.core.numeric", "_frombuffer"): _from_buffer,
    ("numpy", "ndarray"): _Array,
    ("numpy", "dtype"): _DType,
    ("_codecs", "encode"): _latin_1,
    ("builtins", "bytes"): lambda: b"",
    ("builtins", "set"): set,
    ("builtins", "frozenset"): frozenset,
    ("builtins", "complex"): complex,
    ("builtins", "slice"): slice,
    ("collections", "OrderedDict"): OrderedDict,
}
_TENSORFLOW: dict[str, Callable[..., Any]] = {
    "Dimension": Dimension,
    "TensorShape": TensorShape,
    "TensorShapeV1": TensorShape,
    "as_dtype": dtypes.as_dtype,
}
_SCALAR_TYPES = {
    ("numpy", name): np.dtype(name).type for name in dtypes.BY_NAME if name != "bfloat16"
}
_SCALAR_TYPES |= {("numpy", "bool_"): np.bool_}
_SCALAR_TYPES |= {("builtins", kind.__name__): kind for kind in (int, float, bool)}


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], title: str, trust: bool) -> None:
        super().__init__(file, encoding="latin-1")
        self._title, self._trust = title, trust

    def find_class(self, module: str, name: str) -> Any:
        parts = module.split(".")
        if name == "Network" and (parts[-1] in ("tfutil", "network") or "tflib" in parts):
            return StoredNetwork
        if (module, name) == ("torchtfutil.network.network", "trusted_network"):
            return _Function(StoredNetwork)  # here only the caller can give trust
        if name == "EasyDict":
            return _EasyDict
        if name in _TENSORFLOW and parts[0] in ("tensorflow", "torchtfutil"):
            return _Function(_TENSORFLOW[name])
        if self._trust:
            return super().find_class(module, name)
        key = (module.replace("numpy._core", "numpy.core").replace("__builtin__", "builtins"), name)
        if key in _PLAIN:
            return _Function(_PLAIN[key])
        if key in _SCALAR_TYPES:
            return _SCALAR_TYPES[key]
        raise Error(
            f"{self._title} refers to {f'{module}.{name}'!r:.120}, which is neither a network nor "
            f"plain data, so it was not opened. {TRUST_HINT}"
        )


def read_pickle(file: IO[bytes], title: str, trust: bool) -> Any:
    """The pickle's content, with a `StoredNetwork` for each network."""
    try:
        return _resolve(_Unpickler(file, title, trust).load(), {})
    except Error:
        raise
    except Exception as error:
        if isinstance(error, EOFError) or "truncated" in str(error):
            message = "is cut off. The download or copy probably stopped early; get it again."
        elif isinstance(error, ImportError):
            message = f"needs a module that is missing ({error}). Put that on sys.path."
        else:
            reason = f"{type(error).__name__}: {str(error)[:200]}"
            message = f"is not a readable pickle ({reason}). Get a fresh copy."
        raise Error(f"{title} {message}") from error


_IN_PROGRESS = object()


def _resolve(value: Any, done: dict[int, tuple[Any, Any]]) -> Any:
    if id(value) in done:
        if done[id(value)][1] is _IN_PROGRESS:
            raise pickle.UnpicklingError("a value contains itself")
        return done[id(value)][1]
    done[id(value)] = value, _IN_PROGRESS  # holding the value keeps its id unique
    result, kind = value, type(value)
    if kind in (list, tuple, set, frozenset):
        result = kind(_resolve(each, done) for each in value)
    elif kind in (dict, OrderedDict, _EasyDict):
        pairs = [(_resolve(key, done), _resolve(each, done)) for key, each in value.items()]
        result = (EasyDict if kind is _EasyDict else kind)(pairs)
    elif kind is StoredNetwork:
        value.state = _resolve(value.state, done)
    elif kind is _DType:
        result = _real_dtype(value)
    elif kind is _Array:
        *_, shape, dtype, is_fortran, data = value.state
        if type(data) is list and _real_dtype(dtype).hasobject:
            result = _object_array(_resolve(data, done), shape)
        else:
            result = _from_buffer(data, dtype, shape, "F" if is_fortran else "C")
    elif kind is _Function:
        raise pickle.UnpicklingError("it holds a function")
    done[id(value)] = value, result
    return result
