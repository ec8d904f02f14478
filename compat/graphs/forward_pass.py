"""Finding where a graph's forward pass ends, among its losses, updates and summaries."""

import re

from torchtfutil.compat.graphs import node_tensors, nodes
from torchtfutil.compat.graphs.extract import is_training_flag
from torchtfutil.compat.graphs.nodes import Graph, Node, Ref
from torchtfutil.compat.graphs.op_support import is_supported
from torchtfutil.compat.ir import supervisor

WEIGHTED = re.compile(r"Conv\dD|Depthwise|MatMul|Einsum")
#: The ops whose values come from outside the graph.
ORIGINS = re.compile(r"Placeholder(V2)?$|IteratorGetNext|QueueDequeue|Unstage")
#: Where a network starts by default: at those, or after a decoder.
SOURCES = re.compile(
    rf"{ORIGINS.pattern}|Parse(Single)?Example|Decode(Jpeg|Png|Bmp|Gif|Image|Raw|AndCropJpeg)"
)
_GRADIENTS = re.compile(r"(^|/)gradients(_\d+)?/|_grad/|(^|/)gradient_tape/")
_ACTIVATIONS = ("Tanh", "Sigmoid", "Softmax")
# Ops that still belong to a network when they follow its last weights.
_FINISHING = (
    *_ACTIVATIONS,
    *("Add", "AddV2", "BiasAdd", "Identity", "Relu", "Relu6", "LeakyRelu", "Maximum", "Minimum"),
    *("ClipByValue", "DepthToSpace", "Mul", "RealDiv", "Reshape", "Squeeze", "Transpose"),
    *("ResizeBilinear", "ResizeBicubic", "ResizeNearestNeighbor"),
)
_OUTPUT_NAME = re.compile(r"(?i)(?<![a-z])(out|outputs?|pred(s|ictions?)?|fake|generated)(?![a-z])")
_BOOKKEEPING = re.compile(r"Summary|Apply|Enqueue|Save|Encode|Print|Dataset")
_PLUMBING = re.compile(r"/(pred_id|switch_[tf])$|AssertGuard/")  # of tf.cond
_READING_STRINGS = ("DecodeWav", "DecodeCSV", "StringToNumber")  # and none of the SOURCES
_SINKS = (*nodes.ASSIGNMENTS, "Assert", "StringFormat")


def is_data(graph: Graph, node: Node) -> bool:
    """Whether it comes from outside, and needs a value."""
    return bool(SOURCES.match(node.op)) and not is_training_flag(graph, node)


def is_origin(graph: Graph, node: Node) -> bool:
    """As `is_data`, for a network that holds its decoders."""
    return bool(ORIGINS.match(node.op)) and is_data(graph, node)


def is_optional_data(graph: Graph, node: Node) -> bool:
    """Whether it is a batch with a default value, which counts as input if nothing else does."""
    has_default = node.op == "PlaceholderWithDefault"
    return has_default and len(nodes.shape_from(node.attr("shape")) or ()) > 1


