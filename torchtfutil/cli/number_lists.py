"""Options that take numbers and ranges, such as `7,20-23`."""

import re

from torchtfutil.base.errors import Error

_MAX_COUNT = 10_000_000


def parse_numbers(text: str, option: str, open_end: int | None = None) -> list[int]:
    """With `open_end`, a range such as `32-` runs up to that."""
    numbers: list[int] = []
    for part in re.sub(r"\s*[-\N{EN DASH}]\s*", "-", text).replace(",", " ").split() or [text]:
        closed = f"{part}{open_end}" if open_end and part.endswith("-") else part
        match = re.fullmatch(r"(\d{1,10})(?:-(\d{1,10}))?", closed)
        first, last = (int(match[1]), int(match[2] or match[1])) if match else (1, 0)
        if not first <= last < 2**32 or len(numbers) + last - first >= _MAX_COUNT:
            raise Error(
                f"{option} cannot take {part!r}. Give numbers and rising ranges, such as "
                f"{'4,16-32 or 32-' if open_end else '0-15 or 7,20-23'}: up to {_MAX_COUNT:,} "
                f"values, from 0 to {2**32 - 1}."
            )
        numbers += range(first, last + 1)
    return numbers
