"""NumPy's objects from their pickled parts.

NumPy never gets a pickle's raw state, which it trusts enough to read any address.
"""

import math
import re
from pickle import UnpicklingError
from typing import Any

import numpy as np

from torchtfutil.compat.formats.pickles.records import NotPlain

_TYPE_CODE = re.compile(r"[biufcSUO]\d{0,9}")
_MAX_RANK = 64


def make_dtype(state: Any, code: Any, *flags: Any) -> np.dtype:
    _, byte_order, subarray, fields, *_ = _fields(state)
    if isinstance(code, bytes):  # Python 2's strings, read with encoding="bytes"
        code, byte_order = code.decode(), byte_order.decode()
    if subarray is not None or fields is not None:
        raise NotPlain("it holds a structured array")
    if not isinstance(code, str) or not _TYPE_CODE.fullmatch(code):
        raise NotPlain(f"it holds an array of type {code[:20]!r}")
    dtype = np.dtype("O" if code[0] == "O" else code)
    return dtype.newbyteorder(byte_order) if byte_order in ("<", ">") else dtype


def make_array(state: Any, *placeholders: Any) -> np.ndarray:
    *_, shape, dtype, is_fortran, data = _fields(state)
    if not (isinstance(data, list) and isinstance(dtype, np.dtype) and dtype.hasobject):
        return from_buffer(data, dtype, shape, "F" if is_fortran else "C")
    # How `np.save` wraps a dict. The items are in C order, whatever the array's layout was.
    _check_fills(len(data), shape, 1)
    return np.fromiter(data, object, len(data)).reshape(shape)


def from_buffer(data: Any, dtype: Any, shape: Any, order: Any, axes: Any = None) -> np.ndarray:
    data = data.encode("latin-1") if isinstance(data, str) else data  # written by Python 2
    is_plain = isinstance(dtype, np.dtype) and not dtype.hasobject
    if not is_plain or not isinstance(data, bytes | bytearray):
        raise UnpicklingError("an array's data does not suit its type")
    _check_fills(len(data), shape, dtype.itemsize)
    flat = np.frombuffer(data, dtype).copy()  # writable, and its own
    if order == "K":
        return flat.reshape(shape).transpose(_fields(axes))
    return flat.reshape(shape, order=order)


def make_scalar(dtype: Any, data: Any) -> Any:
    if isinstance(dtype, np.dtype) and dtype.itemsize == 0:
        return dtype.type()
    return from_buffer(data, dtype, (), "C")[()]


def _fields(state: Any) -> tuple[Any, ...]:
    if not isinstance(state, tuple):
        raise UnpicklingError("an array or its type is incomplete")
    return state


def _check_fills(length: int, shape: Any, item_size: int) -> None:
    is_short = isinstance(shape, tuple) and len(shape) <= _MAX_RANK
    if not is_short or not all(isinstance(size, int) and 0 <= size < 2**63 for size in shape):
        raise UnpicklingError("an array has no valid shape")
    if length != math.prod(shape) * item_size:
        raise UnpicklingError(f"an array's data does not fill its shape {shape}")
