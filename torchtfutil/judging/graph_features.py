"""Where the features of a TensorFlow graph begin and end, found from its structure."""

from contextlib import suppress
from dataclasses import replace

from torchtfutil.base.errors import Error, OptionNeeded
from torchtfutil.checkpoints.model_file import ModelFile
from torchtfutil.compat.graphs.endpoints import UnclearOutputs
from torchtfutil.compat.graphs.extract import Extract
from torchtfutil.compat.graphs.forward_pass import WEIGHTED
from torchtfutil.compat.graphs.graph_module import GraphModule
from torchtfutil.network.network import Network

_RESHAPES = ("Identity", "Reshape", "Squeeze")
_AFTER_CLASSIFIER = (*_RESHAPES, "BiasAdd", "Add", "AddV2", "Softmax")
_AFTER_DECODER = ("Identity", "Cast", "ExpandDims")


def is_graph(network: Network) -> bool:
    return isinstance(network.module, GraphModule)


def ahead_of_classifier(network: Network) -> str | None:
    """If a graph ends in the scores of classes, the tensor that they are computed from."""
    extract = _extract(network)
    graph, sizes = extract.graph, network.output_shape[1:]
    last = graph[graph.source(extract.outputs[0][1], _AFTER_CLASSIFIER).node]
    if WEIGHTED.search(last.op) and sum(size != 1 for size in sizes) <= 1:
        return str(graph.source(last.input(0), _RESHAPES))
    return None


def open_graph_features(model: ModelFile, layer: str | None) -> tuple[Network, str, bool]:
    """The graph from a batch of pictures to features, their tensor, and whether it takes bytes."""
    try:
        whole = replace(model, outputs=layer and [layer]).load_graph()
    except UnclearOutputs as error:
        likely = ", ".join(list(map(str, error.likely))[:8]) or "none was found"
        raise OptionNeeded(
            f"It is not clear which tensor of {model.path} holds the features. Name it with "
            f"--layer. Likely ones: {likely}."
        ) from error
    extract = _extract(whole)
    layer = layer or ahead_of_classifier(whole) or str(extract.outputs[0][1])
    if whole.num_inputs != 1 or len(whole.input_shape) not in (3, 4):
        return whole, layer, False

    # A graph that begins with a decoder takes one picture of bytes. A few steps on, it takes a
    # batch of floats, which is faster and has a gradient.
    users, start = extract.graph.consumers(), next(iter(extract.inputs.values())).node
    rank = len(whole.input_shape)
    while len(users[start]) == 1 and users[start][0].op in _AFTER_DECODER:
        start, rank = users[start][0].name, rank + (users[start][0].op == "ExpandDims")
    takes_bytes = not whole.input_templates[0].dtype.is_floating_point
    with suppress(Error):  # it then runs at the batch size that it was saved with
        if rank == 4:
            batched = {start: [None, *whole.input_shape[-3:]]}
            whole = replace(model, inputs=batched, outputs=[layer]).load_graph()
    return whole, layer, takes_bytes


def _extract(network: Network) -> Extract:
    assert isinstance(network.module, GraphModule)
    return network.module.function.extract
