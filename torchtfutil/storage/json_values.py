"""Python values as JSON that loses neither types nor bits. docs/format.md is the specification."""

import base64
import datetime
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from functools import partial
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from torchtfutil.base.easydict import EasyDict
from torchtfutil.base.errors import Error
from torchtfutil.compat.formats.pickles import plain_objects
from torchtfutil.compat.formats.pickles.extent import Tables
from torchtfutil.compat.ir import dtypes
from torchtfutil.compat.ir.shapes import Dimension, TensorShape

_SEQUENCES: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, type] = {"dict": dict, "easydict": EasyDict, "ordereddict": OrderedDict}
_MAPPINGS |= {"counter": Counter}
_NAMESPACES = dict(zip(("namespace", "simple_namespace"), plain_objects.NAMESPACES, strict=True))
_TYPES: dict[str, type] = {kind.__name__: kind for kind in (int, float, bool)}
_TYPES |= {f"numpy.{name}": np.dtype(name).type for name in dtypes.BY_NAME}
_FIRST_TYPES = tuple(_TYPES.values())
_TYPES |= {x.__name__: x for x in (*plain_objects.FACTORIES, *plain_objects.CONTAINER_FACTORIES)}


def is_plain_type(value: Any) -> bool:
    return any(value is each for each in _TYPES.values())


def version_for(value: Any) -> int:
    """The first version of the format that has this kind of value."""
    is_late_type = is_plain_type(value) and value not in _FIRST_TYPES
    is_late = is_late_type or type(value) is Counter or _as_parts(value) is not None
    return 3 if is_late else 1


def _as_parts(value: Any) -> tuple[str, list[Any]] | None:
    """The tag of an object of the standard library, and the values that `_FROM_PARTS` takes."""
    kind = type(value)
    if kind in plain_objects.NAMESPACES:
        return next(tag for tag, each in _NAMESPACES.items() if each is kind), [vars(value)]
    if kind is defaultdict and plain_objects.is_factory(factory := value.default_factory):
        return "defaultdict", [dict(value), factory]
    if kind is deque:
        return "deque", [list(value), value.maxlen]
    if isinstance(value, PurePath) and plain_objects.PATHS.get(kind.__name__) is kind:
        return "path", [kind.__name__, str(value)]
    if kind is datetime.date:
        return "date", [value.isoformat()]
    if kind in plain_objects.MOMENTS:
        return kind.__name__, [value.replace(tzinfo=None).isoformat(), value.tzinfo, value.fold]
    if kind is datetime.timedelta:
        return "timedelta", [value.days, value.seconds, value.microseconds]
    return ("timezone", list(value.__getinitargs__())) if kind is datetime.timezone else None


def _moment(kind: Any, text: str, zone: Any, fold: int) -> Any:
    return kind.fromisoformat(text).replace(tzinfo=zone, fold=fold)


_FROM_PARTS: dict[str, Callable[..., Any]] = {
    **{tag: partial(plain_objects.namespace, kind) for tag, kind in _NAMESPACES.items()},
    "defaultdict": plain_objects.default_dict,
    "deque": plain_objects.queue,
    "path": lambda kind, text: plain_objects.PATHS[kind](text),
    "date": datetime.date.fromisoformat,
    "time": partial(_moment, datetime.time),
    "datetime": partial(_moment, datetime.datetime),
    "timedelta": datetime.timedelta,
    "timezone": datetime.timezone,
}


