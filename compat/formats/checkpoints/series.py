"""What the name of a checkpoint, or of a graph without its ending, says about its run."""

import re

_STEP = re.compile(r"(.*)-(\d+)(\.ckpt)?", re.DOTALL)


def step(name: str) -> int | None:
    numbered = _STEP.fullmatch(name)
    return int(numbered[2]) if numbered else None


def series(name: str) -> tuple[str, bool]:
    """What the steps of one run share, and whether a number follows that."""
    numbered = _STEP.fullmatch(name)
    return (numbered[1], True) if numbered else (name, False)


def model(name: str) -> str:
    """Wider than `series`: `gan`, `gan.ckpt` and `gan.ckpt-100` are all the model `gan`."""
    return series(name)[0].removesuffix(".ckpt")
