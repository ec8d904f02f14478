"""Pure kernels that look inside strings."""

import functools
import math
import operator
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchtfutil.compat.ir.blocks import Context
from torchtfutil.compat.ir.kernel import Cost, kernel
from torchtfutil.compat.kernels.string_values import Strings, elementwise, require_bytes


def _numbers(context: Context, values: np.ndarray, dtype: str) -> Tensor:
    with np.errstate(over="ignore"):  # a float that is too large is infinite
        return torch.from_numpy(values.astype(dtype)).to(context.device)


def _text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def _data(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _joined(separator: bytes, *pieces: bytes) -> bytes:
    require_bytes(sum(map(len, pieces)) + len(separator) * len(pieces))
    return separator.join(pieces)


def add(context: Context, x: Strings, y: Strings) -> Strings:
    return Strings(elementwise(functools.partial(_joined, b""), x, y))


def equal(context: Context, x: Strings, y: Strings) -> Tensor:
    return _numbers(context, elementwise(operator.eq, x, y), "bool")


def not_equal(context: Context, x: Strings, y: Strings) -> Tensor:
    return ~equal(context, x, y)


#: What stands in for the kernel of an arithmetic op when its operands are strings.
IN_PLACE_OF = {torch.add: add, torch.eq: equal, torch.ne: not_equal}


def join(parts: Sequence[Strings], separator: Strings) -> Strings:
    return Strings(elementwise(functools.partial(_joined, separator.item()), *parts))


def join_axes(x: Strings, axes: Sequence[int], separator: Strings) -> Strings:
    """The first of the axes changes fastest. They stay, with the size 1."""
    rows = np.moveaxis(x.array, axes, range(-1, -1 - len(axes), -1))
    shape = rows.shape[: x.ndim - len(axes)]
    require_bytes(x.nbytes + x.numel() * len(separator.item()) + 8 * math.prod(shape))
    joined = np.empty(shape, object)
    for index in np.ndindex(joined.shape):
        joined[index] = separator.item().join(rows[(*index, ...)].flat)
    return Strings(np.expand_dims(joined, tuple(axes)))


def as_string(x: Tensor, form: str) -> Strings:
    if x.dtype == torch.bool:
        return Strings(elementwise(lambda value: b"true" if value else b"false", x))
    require_bytes(x.numel() * sum(map(int, re.findall(r"\d+", form))))  # width and precision
    return Strings(elementwise(lambda value: (form % value).encode(), x))


def parse_number(text: bytes, dtype: str) -> Any:
    try:
        if b"_" not in text:  # which only Python allows
            return float(text) if "float" in dtype else np.dtype(dtype).type(int(text))
    except (ValueError, OverflowError):
        pass
    raise ValueError(f"{text!r:.80} is no {dtype}")


def to_number(context: Context, x: Strings, dtype: str) -> Tensor:
    return _numbers(context, elementwise(lambda text: parse_number(text, dtype), x), dtype)


def substr(x: Strings, starts: Tensor, lengths: Tensor, is_by_character: bool) -> Strings:
    def part(data: bytes, start: int, count: int) -> bytes:
        units: Any = _text(data) if is_by_character else data
        if abs(start) > len(units):
            raise ValueError(f"{data!r:.80} has no position {start}")
        found = units[start:][: count if count >= 0 else None]
        return _data(found) if is_by_character else found

    return Strings(elementwise(part, x, starts, lengths))


def length(context: Context, x: Strings, is_by_character: bool) -> Tensor:
    counts = elementwise(lambda data: len(_text(data) if is_by_character else data), x)
    return _numbers(context, counts, "int32")


def strip(x: Strings) -> Strings:
    return Strings(elementwise(bytes.strip, x))


def change_case(x: Strings, is_upper: bool, is_unicode: bool) -> Strings:
    change = operator.methodcaller("upper" if is_upper else "lower")
    return Strings(elementwise((lambda d: _data(change(_text(d)))) if is_unicode else change, x))


def split_at(data: bytes, separator: bytes, most: int) -> list[bytes]:
    pieces = data.split(separator or None, most) if most else [data]
    has_empty_rest = not separator and 0 < most == len(pieces)  # which Python leaves out
    return [*pieces, b""] if has_empty_rest else pieces


def split_at_any(data: bytes, separators: bytes, skips_empty: int) -> list[bytes]:
    """Without separators, each byte is a piece."""
    if not (separators and data):
        return [bytes([each]) for each in data]
    pieces = re.split(b"[%s]" % re.escape(separators), data)
    return list(filter(None, pieces)) if skips_empty else pieces


@functools.lru_cache(maxsize=256)
def _compiled(pattern: bytes) -> re.Pattern[str]:
    """For RE2's syntax, in which `$` is the very end. What Python would misread is refused."""
    text = _text(pattern)
    if found := re.search(r"\[:\^?[a-z]+:\]|(?<!\\){,\d*}", text):
        raise ValueError(f"{found[0]} is not supported in a pattern; spell it out")
    if not re.search(r"\(\?[a-z]*m", text):
        tokens = r"\\.|\[\^?\]?(?:\\.|[^]])*\]|\$"
        text = re.sub(tokens, lambda token: r"\Z" if token[0] in ("$", r"\z") else token[0], text)
    try:
        return re.compile(text, re.ASCII)
    except re.error as error:
        raise ValueError(f"the pattern {pattern!r} is wrong or not supported: {error}") from None


@kernel(cost=Cost.WINDOWED)  # Python's matcher can be slow on a short string
def regex_replace(x: Strings, pattern: Strings, rewrite: Strings, is_global: bool) -> Strings:
    compiled, template = _compiled(pattern.item()), _text(rewrite.item())

    def replaced(data: bytes) -> bytes:
        text, pieces, size = _text(data), list[str](), len(data)
        start = end = 0  # of the search, and of the last match
        while start <= len(text) and (match := compiled.search(text, start)):
            if not (pieces and match.end() == end):  # RE2 skips an empty match that ends another
                require_bytes(size := size + len(template) + template.count("\\") * len(match[0]))
                filled = re.sub(r"\\(.?)", functools.partial(_filled_mark, match), template)
                pieces += [text[end : match.start()], filled]
            start, end = match.end() + (not match[0]), match.end()
            if not is_global:
                break
        return _data("".join(pieces) + text[end:])

    return Strings(elementwise(replaced, x))


def _filled_mark(match: re.Match[str], mark: re.Match[str]) -> str:
    return mark[1] if mark[1] == "\\" else match[int(mark[1])] or ""


@kernel(cost=Cost.WINDOWED)
def regex_full_match(context: Context, x: Strings, pattern: Strings) -> Tensor:
    matches = _compiled(pattern.item()).fullmatch
    return _numbers(context, elementwise(lambda data: bool(matches(_text(data))), x), "bool")
