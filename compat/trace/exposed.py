"""The marker of objects that stored source may hold."""

from typing import ClassVar


class Exposed:
    """Stored source can reach the attributes in `EXPOSED`, and no others."""

    __slots__ = ()
    EXPOSED: ClassVar[frozenset[str]] = frozenset()


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())
