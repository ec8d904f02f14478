"""`load_graph`: a TensorFlow graph file as a network."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from torchtfutil.base.errors import Error, owning_faults
from torchtfutil.network import stored_state
from torchtfutil.network.network import Network
from torchtfutil.state.session import checked_device
from torchtfutil.storage import file_kinds, resolver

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
    from torchtfutil.compat.graphs import (  # slow to import
        graph_file,
        graph_function,
        graph_paths,
        pruner,
    )

    try:
        file = graph_paths.find(path, checkpoint)
    except graph_file.NotAGraph as error:
        raise Error(_what_else(error.path) or str(error)) from None
    with graph_function.guarded(str(file.path)):
        return pruner.Pruning(file, inputs, outputs, checkpoint)


def network_of(pruned: "Pruning", device: torch.device) -> Network:
    entries = {"tf_graph": pruned.extract.to_bytes(), "name": pruned.file.name}
    stored = {**entries, "static_kwargs": {}, "variables": pruned.values}
    network = Network.__new__(Network)
    stored_state.import_state(network, stored, resolver.from_state(stored), device)
    return network


def _what_else(path: Any) -> str | None:
    with open(path, "rb") as file:
        head = file_kinds.peek(file)
        if file_kinds.is_pickle(head) or file_kinds.is_safetensors(head):
            return f"{path} is not a TensorFlow graph. Open it with torchtfutil.load."
        description = file_kinds.describe_file(file, os.path.getsize(path), str(path))
    is_vague = "load_graph" in description or "neither a pickle" in description
    return None if is_vague else f"{path} {description}"
