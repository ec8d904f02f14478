"""Parsers for the options whose values have a syntax of their own."""

import ast
import json
import math
import re
from typing import Any

from torchtfutil.base.errors import Error, suggestion
from torchtfutil.network.network import Network

_MOST_NUMBERS = 10_000_000


def parse_numbers(text: str, option: str, open_end: int | None = None) -> list[int]:
    """Numbers and ranges, as in `7,20-23`. A range such as `32-` runs up to `open_end`."""
    numbers: list[int] = []
    for part in re.sub(r"\s*[-\N{EN DASH}]\s*", "-", text).replace(",", " ").split() or [text]:
        closed = f"{part}{open_end}" if open_end and part.endswith("-") else part
        match = re.fullmatch(r"(\d{1,10})(?:-(\d{1,10}))?", closed)
        first, last = (int(match[1]), int(match[2] or match[1])) if match else (1, 0)
        if not first <= last < 2**32 or len(numbers) + last - first >= _MOST_NUMBERS:
            raise Error(
                f"{option} cannot take {part!r}. Give numbers and rising ranges, such as "
                f"{'4,16-32 or 32-' if open_end else '0-15 or 7,20-23'}: up to {_MOST_NUMBERS:,} "
                f"values, from 0 to {2**32 - 1}."
            )
        numbers += range(first, last + 1)
    return numbers


def parse_amounts(text: str) -> list[float]:
    try:
        amounts = [float(part) for part in text.replace(",", " ").split()]
    except ValueError:
        amounts = []
    if not amounts or not all(map(math.isfinite, amounts)):
        raise Error(f"--amounts cannot take {text!r}. Give numbers, such as -2,0,1.5.")
    return amounts


def parse_input(text: str) -> tuple[str, list[int | None] | None]:
    name, has_shape, sizes = text.partition("=")
    parts = [part.strip() for part in sizes.strip("[]").split(",") if part.strip()]
    if not all(part.isdecimal() or part in ("?", "None", "-1") for part in parts):
        raise Error(f"--input cannot take {text!r}. Write a shape as in x:0=?,256,256,3.")
    return name, [int(part) if part.isdecimal() else None for part in parts] if has_shape else None


def parse_json(text: str, option: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise Error(
            f"""{option} must be a JSON object, such as '{{"fmap_max": 64}}', not {text}."""
        )
    return value


def parse_settings(texts: list[str] | None, option: str = "--set") -> dict[str, Any]:
    """Values are Python literals. Text needs quotes, or a misspelt `false` would count as true."""
    settings = {}
    for text in texts or ():
        name, _, value = map(str.strip, text.partition("="))
        if name in settings:
            raise Error(f"{option} gives {name} twice. Give it once.")
        try:
            settings[name] = ast.literal_eval(value.title() if value.isalpha() else value)
        except (ValueError, SyntaxError, TypeError) as error:
            raise Error(
                f"{option} cannot take {text!r}. Write NAME=VALUE, with a number, true, false, "
                """none, a list or quoted text as the value: psi=0.7 or "mode='fast'"."""
            ) from error
    return settings


def split_settings(net: Network, settings: dict[str, Any]) -> tuple[dict[int, Any], dict[str, Any]]:
    """The settings that name inputs, by position, and those that are keyword arguments."""
    inputs, kwargs = {}, {}
    for name, value in settings.items():
        if name.removesuffix(":0") in net.input_names:
            inputs[net.input_names.index(name.removesuffix(":0"))] = value
        else:
            kwargs[name] = value
    if unread := net._body.unread_arguments(kwargs):
        raise Error(
            f"{net.name} has no input or argument {unread[0]!r} that this call would read. Its "
            f"inputs are {', '.join(net.input_names) or 'none'}."
            f"{suggestion(unread[0], set(net._body.known_arguments()) - {unread[0]})}"
        )
    return inputs, kwargs
