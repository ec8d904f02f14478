"""Conversions between NumPy arrays and torch tensors."""

from collections.abc import Collection, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import torch

from torchtfutil.base.errors import Error

DTYPE_NAMES = (
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128", "bool"),
    *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
)
#: Stands for strings in a template, since torch has no such type. Nothing computes with it.
STRING = torch.bits8
_FILE_ENDINGS = (b"IEND\xaeB`\x82", b"\xff\xd9")  # of a PNG and a JPEG


def dtype_name(dtype: torch.dtype) -> str:
    return "string" if dtype == STRING else str(dtype).removeprefix("torch.")


def fits(expected: Sequence[int | None], given: Sequence[int]) -> bool:
    """Whether `given` is a shape like `expected`, in which `None` stands for any size."""
    return len(expected) == len(given) and all(
        wanted in (None, size) for wanted, size in zip(expected, given, strict=True)
    )


def as_torch_dtype(dtype: Any) -> torch.dtype:
    """From a torch or NumPy dtype, a NumPy scalar type or a name."""
    if isinstance(dtype, torch.dtype):
        return dtype
    try:
        name = np.dtype(dtype).name
    except TypeError:
        name = None
    if name not in DTYPE_NAMES:
        raise Error(f"{dtype!r} is not a numeric data type. Use one such as np.uint8 or 'float32'.")
    return getattr(torch, name)


def for_torch(value: Any) -> Any:
    """What a script's variable or optimizer stands for. Any other value stays as it is."""
    return value._for_torch() if hasattr(type(value), "_for_torch") else value


def as_array(value: Any, what: str) -> np.ndarray:
    """`value` as a numeric array, not copied if it is one already. `what` names it in errors."""
    if isinstance(value, torch.Tensor):
        return view_as_numpy(value)
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise Error(f"{what} cannot be read as an array: {error}") from error
    if array.dtype.name not in DTYPE_NAMES:
        raise Error(f"{what} must hold numbers, but holds values of type {array.dtype}.")
    return array


def as_strings(value: Any, what: str) -> np.ndarray:
    """A new object array of `bytes`, from bytes or text and from lists or arrays of them."""
    _require_uncut(value, what)
    array = np.array(None if torch.is_tensor(value) else value, object, order="C")
    flat = array.reshape(-1)
    for index, each in enumerate(flat):
        if not isinstance(each, bytes | str):
            found = value if torch.is_tensor(value) else each
            raise Error(
                f"{what} must hold strings, such as the bytes of a file, and not "
                f"{type(found).__name__}."
            )
        flat[index] = each.encode() if isinstance(each, str) else bytes(each)
    return array


def _require_uncut(value: Any, what: str) -> None:
    """NumPy's type `S` pads strings with zero bytes, so a shorter one may have lost its own.

    It is taken as whole if it has a picture file's ending, or is text beside a longer text.
    """
    if isinstance(value, list | tuple):
        for each in value:
            _require_uncut(each, what)
    elif isinstance(value, np.ndarray) and value.dtype.kind == "S":
        texts, width = value.ravel().tolist(), value.itemsize
        if all(len(each) == width or each.endswith(_FILE_ENDINGS) for each in texts):
            return
        is_text = "".join(b" ".join(texts).decode(errors="surrogateescape").split()).isprintable()
        if not (is_text and max(1, *map(len, texts)) == width):
            raise Error(
                f"{what} has NumPy's type {value.dtype}, which drops the zero bytes at the end of "
                "a string. Pass a list of bytes, or make the array with dtype=object."
            )


def as_tensor(value: Any, what: str) -> torch.Tensor:
    """`value` as a tensor, which may share its memory."""
    if isinstance(value, torch.Tensor):
        return value
    array = as_array(value, what)
    # torch takes neither foreign byte order, nor negative strides, nor read-only memory.
    array = np.require(array, array.dtype.newbyteorder("="), ["C", "A", "W"])
    if any(stride < 0 for stride in array.strides):  # contiguous if that axis has size 1
        array = array.copy()
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array.view(array.dtype.name))


def ranked(value: Any, what: str, ranks: Collection[int], expected: str) -> torch.Tensor:
    """`as_tensor`, for a value that must have one of these ranks. `expected` says so in words."""
    tensor = as_tensor(value, what)
    if tensor.ndim not in ranks:
        raise Error(f"{what} must be {expected}, but has shape {list(tensor.shape)}.")
    return tensor


def as_type(tensor: torch.Tensor, dtype: torch.dtype, what: str) -> torch.Tensor:
    """A cast that may round a float to a narrower one, but refuses any other change of a value."""
    if tensor.dtype == dtype:
        return tensor
    if tensor.is_complex() and not dtype.is_complex:
        raise Error(f"{what} must be real, but is complex.")
    cast = tensor.to(dtype)
    if dtype.is_floating_point or dtype.is_complex:
        return cast
    # Casting back hides a change of sign between integers of one width, so compare signs too.
    changed = cast.to(tensor.dtype) != tensor
    if tensor.dtype.is_signed != dtype.is_signed:
        changed |= (tensor if tensor.dtype.is_signed else cast) < 0
    if changed.any():
        raise Error(
            f"{what} must be {dtype_name(dtype)}, which cannot hold its value "
            f"{tensor.reshape(-1)[changed.reshape(-1).byte().argmax()].item():.7g}. Scale the "
            f"values to that type's range and round them, or cast them to {dtype_name(dtype)} "
            "yourself."
        )
    return cast


def view_as_numpy(tensor: torch.Tensor) -> np.ndarray:
    """Shares the tensor's memory if that is on the CPU."""
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().cpu().view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy(force=True)


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """A copy that later changes to the tensor do not reach."""
    return view_as_numpy(tensor.detach().to("cpu", copy=True))
