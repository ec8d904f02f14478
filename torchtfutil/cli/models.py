"""Opening a graph or a file of networks, for the commands that take either."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchtfutil.base.errors import Error
from torchtfutil.checkpoints import file_variables
from torchtfutil.cli import network_choice
from torchtfutil.compat.formats.file_kinds import Kind, identify
from torchtfutil.network.network import Network
from torchtfutil.state.session import checked_device
from torchtfutil.storage import graph_loader, stored_file
from torchtfutil.storage.loader import Loader

#: Gets the files that were read, before the slow work of building networks from them.
Check = Callable[[Sequence[str]], None]


@dataclass
class GraphOptions:
    inputs: list[str] | None
    outputs: list[str] | None
    checkpoint: str | None

    @property
    def are_given(self) -> bool:
        return bool(self.inputs or self.outputs or self.checkpoint)

    def apply_to(self, path: str) -> bool:
        """Whether the path is to be read as a graph. A checkpoint's prefix alone is not."""
        path = os.path.expanduser(path)
        is_model = os.path.isdir(path) and identify(Path(path)).kind is Kind.SAVED_MODEL
        is_named = path.endswith((".meta", ".pb", ".pbtxt"))
        return is_model or is_named or self.are_given

    def load(self, path: str, device: str | None, check: Check | None = None) -> Network:
        inputs = dict(map(_with_shape, self.inputs)) if self.inputs else None
        pruned = graph_loader.prune(path, inputs, self.outputs or None, self.checkpoint)
        if check:
            check(pruned.files_read)
        return graph_loader.network_of(pruned, checked_device(device))


def _with_shape(text: str) -> tuple[str, list[int | None] | None]:
    name, has_shape, sizes = text.partition("=")
    parts = [part.strip() for part in sizes.strip("[]").split(",") if part.strip()]
    if not all(part.isdecimal() or part in ("?", "None", "-1") for part in parts):
        raise Error(f"--input cannot take {text!r}. Write a shape as in x:0=?,256,256,3.")
    return name, [int(part) if part.isdecimal() else None for part in parts] if has_shape else None


def open_content(
    path: str,
    graph: GraphOptions,
    device: str | None,
    trust: bool,
    source_path: Path | None,
    check: Check | None = None,
) -> Any:
    """A graph's network, or all that a file holds."""
    opened = None if graph.apply_to(path) else file_variables.open_any(path, trust)
    if not isinstance(opened, stored_file.StoredFile):
        return graph.load(path, device, check)
    if check:
        check([opened.title])
    return Loader(opened, device, trust, source_path).load_all()


def open_networks(
    path: str,
    graph: GraphOptions,
    choice: str | None,
    device: str | None,
    trust: bool,
    source_path: Path | None,
) -> dict[str, Network]:
    """By their keys in the file: all, or the chosen one."""
    return network_choice.candidates(
        open_content(path, graph, device, trust, source_path), choice, path
    )
