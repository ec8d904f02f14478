"""`tf.parse_example` and its relatives. A batch and a sequence both give a column of features."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from google.protobuf import message

from torchtfutil.compat.formats.example_messages import CLASSES
from torchtfutil.compat.ir import dtypes, shapes, supervisor
from torchtfutil.compat.ir.blocks import Context
from torchtfutil.compat.kernels.string_values import Strings, as_bytes
from torchtfutil.compat.ops import arrangement, creation
from torchtfutil.compat.scripts.data.sparse_tensors import (
    SparseTensor,
    row_coordinates,
    sparse_kinds,
)
from torchtfutil.compat.scripts.graph.entry_points import entry_point
from torchtfutil.compat.scripts.program_names import offer
from torchtfutil.compat.trace import CONTEXT, Tensor, convert, emit_many

_PACKAGES = "tensorflow tensorflow.io"
_FIELDS = {"string": "bytes_list", "float32": "float_list", "int64": "int64_list"}
_ARRAY_TYPES = {"bytes_list": object, "float_list": np.float32, "int64_list": np.int64}
#: For one key: the key, its field, its form, its shape, and its default or padding.
Wanted = tuple[str, str, str, tuple[int, ...], Any]
Parsed = dict[Any, Tensor | SparseTensor]


@offer(_PACKAGES)
class FixedLenFeature(NamedTuple):
    shape: Any
    dtype: Any
    default_value: Any = None


@offer(_PACKAGES)
class FixedLenSequenceFeature(NamedTuple):
    shape: Any
    dtype: Any
    allow_missing: bool = False
    default_value: Any = None


@offer(_PACKAGES)
class VarLenFeature(NamedTuple):
    dtype: Any


def _values(feature: Any, key: str, field: str) -> np.ndarray | None:
    if feature is None or (kind := feature.WhichOneof("kind")) is None:
        return None
    if kind != field:
        raise ValueError(f"the feature {key!r} holds a {kind}, where a {field} is expected")
    count = len(values := getattr(feature, field).value)
    if field == "float_list" and count > 64:  # their packed form is much quicker to read
        listed = feature.float_list
        listed.DiscardUnknownFields()
        return np.frombuffer(listed.SerializeToString()[-4 * count :], "<f4").astype(np.float32)
    return np.fromiter(values, _ARRAY_TYPES[field], count)


def _tensor(array: np.ndarray, device: torch.device) -> Any:
    return Strings(array) if array.dtype.hasobject else torch.from_numpy(array).to(device)


def _column(features: list[Any], wanted: Wanted, device: torch.device, is_single: bool) -> Any:
    """One dense tensor, or the three parts of a sparse one."""
    key, field, form, shape, default = wanted
    rows: list[Any] = [_values(each, key, field) for each in features]
    size = math.prod(shape)
    if is_single and form == "fixed" and rows[0] is not None and len(rows[0]) == size:
        return [_tensor(rows[0].reshape(shape), device)]  # the usual case, for which speed matters
    nothing = np.empty(0, _ARRAY_TYPES[field])
    if default is not None:
        default = (default.array if field == "bytes_list" else default.numpy(force=True)).ravel()
    if form == "fixed" and default is None and any(row is None for row in rows):
        raise ValueError(f"the feature {key!r} is required, but an example lacks it")
    rows = [(default if form == "fixed" else nothing) if row is None else row for row in rows]
    lengths, steps = list(map(len, rows)), list[int]()
    for count in lengths:
        if count != size if form == "fixed" else count % max(size, 1):
            raise ValueError(f"the feature {key!r} has {count} values for the shape {list(shape)}")
    if form == "padded":
        longest = max(lengths, default=0)
        steps = [longest // max(size, 1)]
        rows = [np.concatenate([row, default.repeat(longest - len(row))]) for row in rows]
    array = np.concatenate([nothing, *rows])
    if form != "sparse":
        return [
            _tensor(array.reshape([*([] if is_single else [len(rows)]), *steps, *shape]), device)
        ]
    indices, sizes = row_coordinates(lengths, device)
    return [indices[:, int(is_single) :], _tensor(array, device), sizes[int(is_single) :]]


def _messages(kind: str, serialized: Strings, rank: int) -> list[Any]:
    if serialized.ndim != rank:
        raise ValueError(f"serialized must have rank {rank}, not shape {list(serialized.shape)}")
    try:
        return list(map(CLASSES[kind].FromString, serialized.array.flat))
    except message.DecodeError:
        raise ValueError(f"a record is no tf.train.{kind}") from None


def _parse_examples(context: Context, x: Strings, rank: int, wanted: Sequence[Wanted]) -> Any:
    maps = [each.features.feature for each in _messages("Example", x, rank)]
    columns = (_column([m.get(w[0]) for m in maps], w, context.device, not rank) for w in wanted)
    return tuple(part for column in columns for part in column)


def _parse_sequence(
    context: Context,
    x: Strings,
    fixed: Sequence[Wanted],
    listed: Sequence[Wanted],
    required: Sequence[str],
) -> Any:
    (example,), parts = _messages("SequenceExample", x, 0), []
    lists = example.feature_lists.feature_list
    if missing := [key for key in required if key not in lists]:
        raise ValueError(f"the feature list {missing[0]!r} is required, but an example lacks it")
    for each in fixed:
        parts += _column([example.context.feature.get(each[0])], each, context.device, True)
    for each in listed:
        parts += _column(list(lists[each[0]].feature), each, context.device, False)
    return tuple(parts)


def _ordered(features: Any) -> dict[Any, Any]:
    """As in TensorFlow's results: the sparse ones first, and each kind by its keys."""
    given = features or {}
    keys = sorted(given, key=lambda key: (not isinstance(given[key], VarLenFeature), key))
    return {key: given[key] for key in keys}