def encode(value: Any, where: str, special: Callable[[Any], Any]) -> Any:
    """`special` encodes networks, tensors and imports, and returns `None` for other values."""
    kind = type(value)
    if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
        return value
    if (encoded := special(value)) is not None:
        return encoded
    if found := _as_parts(value):
        try:
            plain_objects.check_attributes(kind, vars(value) if found[0] in _NAMESPACES else ())
        except plain_objects.OddObject as error:
            raise Error(f"Cannot save {where}: {error}. Remove that.") from None
        return {found[0]: [encode(each, where, special) for each in found[1]]}
    if isinstance(value, list | tuple | set | frozenset):
        items = [encode(each, f"{where}[{i}]", special) for i, each in enumerate(value)]
        tag = next((tag for tag, base in _SEQUENCES.items() if isinstance(value, base)), None)
        return items if tag is None else {tag: items}
    if isinstance(value, dict):
        tag = next((tag for tag, exact in _MAPPINGS.items() if kind is exact), None)
        tag = tag or ("easydict" if "EasyDict" in kind.__name__ else "dict")
        pairs = value.items()
        return {tag: [[encode(x, f"{where}[{k!r}]", special) for x in (k, v)] for k, v in pairs]}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcSU":
        array = np.asarray(value)
        described = {"dtype": array.dtype.str, "shape": array.shape, "data": _text(array.tobytes())}
        return {"array" if isinstance(value, np.ndarray) else "scalar": described}
    if isinstance(value, np.ndarray) and value.dtype == object:
        return {"objects": [value.shape, encode(list(value.flat), where, special)]}
    if kind is slice:
        return {"slice": encode([value.start, value.stop, value.step], where, special)}
    for tag, (base, write, _) in _SIMPLE.items():
        if isinstance(value, base) and (tag != "type" or is_plain_type(value)):
            return {tag: write(value)}
    raise Error(
        f"Cannot save {where}, which is a {kind.__name__}. A file holds networks, arrays, tensors, "
        "numbers, text, importable names and containers of those. Use one of those in its place."
    )


class Decoder:
    """For the values of one file. `special` decodes the tags of networks, tensors and imports."""

    def __init__(self, special: dict[str, Callable[[Any], Any]]) -> None:
        self._special, self._tables = special, Tables()

    def decode(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self.decode(each) for each in value]
        if not isinstance(value, dict):
            return value
        ((tag, content),) = value.items()
        if tag in self._special:
            return self._special[tag](content)
        if tag in _SIMPLE:
            return _SIMPLE[tag][2](content)
        if tag in ("array", "scalar"):
            return _array(content) if tag == "array" else _array(content)[()]
        if not isinstance(content, list):
            raise ValueError(f"the content of {tag!r:.40} is no list")
        items = self.decode(content)
        if tag in _FROM_PARTS:
            return _FROM_PARTS[tag](*items)
        if tag == "objects":
            return np.fromiter(items[1], object, len(items[1])).reshape(content[0])
        if tag in _MAPPINGS:
            return self._tables.fill(_MAPPINGS[tag](), items)
        if tag in ("set", "frozenset"):
            items = self._tables.fill(set(), items)
        return slice(*items) if tag == "slice" else _SEQUENCES[tag](items)


def _array(content: dict[str, Any]) -> np.ndarray:
    return np.frombuffer(_bytes(content["data"]), content["dtype"]).reshape(content["shape"]).copy()


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _bytes(text: str) -> bytes:
    return base64.b64decode(text, validate=True)


# Tag to (type, writer, reader).
_SIMPLE: dict[str, tuple[Any, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "float": (float, repr, float),
    "complex": (complex, repr, complex),
    "bytes": (bytes, _text, _bytes),
    "bytearray": (bytearray, _text, lambda text: bytearray(_bytes(text))),
    "range": (range, lambda r: [r.start, r.stop, r.step], lambda parts: range(*parts)),
    "type": (type, lambda t: next(k for k in _TYPES if _TYPES[k] is t), _TYPES.__getitem__),
    "numpy_dtype": (np.dtype, str, np.dtype),
    "torch_dtype": (
        torch.dtype,
        lambda dtype: dtypes.as_dtype(dtype).name,
        lambda name: dtypes.as_dtype(name).torch,
    ),
    "tf_dtype": (dtypes.DType, lambda dtype: dtype.name, dtypes.as_dtype),
    "tf_dimension": (Dimension, lambda dimension: dimension.value, Dimension),
    "tf_shape": (TensorShape, lambda shape: shape.sizes, TensorShape),
}
