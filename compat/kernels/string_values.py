"""The value of a `tf.string` tensor, for which torch has no type.

A torch function that only moves elements runs on the places of the strings, and the strings are
then looked up. So every kernel that is made of such functions takes strings as it stands.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from torchtfutil.base.limits import limits
from torchtfutil.base.structures import TUPLES
from torchtfutil.compat.ir import dtypes, supervisor
from torchtfutil.compat.ir.exposed import names

_MOVERS = names(
    "__getitem__ broadcast_to cat chunk expand expand_as flatten flip gather index_copy "
    "index_select masked_fill movedim narrow new_zeros pad permute repeat repeat_interleave "
    "reshape roll split squeeze stack tile transpose unbind unsqueeze where zeros_like"
)
_PLAIN_KEYS = (int, slice, type(None), type(...))
_OVERHEAD = 64  # bytes that Python needs for one more string


class _OnlyForNumbers(AttributeError, ValueError):
    """A ValueError too, so that the graph adds the operation's name and line."""


class Strings:
    """`array` is an object array of bytes, which nothing may write to. It stays on the CPU."""

    dtype, device = dtypes.string.torch, torch.device("cpu")
    is_cpu, requires_grad = True, False

    def __init__(self, array: np.ndarray) -> None:
        self.array, self.shape, self.ndim = array, torch.Size(array.shape), array.ndim

    @property
    def nbytes(self) -> int:
        return self.array.nbytes + sum(map(len, self.array.flat))

    def numel(self) -> int:
        return self.array.size

    def item(self) -> bytes:
        return self.array.item()

    def tolist(self) -> Any:
        return self.array.tolist()

    def to(self, *args: Any, **options: Any) -> "Strings":
        """No copy is needed, since the value never changes."""
        if any(isinstance(each, torch.dtype) and each != self.dtype for each in args):
            raise ValueError("strings cannot be cast to numbers; use tf.string_to_number")
        return self

    clone = contiguous = cpu = detach = to

    def __len__(self) -> int:
        return len(self.array)

    def __iter__(self) -> Iterator["Strings"]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, key: Any) -> "Strings":
        entries = key if isinstance(key, tuple) else (key,)
        if all(isinstance(each, _PLAIN_KEYS) for each in entries):
            return Strings(self.array[entries if ... in entries else (*entries, ...)])
        return _moved(torch.Tensor.__getitem__, self, key)

    def __getattr__(self, name: str) -> Any:
        if name not in _MOVERS:
            raise _OnlyForNumbers(f"{name} cannot take strings")
        return partial(_moved, getattr(torch.Tensor, name), self)

    def __repr__(self) -> str:
        return f"Strings({self.tolist()!r:.200})"

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.detach:
            return args[0]
        if function is torch.ones_like and (kwargs or {}).get("dtype") is torch.bool:
            return torch.ones(args[0].shape, dtype=torch.bool)  # a mask of its shape
        if function.__name__ not in _MOVERS:
            raise ValueError(f"{function.__name__} cannot take strings")
        return _moved(function, *args, **(kwargs or {}))


def _moved(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Place 0 is the empty string, so that what pads with zeros pads with that."""
    parts, end = [], 1

    def places(x: Any) -> Any:
        nonlocal end
        if not isinstance(x, Strings):
            return x.cpu() if isinstance(x, torch.Tensor) else x
        parts.append(x.array.reshape(-1))
        start, end = end, end + x.numel()
        return torch.from_numpy(np.arange(start, end).reshape(x.shape))

    def looked_up(y: torch.Tensor) -> Strings:
        found = y.reshape(-1).numpy()
        result = table[found - 1] if len(table) else np.empty(len(found), object)
        result[found == 0] = b""
        return Strings(result.reshape(y.shape))

    results = function(*TUPLES.map(places, args), **options)
    table = parts[0] if len(parts) == 1 else np.concatenate(parts)
    return TUPLES.map(looked_up, results)


def as_bytes(text: Any, encoding: str = "utf-8") -> bytes:
    if isinstance(text, str):
        return text.encode(encoding)
    if not isinstance(text, bytes | bytearray):
        raise TypeError(f"expected bytes or text, got {text!r:.80}")
    return bytes(text)


def strings(value: Any) -> Any:
    """From bytes or text, and from nested lists or arrays of them. Text is encoded as UTF-8."""
    if isinstance(value, Strings):
        return value
    if type(value) is bytes:
        return Strings(np.array(value, object))
    array = np.array(bytes(value) if isinstance(value, bytearray) else value, object, order="C")
    flat = array.reshape(-1)
    flat[:] = [as_bytes(each) for each in flat]
    return Strings(array)


def for_caller(value: Any) -> Any:
    """Strings as `Session.run` gives them: `bytes`, or an array of those. A tensor stays one."""
    return value.array.copy()[()] if isinstance(value, Strings) else value


def require_bytes(needed: int, what: str = "strings") -> None:
    """Call it before the work. No trace can know the size of what is made of strings."""
    supervisor.spend(supervisor.ARRAY_BYTES, needed)  # for constants, while a file is traced
    if needed > limits.tensor_bytes:
        raise ValueError(
            f"{needed:,} bytes for {what} are over torchtfutil.limits.tensor_bytes, which you can "
            "raise"
        )


def elementwise(function: Callable[..., Any], *operands: Any) -> np.ndarray:
    """An object array of `function`'s results. The operands broadcast, and may hold numbers.

    Their total is bounded. A `function` whose one result can be far larger than its arguments
    checks that itself.
    """
    arrays = [x.array if isinstance(x, Strings) else x.numpy(force=True) for x in operands]
    arrays = [*np.broadcast_arrays(*arrays)] if len(arrays) > 1 else arrays
    require_bytes(total := arrays[0].size * _OVERHEAD)
    results = np.empty(arrays[0].size, object)
    for index, each in enumerate(zip(*(x.flat for x in arrays), strict=True)):
        results[index] = result = function(*each)
        if type(result) is bytes and (total := total + len(result)) > 2**16:
            require_bytes(total)
    return results.reshape(arrays[0].shape)
