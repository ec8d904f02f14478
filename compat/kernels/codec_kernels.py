"""Pure kernels from strings to numbers and back: raw bytes, CSV, base64 and sound."""

import numpy as np
import torch
from torch import Tensor

from torchtfutil.compat.ir.blocks import Context
from torchtfutil.compat.kernels.string_values import Strings


def decode_raw(context: Context, x: Strings, dtype: torch.dtype, is_little_endian: bool) -> Tensor:
    length, *others = set(map(len, x.array.flat)) or [0]
    if others:
        raise ValueError(
            f"the strings must be equally long, but have {length} and {others[0]} bytes"
        )
    if length % dtype.itemsize:
        raise ValueError(f"{length} bytes are no whole number of {dtype.itemsize}-byte values")
    data = np.frombuffer(bytearray().join(x.array.flat), np.uint8)
    if not is_little_endian:
        data = data.reshape(-1, dtype.itemsize)[:, ::-1].flatten()
    y = torch.from_numpy(data).view(dtype) if data.size else torch.empty(0, dtype=dtype)
    y = y.reshape(*x.shape, length // dtype.itemsize)
    return y.to(context.device, context.compute_dtype(dtype))
