"""Pure kernels from strings to numbers and back: raw bytes, CSV, base64 and sound."""

import base64
import csv
import io
import re
import wave
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchtfutil.compat.ir.blocks import Context
from torchtfutil.compat.ir.dtypes import as_dtype
from torchtfutil.compat.kernels import string_kernels
from torchtfutil.compat.kernels.string_values import Strings, elementwise, require_bytes, strings


def decode_raw(context: Context, x: Strings, dtype: torch.dtype, is_little_endian: bool) -> Tensor:
    length, *others = set(map(len, x.array.flat)) or [0]
    if others:
        raise ValueError(
            f"the strings must be equally long, but have {length} and {others[0]} bytes"
        )
    if length % dtype.itemsize:
        raise ValueError(f"{length} bytes are no whole number of {dtype.itemsize}-byte values")
    require_bytes(length * x.numel(), "a tensor")
    data = np.frombuffer(bytearray().join(x.array.flat), np.uint8)
    if not is_little_endian:
        data = data.reshape(-1, dtype.itemsize)[:, ::-1].flatten()
    y = torch.from_numpy(data).view(dtype) if data.size else torch.empty(0, dtype=dtype)
    y = y.reshape(*x.shape, length // dtype.itemsize)
    return y.to(context.device, context.compute_dtype(dtype))


def encode_base64(x: Strings, pads: bool) -> Strings:
    ending = b"" if pads else b"="
    return Strings(elementwise(lambda data: base64.urlsafe_b64encode(data).rstrip(ending), x))


def decode_base64(x: Strings) -> Strings:
    def decoded(text: bytes) -> bytes:
        if not re.fullmatch(rb"[\w-]*={0,2}", text):
            raise ValueError("a string is no web-safe base64, which has - and _ for + and /")
        return base64.urlsafe_b64decode(text + b"==")

    return Strings(elementwise(decoded, x))


def decompress(x: Strings, window_bits: int) -> Strings:
    def unpacked(data: bytes) -> bytes:
        stream, result, start = zlib.decompressobj(window_bits), bytearray(), 0
        while start < len(data):
            if stream.eof and window_bits > zlib.MAX_WBITS:  # gzip files can be joined
                stream = zlib.decompressobj(window_bits)
            elif stream.eof:
                break
            result += stream.decompress(part := data[start : start + 2**14])  # 16 MiB at most
            start += len(part) - len(stream.unused_data)
            require_bytes(2 * len(result))
        if not stream.eof:
            raise zlib.error("it is cut off")
        return bytes(result)

    try:
        return Strings(elementwise(unpacked, x))
    except zlib.error as error:
        raise ValueError(f"a string cannot be decompressed: {error}") from None


def decode_csv(
    context: Context,
    records: Strings,
    defaults: Sequence[Any],
    delimiter: str,
    has_quotes: bool,
    missing: str,
    chosen: Sequence[int] | None,
) -> tuple[Any, ...]:
    """A column whose default is empty is required."""
    quoting: Any = csv.QUOTE_MINIMAL if has_quotes else csv.QUOTE_NONE
    require_bytes(2 * records.nbytes + 64 * records.numel() * len(defaults))
    rows = []
    for record in records.array.flat:
        lines = [record.decode("latin-1")]
        try:
            (row,) = csv.reader(lines, delimiter=delimiter, quoting=quoting, strict=True)
        except csv.Error as error:
            raise ValueError(f"the record {record!r:.80} is no CSV: {error}") from None
        row = row if chosen is None else [row[index] for index in chosen if index < len(row)]
        if len(row) != len(defaults):
            raise ValueError(f"{record!r:.80} has {len(row)} fields, not {len(defaults)}")
        rows.append([field.encode("latin-1") for field in row])
    columns, gaps = [], (b"", missing.encode())
    for index, default in enumerate(defaults):
        is_gap = torch.tensor([row[index] in gaps for row in rows], dtype=torch.bool)
        if is_gap.any() and default.numel() != 1:
            raise ValueError(f"field {index} is required, but a record lacks it")
        column = strings([b"0" if row[index] in gaps else row[index] for row in rows])
        if not isinstance(default, Strings):
            column = string_kernels.to_number(context, column, as_dtype(default.dtype).name)
        if is_gap.any():
            column = torch.where(is_gap.to(column.device), default, column)
        columns.append(column.reshape(records.shape))
    return tuple(columns)


def decode_wav(
    context: Context, contents: Strings, channels: int, samples: int
) -> tuple[Tensor, Tensor]:
    """A count of -1 takes the file's. The last channel fills further ones, and silence the rest."""
    try:
        with wave.open(io.BytesIO(contents.item())) as file:
            stored, width, rate, count, *_ = file.getparams()
            data = file.readframes(count)
    except (wave.Error, EOFError, RuntimeError) as error:
        raise ValueError(f"the data is no WAV file of whole numbers: {error}") from None
    if width != 2 or len(data) != 2 * count * stored:
        raise ValueError(f"the WAV file must be whole and have 16 bits (it has {8 * width})")
    sound = np.frombuffer(data, np.int16).reshape(count, stored) / np.float32(2**15)
    samples, channels = count if samples < 0 else samples, stored if channels < 0 else channels
    require_bytes(8 * max(samples, 1) * channels, "the sound")
    sound = sound[:samples, np.minimum(np.arange(channels), stored - 1)]
    sound = np.pad(sound, [(0, samples - len(sound)), (0, 0)])
    sample_rate = torch.tensor(rate, dtype=torch.int32, device=context.device)
    return torch.from_numpy(sound).to(context.device), sample_rate


def encode_wav(sound: Tensor, rate: Tensor) -> Strings:
    if sound.ndim != 2 or not sound.shape[1] or rate <= 0:
        raise ValueError(f"sound must be [samples, channels] at a positive rate, not {int(rate)}")
    scaled = sound.cpu().double().numpy(force=True) * 2**15
    levels = np.trunc(scaled + np.copysign(0.5, scaled)).clip(-(2**15), 2**15 - 1)
    with wave.open(data := io.BytesIO(), "wb") as file:
        file.setparams((sound.shape[1], 2, int(rate), len(sound), "NONE", ""))
        file.writeframes(levels.astype(np.int16).tobytes())
    return strings(data.getvalue())
