"""Formatting for stored source: a width in a format can ask for text of any length."""

import re
import string
from collections.abc import Callable
from typing import Any

from torchtfutil.compat.guard.value_sizes import afford, weighed, weight

_CONVERSIONS: dict[int, Callable[[Any], str]] = {ord("s"): str, ord("r"): repr, ord("a"): ascii}
_PADDING = ("center", "ljust", "rjust", "zfill")


def formatted(value: Any, spec: str = "", conversion: int = -1) -> str:
    """`format`, or one field of an f-string."""
    afford(weight(value) + _widths(spec))
    return format(_CONVERSIONS[conversion](value) if conversion != -1 else value, spec)


def admit_percent(template: str | bytes, values: Any) -> None:
    text = template if isinstance(template, str) else template.decode("latin-1")
    specs = "".join(re.findall(r"%(?:\([^%]*\))?[-+ #*.\d]*", text))
    size = weight(values) * (text.count("%") if isinstance(values, dict) else 1) + _widths(specs)
    if "*" in specs and isinstance(values, tuple):
        size += 4 * sum(abs(each) for each in values if isinstance(each, int))
    afford(size)


def admit_method(text: str, name: str, args: tuple[Any, ...]) -> None:
    if name in _PADDING and args:
        afford(4 * int(args[0]))
    elif name == "replace" and len(args) > 1:
        afford((text.count(args[0]) + 1) * weight(args[1]))
    elif name == "join" and args:
        afford(len(args[0]) * weight(text))
    elif "split" in name:
        afford(weight(text, boxed=True))


def _widths(spec: str) -> int:
    return sum(4 * int(digits[:30]) for digits in re.findall(r"[1-9]\d*|[^\D0-9]\d*", spec))


def _key(text: str) -> int | str:
    return int(text) if text.isdigit() else text


class Formatter(string.Formatter):
    """`str.format`. A field such as `{0.name}` looks attributes up, which `read` has to allow."""

    def __init__(self, read: Callable[[Any, str], Any]) -> None:
        self._read, self._length = read, 0

    def get_field(self, field_name: str, args: Any, kwargs: Any) -> Any:
        first, *steps = re.split(r"(\[[^\]]*\]|\.[^.\[]*)", field_name)
        value = self.get_value(_key(first), args, kwargs)
        for step in steps[::2]:
            value = self._read(value, step[1:]) if step[0] == "." else value[_key(step[1:-1])]
        return weighed(value), first

    def format_field(self, value: Any, format_spec: str) -> str:
        # The fields are joined at the end, and may all be one long text.
        self._length += weight(value)
        afford(self._length)
        return formatted(value, format_spec)
