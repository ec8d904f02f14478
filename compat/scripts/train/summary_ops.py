"""`tf.summary`: string tensors, each of which holds a serialized `Summary`."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from tensorboard.compat.proto.summary_pb2 import SummaryMetadata

from torchtfutil.compat.ir import dtypes, shapes
from torchtfutil.compat.kernels.string_values import strings
from torchtfutil.compat.ops import tf_scopes
from torchtfutil.compat.ops.neural.collections import add_to_collections, get_collection
from torchtfutil.compat.scripts.graph.array_values import to_array
from torchtfutil.compat.scripts.graph.entry_points import entry_point
from torchtfutil.compat.scripts.graph.host_calls import host_tensors
from torchtfutil.compat.scripts.graph.late_fetches import LateString
from torchtfutil.compat.scripts.graph.session_state import SessionState
from torchtfutil.compat.scripts.program_names import program
from torchtfutil.compat.scripts.train import summary_messages as messages
from torchtfutil.compat.trace import Tensor, convert, tracer
from torchtfutil.compat.trace.conversion import as_int
from torchtfutil.state.collection_store import GraphKeys


@program("python.ops.summary_op_util.clean_tag")
def clean_tag(name: str | None) -> str | None:
    return name and re.sub(r"[^-/\w.]", "_", name).lstrip("/")


@program("python.ops.summary_op_util.collect")
def collect(val: Tensor, collections: Any, default_collections: Any) -> None:
    add_to_collections(default_collections if collections is None else collections, val)


@program("python.ops.summary_op_util.summary_scope")
@contextmanager
def summary_scope(
    name: str | None, family: str | None = None, default_name: Any = None, values: Any = None
) -> Iterator[tuple[str, str]]:
    """Gives the tag and the scope. A family is in the tag twice, so that it also comes first."""
    prefix = "" if family is None else f"{clean_tag(family)}/"
    with tf_scopes.name_scope(prefix + (clean_tag(name) or default_name)) as scope:
        yield prefix + scope.rstrip("/"), scope


def _emit(op: str, encode: Callable[..., Any], inputs: Sequence[Tensor], name: str) -> Tensor:
    """`encode` gets the inputs as arrays, and returns a `Summary`."""
    kinds = [x.dtype for x in inputs]

    def encoded(values: Sequence[Any]) -> bytes:
        return encode(*map(to_array, values, kinds)).SerializeToString()

    def compute(state: SessionState, values: Sequence[Any]) -> tuple[Any]:
        if state.device.type == "cpu":
            return (strings(encoded(values)),)
        return (LateString(encoded, values),)

    results = [((), dtypes.string)]
    return host_tensors(op, compute, inputs, results=results, name=name, is_continuous=True)[0]


def _summary(
    op: str, encode: Callable[..., Any], inputs: Any, name: str, collections: Any, family: Any
) -> Tensor:
    trace = tracer.current()
    # The op takes the name that the scope would have had.
    with trace.changed(names=trace.names.copy()), summary_scope(name, family, op) as (tag, _):
        pass
    own_name = "/".join(filter(None, [clean_tag(family), (clean_tag(name) or op).rstrip("/")]))
    result = _emit(op, partial(encode, tag), inputs, own_name)
    collect(result, collections, [GraphKeys.SUMMARIES])
    return result


def _real(value: Any, name: str) -> Tensor:
    x = convert(value)
    if not (x.dtype.is_floating or x.dtype.is_integer):
        raise TypeError(f"The summary {name} needs real numbers, not {x.dtype.name}.")
    return x


def _limit(max_outputs: Any) -> int:
    if (limit := as_int(max_outputs)) < 1:
        raise ValueError(f"max_outputs must be at least 1, not {limit}.")
    return limit


@program("summary.scalar")
@entry_point
def scalar(name: str, tensor: Any, collections: Any = None, family: Any = None) -> Tensor:
    inputs = [_real(tensor, name)]
    return _summary("ScalarSummary", messages.of_scalar, inputs, name, collections, family)


@program("summary.histogram")
@entry_point
def histogram(name: str, values: Any, collections: Any = None, family: Any = None) -> Tensor:
    inputs = [_real(values, name)]
    return _summary("HistogramSummary", messages.of_histogram, inputs, name, collections, family)


@program("summary.image")
@entry_point
def image(
    name: str, tensor: Any, max_outputs: Any = 3, collections: Any = None, family: Any = None
) -> Tensor:
    x, encode = _real(tensor, name), partial(messages.of_images, limit=_limit(max_outputs))
    if not (x.dtype.is_floating or x.dtype == np.uint8):
        raise TypeError(f"The summary {name} needs floats or uint8, not {x.dtype.name}.")
    return _summary("ImageSummary", encode, [x], name, collections, family)


@program("summary.audio")
@entry_point
def audio(
    name: str,
    tensor: Any,
    sample_rate: Any,
    max_outputs: Any = 3,
    collections: Any = None,
    family: Any = None,
) -> Tensor:
    inputs = [convert(tensor, dtypes.float32), convert(sample_rate, dtypes.float32)]
    shapes.merge(inputs[1].static_shape, ())
    encode = partial(messages.of_sounds, limit=_limit(max_outputs))
    return _summary("AudioSummaryV2", encode, inputs, name, collections, family)


@program("summary.tensor_summary")
@entry_point
def tensor_summary(
    name: str,
    tensor: Any,
    summary_description: str | None = None,
    collections: Any = None,
    summary_metadata: Any = None,
    family: Any = None,
    display_name: str | None = None,
) -> Tensor:
    given = b"" if summary_metadata is None else summary_metadata.SerializeToString()
    metadata = SummaryMetadata.FromString(given)
    metadata.MergeFrom(
        SummaryMetadata(summary_description=summary_description, display_name=display_name)
    )
    encode = partial(messages.of_tensor, metadata=metadata)
    return _summary("TensorSummaryV2", encode, [convert(tensor)], name, collections, family)


@program("summary.text")
def text(name: str, tensor: Tensor, collections: Any = None) -> Tensor:
    if tensor.dtype != dtypes.string:
        raise ValueError(f"The summary {name} needs strings, not {tensor.dtype.name}.")
    metadata = SummaryMetadata(plugin_data={"plugin_name": "text"})
    return tensor_summary(name, tensor, collections=collections, summary_metadata=metadata)


@program("summary.merge")
@entry_point
def merge(inputs: Any, collections: Any = None, name: str | None = None) -> Tensor:
    def encode(*arrays: np.ndarray) -> Any:
        return messages.merged(data for each in arrays for data in each.flat)

    if not isinstance(inputs, list | tuple):
        raise TypeError(f"tf.summary.merge takes a list of summaries, not {inputs!r}.")
    if not inputs:
        raise ValueError("tf.summary.merge needs at least one summary.")
    parts = [convert(each, dtypes.string) for each in inputs]
    with tf_scopes.name_scope(clean_tag(name), "Merge"):
        result = _emit("MergeSummary", encode, parts, clean_tag(name) or "MergeSummary")
    collect(result, collections, [])
    return result


@program("summary.merge_all")
def merge_all(key: Any = GraphKeys.SUMMARIES, scope: Any = None, name: Any = None) -> Tensor | None:
    return merge(found, name=name) if (found := get_collection(key, scope)) else None