class ForwardPass:
    def __init__(self, graph: Graph, producer: int, printed: set[str]) -> None:
        self.graph, self.producer, self.printed = graph, producer, printed
        self.order, self.consumers = list(graph.ordered(graph)), graph.consumers()
        self.starts = {node.name for node in self.order if is_data(graph, node)} or {
            node.name
            for node in self.order
            if node.op in nodes.RANDOM or is_optional_data(graph, node)
        }
        # The gradients in a frozen graph train nothing, so they are part of the network.
        has_variables = any(node.op in nodes.VARIABLES for node in self.order)
        self.gradients = set(filter(_GRADIENTS.search, graph)) if has_variables else set()
        self.layers = self._layers()
        #: The numeric nodes that depend on data, each with whether a layer lies before it.
        self.steps = self._steps()
        self.users = {
            name: [each for each in self.consumers[name] if each.name in self.steps]
            for name in graph
            if name in self.steps
        }

    def ends(self) -> tuple[list[Ref], bool]:
        """The likely outputs, and whether they are the only candidates."""
        loose = list(map(Ref, self._loose_ends()))
        layered = [ref for ref in loose if self.steps[ref.node]]
        shapes = {
            ref.node: node_tensors.shape_of(self.graph, ref, self.producer) for ref in layered
        }
        if loose and not self.gradients and () not in shapes.values():  # a scalar is a loss
            return layered or loose, True
        ends = self._after_last_weights()
        others = [
            name
            for name, node in self.graph.items()
            if self.steps.get(name) and name not in ends
            if node.op in _ACTIVATIONS
            or _OUTPUT_NAME.search(name.rpartition("/")[2])
            or (len(shapes.get(name) or ()) > 1 and self.graph.source(Ref(name)).node not in ends)
        ]
        is_certain = len(ends) == 1 and not others and self._meets_targets(ends[0])
        return list(map(Ref, others[:10] + ends + others[10:])), is_certain

    def _layers(self) -> set[str]:
        """The products and convolutions. If some use variables, the others belong to a loss."""
        weights: set[str] = set()
        data = set(self.starts)
        for node in self.order:
            before = [ref.node for ref in node.inputs[: 1 if node.op == "Switch" else None]]
            if not data.isdisjoint(before):
                data.add(node.name)
            elif node.op in nodes.VARIABLES or not weights.isdisjoint(before):
                weights.add(node.name)
        products = [node for node in self.order if WEIGHTED.search(node.op)]
        trained = {node.name for node in products if not weights.isdisjoint(node.needs)}
        return trained or {node.name for node in products}

    def _steps(self) -> dict[str, bool]:
        found: dict[str, bool] = {}
        for node in self.order:
            before = [found[ref.node] for ref in node.inputs if ref.node in found]
            if node.name in self.gradients or node.op in (*_SINKS, *nodes.SIZES):
                continue
            if node_tensors.type_of(self.graph, Ref(node.name)) == nodes.STRING:
                continue
            if node.name in self.starts or node.op in _READING_STRINGS:
                found[node.name] = False
            elif before and (is_supported(node.op) or not _BOOKKEEPING.search(node.op)):
                found[node.name] = any(before) or node.name in self.layers
        return found

    def _loose_ends(self) -> list[str]:
        """The steps that no other step uses, nor any assignment, check or message."""
        graph = self.graph
        served = {name for node in self.order for name in node.controls} | self.starts
        served.update(self.printed, filter(_PLUMBING.search, graph))
        served.update(ref.node for n in self.order if n.op in _SINKS for ref in n.inputs)
        # Inlining gave each result of a call its own node. If one is used, all count as used.
        used = {call.node for call, ref in graph.aliases.items() if self.users.get(ref.node)}
        served.update(ref.node for call, ref in graph.aliases.items() if call.node in used)
        ends = [
            name
            for name, users in self.users.items()
            if not users and name not in served and graph[name].op != "Switch"
        ]
        earlier = {n.name for n in graph.ordered(x for end in ends for x in graph[end].needs)}
        return [name for name in ends if name not in earlier]

    def _after_last_weights(self) -> list[str]:
        leads_to_weights: set[str] = set()
        for name in reversed(self.steps):
            if any(u.name in leads_to_weights or u.name in self.layers for u in self.users[name]):
                leads_to_weights.add(name)
        ends: dict[str, None] = {}
        for name in self.users:
            if name in self.layers and name not in leads_to_weights:
                seen = {name}
                while len(onward := self.users[name]) == 1 and onward[0].op in _FINISHING:
                    supervisor.spend(supervisor.STEPS)
                    if (name := onward[0].name) in seen:
                        break
                    seen.add(name)
                ends[name] = None
        return list(ends)

    def _meets_targets(self, name: str) -> bool:
        """Whether it is only compared with data, so that no norm or other step can follow."""
        users = [u for u in self.users[name] if u.op != "Identity" or self.users[u.name]]
        return bool(users) and all(
            user.op in ("Sub", "SquaredDifference")
            and any(self.steps.get(ref.node) is False for ref in user.inputs)
            for user in users
        )
