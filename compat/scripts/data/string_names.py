"""The names under which programs get strings and codecs."""

import functools
from collections.abc import Callable
from typing import Any

from torchtfutil.compat.graphs import decoding_ops, picture_ops, string_ops
from torchtfutil.compat.graphs.string_ops import as_strings
from torchtfutil.compat.ir import dtypes, supervisor
from torchtfutil.compat.ops.registry import either
from torchtfutil.compat.scripts.data.sparse_tensors import SparseTensor
from torchtfutil.compat.scripts.graph.entry_points import entry_point
from torchtfutil.compat.scripts.program_names import offer, program

program("string", "dtypes.string")(dtypes.string)


def program_op(packages: str, *names: str) -> Callable[[Callable[..., Any]], Any]:
    return lambda function: offer(packages, *names)(entry_point(function))


_op = functools.partial(program_op, "tensorflow")

# Each is in `tf.strings`, and has these older names.
for _name, _others in {
    "join": "string_join",
    "reduce_join": "reduce_join",
    "as_string": "as_string dtypes.as_string",
    "to_number": "string_to_number",
    "substr": "substr",
    "strip": "string_strip",
    "regex_replace": "regex_replace",
    **dict.fromkeys(("length", "lower", "upper", "regex_full_match"), ""),
}.items():
    _op(f"strings.{_name}", *_others.split())(getattr(string_ops, _name))


def _offer_from(module: Any, packages: str, names: str) -> None:
    for name in names.split():
        program_op(packages)(getattr(module, name))


_IO, _IMAGE = "tensorflow tensorflow.io", "tensorflow.image tensorflow.io"
_AUDIO = "tensorflow.audio tensorflow.contrib.framework.python.ops.audio_ops"
_offer_from(
    decoding_ops, _IO, "decode_raw encode_base64 decode_base64 decode_compressed decode_csv"
)
_offer_from(decoding_ops, _AUDIO, "decode_wav encode_wav")
_offer_from(picture_ops, _IMAGE, "decode_png decode_bmp decode_gif decode_image is_jpeg")
_offer_from(picture_ops, _IMAGE, "decode_jpeg decode_and_crop_jpeg extract_jpeg_shape encode_jpeg")
_offer_from(picture_ops, "tensorflow.image", "encode_png")


def _split(*args: Any, result_type: str, name: str | None) -> SparseTensor:
    if result_type != "SparseTensor":
        supervisor.unsupported(f"a split with the result_type {result_type!r}")
    return SparseTensor(*string_ops.split(*args, name=name))


@_op()
def string_split(
    source: Any,
    sep: Any = None,
    skip_empty: bool = True,
    delimiter: Any = None,
    result_type: str = "SparseTensor",
    name: str | None = None,
) -> SparseTensor:
    separator = " " if (given := either(sep, delimiter)) is None else given
    args = (source, separator, True, bool(skip_empty))
    return _split(*args, result_type=result_type, name=name)


@_op("strings.split")
def split(
    input: Any = None,
    sep: Any = None,
    maxsplit: int = -1,
    result_type: str = "SparseTensor",
    source: Any = None,
    name: str | None = None,
) -> SparseTensor:
    x = as_strings(either(input, source))
    args = (x[None] if x.static_shape == () else x, "" if sep is None else sep, False, maxsplit)
    return _split(*args, result_type=result_type, name=name)