def _wanted(key: Any, feature: Any, is_list: bool) -> Wanted:
    kinds = (VarLenFeature, FixedLenSequenceFeature if is_list else FixedLenFeature)
    if not isinstance(feature, (*kinds, FixedLenSequenceFeature)):
        raise ValueError(
            f"The feature {key!r} cannot be parsed as a {type(feature).__name__} here."
        )
    dtype, key = dtypes.as_dtype(feature.dtype), as_bytes(key).decode()
    if dtype.name not in _FIELDS:
        raise TypeError(f"The feature {key!r} must be float32, int64 or string, not {dtype.name}.")
    if isinstance(feature, VarLenFeature):
        return key, _FIELDS[dtype.name], "sparse", (), None
    shape: Any = shapes.as_shape(feature.shape)
    if shape is None or None in shape:
        raise ValueError(f"The feature {key!r} needs a fully known shape, not {feature.shape}.")
    form, default = "fixed", feature.default_value
    if is_list and default is not None:
        supervisor.unsupported("a default_value for a feature list")
    elif not is_list and isinstance(feature, FixedLenSequenceFeature):
        if not feature.allow_missing:
            raise ValueError(f"The FixedLenSequenceFeature {key!r} needs allow_missing=True here.")
        form, default = "padded", creation.zeros([], dtype) if default is None else default
    if default is not None:
        default = arrangement.reshape(convert(default, dtype), shape if form == "fixed" else [])
    return key, _FIELDS[dtype.name], form, shape, default


def _kinds(wanted: Sequence[Wanted], leading: shapes.Dims) -> Iterator[Any]:
    for _, field, form, shape, _ in wanted:
        dtype = next(dtypes.as_dtype(name) for name, each in _FIELDS.items() if each == field)
        if form == "sparse":
            yield from sparse_kinds(len(leading) + 1, dtype)
        else:
            yield (*leading, *([None] if form == "padded" else []), *shape), dtype


def _by_key(features: Mapping[Any, Any], parts: Iterator[Tensor]) -> Parsed:
    return {
        key: SparseTensor(next(parts), next(parts), next(parts))
        if isinstance(feature, VarLenFeature)
        else next(parts)
        for key, feature in features.items()
    }


def _parsed(serialized: Any, features: Mapping[Any, Any], rank: int, name: str | None) -> Parsed:
    if not (features := _ordered(features)):
        raise ValueError("There are no features to parse.")
    x = convert(serialized, dtypes.string)
    leading = shapes.known_rank(shapes.merge(x.static_shape, (None,) * rank))
    wanted = [_wanted(*item, is_list=False) for item in features.items()]
    args, kinds = (_parse_examples, CONTEXT, x, rank, wanted), list(_kinds(wanted, leading))
    return _by_key(features, iter(emit_many("ParseExample", *args, results=kinds, name=name)))


@offer(_PACKAGES)
@entry_point
def parse_example(
    serialized: Any, features: Any, name: str | None = None, example_names: Any = None
) -> Parsed:
    return _parsed(serialized, features, 1, name)


@offer(_PACKAGES)
@entry_point
def parse_single_example(
    serialized: Any, features: Any, name: str | None = None, example_names: Any = None
) -> Parsed:
    return _parsed(serialized, features, 0, name)


@offer(_PACKAGES)
@entry_point
def parse_single_sequence_example(
    serialized: Any,
    context_features: Any = None,
    sequence_features: Any = None,
    example_name: Any = None,
    name: str | None = None,
) -> tuple[Parsed, Parsed]:
    shared, lists = _ordered(context_features), _ordered(sequence_features)
    if not (shared or lists):
        raise ValueError("There are no features to parse.")
    fixed = [_wanted(*item, is_list=False) for item in shared.items()]
    listed = [_wanted(*item, is_list=True) for item in lists.items()]
    pairs = zip(listed, lists.values(), strict=True)
    required = [each[0] for each, given in pairs if not getattr(given, "allow_missing", True)]
    args = (_parse_sequence, CONTEXT, convert(serialized, dtypes.string), fixed, listed, required)
    kinds = [*_kinds(fixed, ()), *_kinds(listed, (None,))]
    parts = iter(emit_many("ParseSingleSequenceExample", *args, results=kinds, name=name))
    return _by_key(shared, parts), _by_key(lists, parts)
