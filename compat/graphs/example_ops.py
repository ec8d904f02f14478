"""Parsing serialized Examples. Graph files get the dense features, and programs all kinds."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from google.protobuf import message

from torchtfutil.compat.formats.example_messages import CLASSES
from torchtfutil.compat.graphs.nodes import shape_from
from torchtfutil.compat.graphs.string_ops import as_strings, row_coordinates, sparse_kinds
from torchtfutil.compat.ir import dtypes, shapes
from torchtfutil.compat.ir.blocks import Context
from torchtfutil.compat.kernels.string_values import Strings, require_bytes
from torchtfutil.compat.ops import arrangement
from torchtfutil.compat.ops.registry import graph_op
from torchtfutil.compat.trace import CONTEXT, Tensor, emit_many, tracer

FIELDS = {"string": "bytes_list", "float32": "float_list", "int64": "int64_list"}
_ARRAY_TYPES = {"bytes_list": object, "float_list": np.float32, "int64_list": np.int64}
#: For one key: the key, its field, its form, its shape, and its default or padding.
Wanted = tuple[str, str, str, tuple[int, ...], Any]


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


def column(features: list[Any], wanted: Wanted, device: torch.device, is_single: bool) -> Any:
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
    longest = max(lengths, default=0)
    require_bytes(16 * len(rows) * longest, f"the feature {key!r}")
    if form == "padded":
        steps = [longest // max(size, 1)]
        rows = [np.concatenate([row, default.repeat(longest - len(row))]) for row in rows]
    array = np.concatenate([nothing, *rows])
    if form != "sparse":
        return [
            _tensor(array.reshape([*([] if is_single else [len(rows)]), *steps, *shape]), device)
        ]
    indices, sizes = row_coordinates(lengths, device)
    return [indices[:, int(is_single) :], _tensor(array, device), sizes[int(is_single) :]]


def messages(kind: str, serialized: Strings, rank: int) -> list[Any]:
    if serialized.ndim != rank:
        raise ValueError(f"serialized must have rank {rank}, not shape {list(serialized.shape)}")
    require_bytes(8 * serialized.nbytes, "parsing")  # a byte can stand for an int64
    try:
        return list(map(CLASSES[kind].FromString, serialized.array.flat))
    except message.DecodeError:
        raise ValueError(f"a record is no tf.train.{kind}") from None


def parse_examples(context: Context, x: Strings, rank: int, wanted: Sequence[Wanted]) -> Any:
    maps = [each.features.feature for each in messages("Example", x, rank)]
    columns = (column([m.get(w[0]) for m in maps], w, context.device, not rank) for w in wanted)
    return tuple(part for each in columns for part in each)


def result_kinds(wanted: Sequence[Wanted], leading: shapes.Dims) -> Iterator[Any]:
    for _, field, form, shape, _ in wanted:
        dtype = next(dtypes.as_dtype(name) for name, each in FIELDS.items() if each == field)
        if form == "sparse":
            yield from sparse_kinds(len(leading) + 1, dtype)
        else:
            yield (*leading, *([None] if form == "padded" else []), *shape), dtype


def _keys(tensors: Sequence[Tensor]) -> list[str]:
    values: list[Any] = [tracer.static_value(as_strings(x)) for x in tensors]
    if any(each is None for each in values):
        raise ValueError("the names of its features must be constants")
    return [key.decode(errors="replace") for each in values for key in each.array.flat]


def _dense(
    x: Tensor, keys: list[str], defaults: Sequence[Tensor], dense_shapes: Any, others: Any
) -> list[Tensor]:
    """An empty default makes a feature required. A free first axis is padded with the default."""
    if others:
        raise ValueError("sparse and ragged features are not supported")
    if not len(keys) == len(defaults) == len(dense_shapes) or x.rank > 1:
        raise ValueError("its inputs do not fit its features")
    wanted: list[Wanted] = []
    for key, given, sizes in zip(keys, defaults, dense_shapes, strict=True):
        shape: Any = shape_from(sizes)
        if shape is None or None in shape[1:] or given.dtype.name not in FIELDS:
            raise ValueError(f"the feature {key!r:.80} has a wrong shape or type")
        is_padded, is_required = None in shape, shapes.element_count(given.static_shape) == 0
        default = (
            None
            if is_required and not is_padded
            else arrangement.reshape(given, [] if is_padded else shape)
        )
        form = "padded" if is_padded else "fixed"
        wanted.append((key, FIELDS[given.dtype.name], form, shape[is_padded:], default))
    args = (parse_examples, CONTEXT, as_strings(x), x.rank, wanted)
    return emit_many("ParseExample", *args, results=list(result_kinds(wanted, x.dims)))


@graph_op("ParseExample", ignores="sparse_types")
def parse_batch(
    x: Tensor, names: Tensor, *rest: Tensor, Nsparse: int = 0, Ndense: int, dense_shapes: Any = ()
) -> list[Tensor]:
    return _dense(x, _keys(rest[:Ndense]), rest[Ndense:], dense_shapes, Nsparse)


@graph_op("ParseExampleV2", ignores="num_sparse sparse_types ragged_value_types ragged_split_types")
def parse_any(
    x: Tensor,
    names: Tensor,
    sparse_keys: Tensor,
    dense_keys: Tensor,
    ragged_keys: Tensor,
    *defaults: Tensor,
    dense_shapes: Any = (),
) -> list[Tensor]:
    return _dense(x, _keys([dense_keys]), defaults, dense_shapes, _keys([sparse_keys, ragged_keys]))


@graph_op("ParseSingleExample", ignores="sparse_keys sparse_types")
def parse_one(
    x: Tensor, *defaults: Tensor, num_sparse: int = 0, dense_keys: Any = (), dense_shapes: Any = ()
) -> list[Tensor]:
    return _dense(x, list(dense_keys), defaults, dense_shapes, num_sparse)
