"""From strings to numbers and back: raw bytes, CSV, base64 and sound."""

from typing import Any

from torchtfutil.compat.ir import dtypes
from torchtfutil.compat.kernels import codec_kernels
from torchtfutil.compat.ops.registry import either
from torchtfutil.compat.scripts.graph.entry_points import entry_point
from torchtfutil.compat.scripts.program_names import offer
from torchtfutil.compat.trace import CONTEXT, Tensor, convert, emit

_PACKAGES = "tensorflow tensorflow.io"


@offer(_PACKAGES)
@entry_point
def decode_raw(
    input_bytes: Any = None,
    out_type: Any = None,
    little_endian: bool = True,
    name: str | None = None,
    bytes: Any = None,
) -> Tensor:
    x, dtype = convert(either(input_bytes, bytes), dtypes.string), dtypes.as_dtype(out_type)
    if dtype is dtypes.string:
        raise TypeError("tf.decode_raw gives numbers, not strings.")
    shape = None if x.static_shape is None else (*x.dims, None)
    args = (codec_kernels.decode_raw, CONTEXT, x, dtype.torch, bool(little_endian))
    return emit("DecodeRaw", *args, shape=shape, dtype=dtype, name=name)
