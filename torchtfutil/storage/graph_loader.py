"""`load_graph`: a TensorFlow graph file as a network."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from torchtfutil.base.errors import owning_faults
from torchtfutil.network.network import Network
from torchtfutil.state.session import checked_device
from torchtfutil.storage import resolver

if TYPE_CHECKING:
    from torchtfutil.compat.graphs.pruner import Pruning


def load_graph(
    path: str | os.PathLike[str],
    *,
    inputs: str | Sequence[str] | Mapping[str, Sequence[int | None] | None] | None = None,
    outputs: str | Sequence[str] | None = None,
    device: torch.device | str | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
) -> Network:
    """A .meta file with its checkpoint, a frozen .pb or .pbtxt, or a SavedModel, as a `Network`.

    `inputs` and `outputs` name any tensors of the graph, or keys of its signature. They default
    to the signature's, or to the obvious ones. A dict of inputs also sets their shapes.
    `checkpoint` is where the variables are, if not beside the graph.
    """
    with owning_faults(f"opening {path}"):
        return network_of(prune(path, inputs, outputs, checkpoint), checked_device(device))


def prune(path: Any, inputs: Any, outputs: Any, checkpoint: Any = None) -> "Pruning":
    from torchtfutil.compat.graphs import graph_function, graph_paths, pruner  # slow to import

    file = graph_paths.find(path, checkpoint)
    with graph_function.guarded(str(file.path)):
        return pruner.Pruning(file, inputs, outputs, checkpoint)


def network_of(pruned: "Pruning", device: torch.device) -> Network:
    entries = {"tf_graph": pruned.extract.to_bytes(), "name": pruned.file.name}
    stored = {**entries, "static_kwargs": {}, "variables": pruned.values}
    return resolver.build_network(stored, device)
