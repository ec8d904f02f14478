"""From strings to numbers and back: raw bytes, CSV, base64 and sound."""

from typing import Any, NamedTuple

from torchtfutil.compat.formats.tfrecords import WINDOW_BITS
from torchtfutil.compat.graphs.string_ops import as_strings, one_string
from torchtfutil.compat.ir import dtypes
from torchtfutil.compat.kernels import codec_kernels
from torchtfutil.compat.ops.registry import REQUIRED, either, graph_op, same
from torchtfutil.compat.trace import CONTEXT, Tensor, convert, emit, emit_like, emit_many


def decode_raw(
    input_bytes: Any = None,
    out_type: Any = None,
    little_endian: bool = True,
    name: str | None = None,
    bytes: Any = None,
) -> Tensor:
    x, dtype = as_strings(either(input_bytes, bytes)), dtypes.as_dtype(out_type)
    if dtype is dtypes.string:
        raise TypeError("tf.decode_raw gives numbers, not strings.")
    shape = None if x.static_shape is None else (*x.dims, None)
    args = (codec_kernels.decode_raw, CONTEXT, x, dtype.torch, bool(little_endian))
    return emit("DecodeRaw", *args, shape=shape, dtype=dtype, name=name)


same("DecodeRaw", decode_raw, out_type=REQUIRED, little_endian=True)


@graph_op("EncodeBase64")
def encode_base64(input: Any, pad: bool = False, name: str | None = None) -> Tensor:
    args = (codec_kernels.encode_base64, as_strings(input), bool(pad))
    return emit_like("EncodeBase64", *args, name=name)


@graph_op("DecodeBase64")
def decode_base64(input: Any, name: str | None = None) -> Tensor:
    return emit_like("DecodeBase64", codec_kernels.decode_base64, as_strings(input), name=name)


@graph_op("DecodeCompressed")
def decode_compressed(bytes: Any, compression_type: str = "", name: str | None = None) -> Tensor:
    if (bits := WINDOW_BITS.get(compression_type)) is None:
        raise ValueError(f"{compression_type!r} is no compression type. Use '', 'ZLIB' or 'GZIP'.")
    x = as_strings(bytes)
    return (
        emit_like("DecodeCompressed", codec_kernels.decompress, x, bits, name=name) if bits else x
    )


def decode_csv(
    records: Any,
    record_defaults: Any,
    field_delim: str = ",",
    use_quote_delim: bool = True,
    name: str | None = None,
    na_value: str = "",
    select_cols: Any = None,
) -> list[Tensor]:
    x, defaults = as_strings(records), [convert(each) for each in record_defaults]
    chosen = None if select_cols is None else list(map(int, select_cols))
    rising = chosen and sorted({index for index in chosen if index >= 0})
    if chosen is not None and (chosen != rising or len(chosen) != len(defaults)):
        raise ValueError("select_cols must rise from 0 or more, with one for each default.")
    args = (CONTEXT, x, defaults, field_delim, bool(use_quote_delim), na_value, chosen)
    kinds = [(x.static_shape, each.dtype) for each in defaults]
    return emit_many("DecodeCSV", codec_kernels.decode_csv, *args, results=kinds, name=name)


@graph_op("DecodeCSV")
def decode_csv_node(
    records: Tensor,
    *defaults: Tensor,
    field_delim: str = ",",
    use_quote_delim: bool = True,
    na_value: str = "",
    select_cols: Any = None,
) -> list[Tensor]:
    options = field_delim, use_quote_delim, None, na_value, select_cols or None
    return decode_csv(records, defaults, *options)


class DecodeWav(NamedTuple):
    audio: Tensor
    sample_rate: Tensor


@graph_op("DecodeWav")
def decode_wav(
    contents: Any, desired_channels: int = -1, desired_samples: int = -1, name: str | None = None
) -> DecodeWav:
    channels, samples = int(desired_channels), int(desired_samples)
    shape = tuple(None if count < 0 else count for count in (samples, channels))
    args = (codec_kernels.decode_wav, CONTEXT, one_string(contents), channels, samples)
    kinds = [(shape, dtypes.float32), ((), dtypes.int32)]
    return DecodeWav(*emit_many("DecodeWav", *args, results=kinds, name=name))


@graph_op("EncodeWav")
def encode_wav(audio: Any, sample_rate: Any, name: str | None = None) -> Tensor:
    args = (convert(audio, dtypes.float32), convert(sample_rate, dtypes.int32))
    return emit(
        "EncodeWav", codec_kernels.encode_wav, *args, shape=(), dtype=dtypes.string, name=name
    )
