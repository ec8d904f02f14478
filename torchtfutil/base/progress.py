"""A progress bar, shown only on a terminal."""

from collections.abc import Iterable
from typing import TypeVar

from rich.console import Console
from rich.progress import track

Item = TypeVar("Item")


def with_progress(
    items: Iterable[Item], total: int | None = None, label: str = ""
) -> Iterable[Item]:
    console = Console(stderr=True)
    return track(items, label, total, console=console, disable=not console.is_terminal)
