"""`tf.parse_example` and its relatives. A batch and a sequence both give a column of features."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torchtfutil.compat.graphs.example_ops import (
    FIELDS,
    Wanted,
    column,
    messages,
    parse_examples,
    result_kinds,
)
from torchtfutil.compat.ir import dtypes, shapes, supervisor
from torchtfutil.compat.ir.blocks import Context
from torchtfutil.compat.kernels.string_values import Strings, as_bytes
from torchtfutil.compat.ops import arrangement, creation
from torchtfutil.compat.scripts.data.sparse_tensors import (
    SparseTensor,
)
from torchtfutil.compat.scripts.graph.entry_points import entry_point
from torchtfutil.compat.scripts.program_names import offer
from torchtfutil.compat.trace import CONTEXT, Tensor, convert, emit_many

_PACKAGES = "tensorflow tensorflow.io"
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


def _parse_sequence(
    context: Context,
    x: Strings,
    fixed: Sequence[Wanted],
    listed: Sequence[Wanted],
    required: Sequence[str],
) -> Any:
    (example,), parts = messages("SequenceExample", x, 0), []
    lists = example.feature_lists.feature_list
    if missing := [key for key in required if key not in lists]:
        raise ValueError(f"the feature list {missing[0]!r} is required, but an example lacks it")
    for each in fixed:
        parts += column([example.context.feature.get(each[0])], each, context.device, True)
    for each in listed:
        parts += column(list(lists[each[0]].feature), each, context.device, False)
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
    if dtype.name not in FIELDS:
        raise TypeError(f"The feature {key!r} must be float32, int64 or string, not {dtype.name}.")
    if isinstance(feature, VarLenFeature):
        return key, FIELDS[dtype.name], "sparse", (), None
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
    return key, FIELDS[dtype.name], form, shape, default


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
    args, kinds = (parse_examples, CONTEXT, x, rank, wanted), list(result_kinds(wanted, leading))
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
    kinds = [*result_kinds(fixed, ()), *result_kinds(listed, (None,))]
    parts = iter(emit_many("ParseSingleSequenceExample", *args, results=kinds, name=name))
    return _by_key(shared, parts), _by_key(lists, parts)
