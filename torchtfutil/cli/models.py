"""Opening a graph or a file of networks, for the commands that take either."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchtfutil.checkpoints import file_variables
from torchtfutil.cli.option_values import parse_input
from torchtfutil.compat.formats.file_kinds import Kind, identify
from torchtfutil.network.network import Network
from torchtfutil.storage.loader import Check, Loader, open_graph
from torchtfutil.storage.stored_file import StoredFile


@dataclass
class ModelFile:
    """A path from the command line, with the options that say how to read it."""

    path: str
    inputs: list[str] | None
    outputs: list[str] | None
    checkpoint: str | None
    trust: bool
    source_path: Path | None
    device: str | None = "cpu"

    @property
    def has_graph_options(self) -> bool:
        return bool(self.inputs or self.outputs or self.checkpoint)

    @property
    def is_graph(self) -> bool:
        """Whether the path is to be read as a graph. A checkpoint's prefix alone is not."""
        path = os.path.expanduser(self.path)
        is_model = os.path.isdir(path) and identify(Path(path)).kind is Kind.SAVED_MODEL
        return is_model or path.endswith((".meta", ".pb", ".pbtxt")) or self.has_graph_options

    def load(self, check: Check | None = None) -> Any:
        """A graph's network, or all that a file holds."""
        opened = None if self.is_graph else file_variables.open_any(self.path, self.trust)
        if not isinstance(opened, StoredFile):
            return self.load_graph(check)
        if check:
            check([opened.title])
        return self.loader(opened).load_all()

    def load_graph(self, check: Check | None = None) -> Network:
        inputs = dict(map(parse_input, self.inputs)) if self.inputs else None
        outputs = self.outputs or None
        return open_graph(self.path, inputs, outputs, self.checkpoint, self.device, check)

    def loader(self, opened: StoredFile) -> Loader:
        return Loader(opened, self.device, self.trust, self.source_path)
