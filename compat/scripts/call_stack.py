"""Which module asked for what is now running."""

import sys
from types import FrameType


def caller_of(relays: tuple[str, ...]) -> FrameType:
    """The innermost frame outside the packages that only pass a request on."""
    frame = sys._getframe(1)
    while frame.f_back is not None and is_in(frame, relays):
        frame = frame.f_back
    return frame


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def is_in(frame: FrameType, packages: tuple[str, ...]) -> bool:
    return f"{module_of(frame)}.".startswith(tuple(f"{each}." for each in packages))
