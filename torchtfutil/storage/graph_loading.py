"""`load_graph`: a TensorFlow graph file as a network."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from torchtfutil import resolver
from torchtfutil.errors import Error, owning_faults
from torchtfutil.network import state
from torchtfutil.network.network import Network
from torchtfutil.session import checked_device
from torchtfutil.storage import identifying

if TYPE_CHECKING:
    from torchtfutil.compat.graphs.pruning import Pruning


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
    from torchtfutil.compat.graphs import files, function, lookup, pruning  # slow to import

    try:
        file = lookup.find(path, checkpoint)
    except files.NotAGraph as error:
        raise Error(_what_else(error.path) or str(error)) from None
    with function.guarded(str(file.path)):
        return pruning.Pruning(file, inputs, outputs, checkpoint)


def network_of(pruned: "Pruning", device: torch.device) -> Network:
    entries = {"tf_graph": pruned.extract.to_bytes(), "name": pruned.file.name}
    stored = {**entries, "static_kwargs": {}, "variables": pruned.values}
    network = Network.__new__(Network)
    state.import_state(network, stored, resolver.from_state(stored), device)
    return network


def _what_else(path: Any) -> str | None:
    with open(path, "rb") as file:
        head = identifying.peek(file)
        if identifying.is_pickle(head) or identifying.is_safetensors(head):
            return f"{path} is not a TensorFlow graph. Open it with torchtfutil.load."
        description = identifying.describe_file(file, os.path.getsize(path), str(path))
    is_vague = "load_graph" in description or "neither a pickle" in description
    return None if is_vague else f"{path} {description}"
