"""Opening a graph or a file of networks, for callers that take either."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from torchtfutil.checkpoints import file_variables
from torchtfutil.compat.formats import archive_choice, archive_paths
from torchtfutil.compat.formats.checkpoints import paths
from torchtfutil.compat.formats.file_kinds import GRAPHS, Kind, identify
from torchtfutil.network.network import Network
from torchtfutil.storage.loader import Check, Loader, open_graph
from torchtfutil.storage.model_sources import located
from torchtfutil.storage.stored_file import StoredFile


@dataclass
class ModelFile:
    """A path, with the options that say how to read it."""

    path: str
    inputs: Any
    outputs: Any
    checkpoint: str | None
    trust: bool
    source_path: Path | None
    device: str | None = "cpu"

    @property
    def graph_inputs(self) -> Any:
        """`inputs`, as `load_graph` takes them."""
        return self.inputs

    @property
    def has_graph_options(self) -> bool:
        return bool(self.inputs or self.outputs or self.checkpoint)

    @contextmanager
    def unpacked(self) -> Iterator[Self]:
        """With the paths of plain files, so that an archive is unpacked only once."""
        wanted = archive_choice.GRAPH if self.has_graph_options else archive_choice.ANY_MODEL
        with (
            located(self.path, wanted) as path,
            located(self.checkpoint, archive_choice.VARIABLES) as checkpoint,
            archive_paths.Unpacker() as unpacker,
        ):
            path = unpacker.local(path, wanted)
            checkpoint = unpacker.local(checkpoint, archive_choice.VARIABLES)
            yield replace(self, path=path, checkpoint=checkpoint)

    @property
    def is_graph(self) -> bool:
        """Whether the unpacked path is to be read as a graph. A checkpoint's prefix is not."""
        path = Path(os.path.expanduser(self.path))
        if self.has_graph_options or self.is_graph_with_checkpoint:
            return True
        if os.path.isdir(path):
            return paths.has_only_graphs(str(path))
        is_named = paths.split_name(path)[1] in paths.GRAPH_ENDINGS
        return is_named or archive_choice.kind_within(path) in GRAPHS

    @property
    def is_graph_with_checkpoint(self) -> bool:
        """Whether the unpacked path also stands for a checkpoint, as no frozen graph does."""
        path = Path(os.path.expanduser(self.path))
        if os.path.isdir(path):
            return identify(path).kind is Kind.SAVED_MODEL
        return paths.is_saved_model_file(path) or paths.split_name(path)[1] == ".meta"

    def load(self, check: Check | None = None) -> Any:
        """A graph's network, or all that a file holds."""
        with self.unpacked() as model:
            opened = None if model.is_graph else file_variables.open_any(model.path, self.trust)
            if not isinstance(opened, StoredFile):
                return model.load_graph(check)
            if check:
                check([opened.title])
            return self.loader(opened).load_all()

    def load_graph(self, check: Check | None = None) -> Network:
        inputs, outputs = self.graph_inputs, self.outputs or None
        return open_graph(self.path, inputs, outputs, self.checkpoint, self.device, check)

    def loader(self, opened: StoredFile) -> Loader:
        return Loader(opened, self.device, self.trust, self.source_path)
