"""The protocol buffers inside checkpoints, and TensorFlow's numbering of data types."""

import functools
from typing import Any

import ml_dtypes
import numpy as np

from torchtfutil.compat.formats.checkpoints.damage import Damage, checked_shape
from torchtfutil.compat.formats.checkpoints.reader import TensorInfo
from torchtfutil.compat.formats.wire import message_classes
from torchtfutil.compat.ir.dtypes import TYPE_NAMES

_LAYOUT = {
    "Dimension": ["int64 size 1"],
    "Shape": ["repeated Dimension dim 2"],
    "Extent": ["int64 start 1", "int64 length 2"],
    "Slice": ["repeated Extent extent 1"],
    "Version": ["int32 producer 1", "int32 min_consumer 2"],
    # tensor_bundle.proto
    "BundleHeader": [
        *("int32 num_shards 1", "int32 endianness 2", "Version version 3"),
        "bool is_converted 1000",  # ours: TensorFlow skips a field that it does not know
    ],
    "BundleEntry": [
        *("int32 dtype 1", "Shape shape 2", "int32 shard_id 3", "int64 offset 4", "int64 size 5"),
        *("fixed32 crc32c 6", "repeated Slice slices 7"),
    ],
    # tensor.proto, with each field named for the type that it holds. Packed floats are declared
    # as bytes, which NumPy takes without a loop.
    "Values": [
        *("repeated bytes float32 5", "repeated bytes float64 6", "repeated int32 int32 7"),
        *("repeated bytes string 8", "repeated bytes complex64 9", "repeated int64 int64 10"),
        *("repeated bool bool 11", "repeated bytes complex128 12", "repeated int32 float16 13"),
        *("repeated uint32 uint32 16", "repeated uint64 uint64 17"),
    ],
    # saved_tensor_slice.proto
    "SlicedTensor": ["bytes name 1", "Shape shape 2", "int32 dtype 3", "repeated Slice slices 4"],
    "Contents": ["repeated SlicedTensor tensors 1"],
    "SavedSlice": ["bytes name 1", "Slice slice 2", "Values values 3"],
    "SavedSlices": ["Contents contents 1", "SavedSlice data 2"],
    # trackable_object_graph.proto
    "Attribute": ["bytes full_name 2", "bytes checkpoint_key 3"],
    "Object": ["repeated Attribute attributes 2"],
    "ObjectGraph": ["repeated Object nodes 1"],
}

#: Quantized types read as plain integers. ml_dtypes has the types that NumPy lacks.
DTYPES: dict[int, np.dtype] = {
    code: np.dtype(getattr(ml_dtypes, name, name.removeprefix("q")))
    for code, name in enumerate(TYPE_NAMES, 1)
    if name not in ("resource", "variant")
}
DTYPE_CODES = {
    dtype: code for code, dtype in DTYPES.items() if not TYPE_NAMES[code - 1].startswith("q")
}


@functools.cache
def _classes() -> dict[str, Any]:
    return message_classes("checkpoint", _LAYOUT)


def new(kind: str, **fields: Any) -> Any:
    return _classes()[kind](**fields)


def parse(kind: str, data: bytes | memoryview) -> Any:
    from google.protobuf.message import DecodeError  # slow to import

    message = new(kind)
    try:
        message.ParseFromString(data)
    except DecodeError as error:
        raise Damage("holds an entry that cannot be parsed") from error
    return message


def info_of(message: Any, name: str) -> TensorInfo:
    shape = checked_shape((each.size for each in message.shape.dim), name)
    return TensorInfo(shape, DTYPES.get(message.dtype))


def name_of(key: bytes) -> str:
    return key.decode(errors="backslashreplace")
