"""The marker of objects that stored source may hold."""

from typing import ClassVar


class Exposed:
    """Stored source can reach the attributes in `EXPOSED`, and no others."""

    __slots__ = ()
    EXPOSED: ClassVar[frozenset[str]] = frozenset()

    def __setstate__(self, state: object) -> None:
        # Some are shared by the whole process, so a pickle must not write into them.
        raise TypeError(f"a {type(self).__name__} takes no pickled state")


class Extensible(Exposed):
    """Stored source may derive classes from it, and can reach all attributes of their objects."""


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())
