"""`tf.compat`'s conversions between bytes and text."""

import numbers
import os
from typing import Any

import numpy as np

from torchtfutil.compat.kernels.string_values import as_bytes
from torchtfutil.compat.scripts.program_names import offer

_PACKAGES = "tensorflow.compat tensorflow.python.util.compat"


@offer(_PACKAGES, "as_bytes")
def encoded(bytes_or_text: Any, encoding: str = "utf-8") -> bytes:
    return as_bytes(bytes_or_text, encoding)


@offer(_PACKAGES, "as_text", "as_str")
def as_text(bytes_or_text: Any, encoding: str = "utf-8") -> str:
    is_text = isinstance(bytes_or_text, str)
    return bytes_or_text if is_text else as_bytes(bytes_or_text).decode(encoding)


@offer(_PACKAGES)
def as_str_any(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


@offer(_PACKAGES)
def path_to_str(path: Any) -> Any:
    return os.fsdecode(path) if isinstance(path, os.PathLike) else path


offer(_PACKAGES, "bytes_or_text_types")((bytes, str))
offer(_PACKAGES, "integral_types")((numbers.Integral, np.integer))
offer(_PACKAGES, "real_types")((numbers.Real, np.integer, np.floating))
offer(_PACKAGES, "complex_types")((numbers.Complex, np.number))
