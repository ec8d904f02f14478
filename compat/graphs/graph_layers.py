"""The layers of a graph, found from its scopes."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Mapping

import torch

from torchtfutil.base.names import enclosing_scopes
from torchtfutil.compat.graphs.forward_pass import WEIGHTED
from torchtfutil.compat.graphs.graph_function import GraphFunction
from torchtfutil.compat.graphs.nodes import ENTERS, RANDOM, SIZES, SWITCHES, VARIABLES, Ref
from torchtfutil.compat.runtime import build_call
from torchtfutil.compat.runtime.build_call import Program
from torchtfutil.network import probes
from torchtfutil.network.body import Layer, Template

_MOST_CARRIED = 100  # variables in one sum, such as a regularizer's; the rest get their own rows
_SILENT = ("EnsureShape", "Identity", "Merge")  # these never make a layer by themselves


def find_layers(
    function: GraphFunction, program: Program, trainables: Mapping[str, torch.Tensor]
) -> list[Layer]:
    """A layer is the widest scope with at most one convolution or product, and with the variables
    of at most one scope. Its output is its last node. A node in no such scope is a layer itself.
    A loop counts as one node.
    """
    extract, graph, log = function.extract, function.graph, program.trace.log
    steps = {path: x for path, x, role in log if role == "compute" and x.static_shape != ()}
    weights = _weights_of_activations(function, {Ref.parse(path).node for path in steps})
    steps = {path: x for path, x in steps.items() if Ref.parse(path).node in weights}
    heavy: Counter[str] = Counter()
    owners: dict[str, set[str]] = defaultdict(set)
    for path in steps:
        node = graph[Ref.parse(path).node]
        for scope in enclosing_scopes(path):
            heavy[scope] += bool(WEIGHTED.search(node.op))
            owners[scope].update(name.rpartition("/")[0] for name in weights[node.name])

    outputs: dict[str, Template] = {each.name: each for each in program.signature.inputs}
    held: dict[str, list[torch.Tensor]] = defaultdict(list)
    unlisted, ends = dict(trainables), {str(ref) for _, ref in extract.outputs}
    for path, x in steps.items():
        node = graph[Ref.parse(path).node]
        scopes = (s for s in enclosing_scopes(path) if heavy[s] <= 1 and len(owners[s]) <= 1)
        layer = next(scopes, path)
        is_reserve = node.op.startswith("FusedBatchNorm") and Ref.parse(path).output > 2
        if path in ends or layer in outputs or not (node.op in _SILENT or is_reserve):
            # A norm's statistics come after its result, and are not the layer's output.
            is_vector = len(x.static_shape or ()) == 1
            is_statistic = is_vector and layer in outputs and len(outputs[layer].shape) > 1
            if path in ends or not is_statistic:
                outputs[layer] = build_call.describe(x, path, program.trace.store)
            held[layer] += [unlisted.pop(n) for n in weights[node.name] if n in unlisted]
    layers = [Layer(name, output, held[name]) for name, output in outputs.items()]
    return layers + [Layer(k, probes.describe(k, v), [v]) for k, v in unlisted.items()]


def _weights_of_activations(function: GraphFunction, steps: set[str]) -> dict[str, list[str]]:
    """For each node that depends on the inputs, the variables that first meet the data there."""
    loops, inputs = function.loops, {ref.node for ref in function.extract.inputs.values()}
    carried: dict[str, dict[str, None]] = {}  # by the nodes that depend only on variables
    found: dict[str, list[str]] = {}
    waiting: dict[str, dict[str, None]] = {}  # a loop's, until its array has become a tensor
    for node in loops.ordered():
        if node.name in loops.around and node.op not in ENTERS:
            continue
        before = [ref.node for ref in (node.inputs[:1] if node.op in SWITCHES else node.inputs)]
        before = [] if node.op in SIZES else before
        if loop := loops.ended.get(node.name):
            before = list(loop.operands)
        names = {name: None for x in before for name in carried.get(x) or waiting.get(x, {})}
        if node.name not in steps and (loop or not waiting.keys().isdisjoint(before)):
            waiting[node.name] = names
        if node.name in inputs or node.op in RANDOM or any(each in found for each in before):
            found[node.name] = list(names)
        elif node.op in VARIABLES:
            carried[node.name] = {node.name: None}
        else:
            carried[node.name] = dict.fromkeys(itertools.islice(names, _MOST_CARRIED))
    return found
