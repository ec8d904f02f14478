"""Finding where a graph's forward pass ends, among its losses, updates and summaries."""

import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterable
from functools import partial

from torchtfutil.compat.graphs import node_tensors, nodes
from torchtfutil.compat.graphs.enclosures import Enclosures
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
    *("ResizeBilinear", "ResizeBicubic", "ResizeNearestNeighbor", "IdentityN"),
    *nodes.CUDA_OPS,
)
_OUTPUT_NAME = re.compile(r"(?i)(?<![a-z])(out|outputs?|pred(s|ictions?)?|fake|generated)(?![a-z])")
_BOOKKEEPING = re.compile(r"Summary|Apply|Enqueue|Save|Encode|Print|Dataset")
_PLUMBING = re.compile(r"/(pred_id|switch_[tf])$|AssertGuard/")  # of tf.cond
_UNNAMED = re.compile(r"(^|/)(Exit|Identity)[_\d]*$")
_READING_STRINGS = ("DecodeWav", "DecodeCSV", "StringToNumber")  # and none of the SOURCES
_SIZES = (*nodes.SIZES, "TensorArraySizeV3", "TensorListLength", "TensorListElementShape")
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
    def __init__(self, enclosures: Enclosures, producer: int, printed: set[str]) -> None:
        self.graph = graph = enclosures.graph
        self.producer, self.printed, self.consumers = producer, printed, graph.consumers()
        #: The nodes that cannot be outputs.
        self.enclosed = {name for name in graph if not enclosures.can_fetch(Ref(name))}
        self.enclosed.update(filter(_PLUMBING.search, graph))
        self.starts = {name for name, node in graph.items() if is_data(graph, node)} or {
            name
            for name, node in graph.items()
            if node.op in nodes.RANDOM or is_optional_data(graph, node)
        }
        # The gradients in a frozen graph train nothing, so they are part of the network.
        has_variables = any(node.op in nodes.VARIABLES for node in graph.values())
        self.gradients = set(filter(_GRADIENTS.search, graph)) if has_variables else set()
        self.layers = self._layers()
        self.users = self._users()
        #: The nodes that depend on data, each with whether a layer lies before it.
        self.steps = dict.fromkeys(self.users, False)
        layers = self.layers.intersection(self.users)
        self.steps |= dict.fromkeys(self._reach(layers, lambda n: self.users[n.name]), True)
        self.idle = self._idle_results()

    def after(self, names: Iterable[str]) -> list[str]:
        """These steps, or for those in a loop or a branch, the first steps after that."""
        firsts = (name for name in names if name in self.steps)
        found = self._reach(firsts, lambda n: self.users[n.name] * (n.name in self.enclosed))
        found -= self.enclosed | self.idle
        return [name for name in self.steps if name in found]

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
            if self.steps.get(name) and name not in ends and name not in self.enclosed
            if node.op in _ACTIVATIONS
            or _OUTPUT_NAME.search(name.rpartition("/")[2])
            or (len(shapes.get(name) or ()) > 1 and self.graph.source(Ref(name)).node not in ends)
        ]
        is_certain = len(ends) == 1 and not others and self._meets_targets(ends[0])
        return list(map(Ref, others[:10] + ends + others[10:])), is_certain

    def _reach(self, names: Iterable[str], onward: Callable[[Node], Iterable[Node]]) -> set[str]:
        """Those nodes and all that they lead to. No one order would do, since loops lead back."""
        found = self.graph.ordered(names, lambda node: (each.name for each in onward(node)))
        return {node.name for node in found}

    def _layers(self) -> set[str]:
        """The products and convolutions. If some use variables, the others belong to a loss."""

        def takers(node: Node) -> Iterable[Node]:
            users = self.consumers[node.name]
            return (n for n in users if n.op != "Switch" or n.inputs[0].node == node.name)

        data = self._reach(self.starts, takers)
        variables = (name for name, node in self.graph.items() if node.op in nodes.VARIABLES)
        weights = self._reach(variables, lambda n: (x for x in takers(n) if x.name not in data))
        products = [node for node in self.graph.values() if WEIGHTED.search(node.op)]
        trained = {node.name for node in products if not weights.isdisjoint(node.needs)}
        return trained or {node.name for node in products}

    def _users(self) -> dict[str, list[Node]]:
        """For each step, in the file's order, the steps that take it.

        Strings are no steps, unless they are made where the numbers before them cannot be outputs.
        """
        graph, found = self.graph, dict[str, list[Node]]()

        def is_string(node: Node) -> bool:
            return node_tensors.type_of(graph, Ref(node.name)) == nodes.STRING

        def is_step(node: Node) -> bool:
            is_idle = node.name in self.gradients or node.op in (*_SINKS, *_SIZES)
            return not is_idle and (is_supported(node.op) or not _BOOKKEEPING.search(node.op))

        def users(node: Node) -> list[Node]:
            with_strings = node.name in self.enclosed or is_string(node)
            steps = filter(is_step, self.consumers[node.name])
            found[node.name] = [each for each in steps if with_strings or not is_string(each)]
            return found[node.name]

        firsts = (n for n in graph.values() if n.name in self.starts or n.op in _READING_STRINGS)
        self._reach((n.name for n in firsts if is_step(n) and not is_string(n)), users)
        return {name: found[name] for name in graph if name in found}

    def _idle_results(self) -> set[str]:
        """The unused results of each call and each loop of which another result is used."""
        graph, through = self.graph, ("Identity", "StopGradient")
        results: dict[str | Ref, set[str]] = defaultdict(set)
        for call, ref in graph.aliases.items():
            results[call.node].add(ref.node)
        inlined = {ref.node for ref in graph.aliases.values()}
        for name in (each for each in self.users if each in inlined or _UNNAMED.search(each)):
            if (end := graph[graph.source(Ref(name), through).node]).op in nodes.EXITS:
                test = graph[end.input(0).node].inputs[-1:]  # the LoopCond, which its Switch takes
                results[next(iter(test), name)].add(name)
        idle: set[str] = set()
        for names in results.values():
            used = [x for x in names if any(n.name not in names for n in self.users.get(x, ()))]
            if used:
                idle |= names - self._reach(used, partial(self._operands, among=names))
        return idle

    def _operands(self, node: Node, among: Container[str]) -> list[Node]:
        return [self.graph[ref.node] for ref in node.inputs if ref.node in among]

    def _loose_ends(self) -> list[str]:
        """The steps that no other step uses, nor any assignment, check or message."""
        graph = self.graph
        served = {name for node in graph.values() for name in node.controls} | self.starts
        served.update(self.printed, self.enclosed, self.idle)
        served.update(ref.node for n in graph.values() if n.op in _SINKS for ref in n.inputs)
        ends = [
            name
            for name, users in self.users.items()
            if not users and name not in served and graph[name].op != "Switch"
        ]
        earlier = {n.name for n in graph.ordered(x for end in ends for x in graph[end].needs)}
        return [name for name in ends if name not in earlier]

    def _after_last_weights(self) -> list[str]:
        layers, operands = self.after(self.layers), partial(self._operands, among=self.steps)
        earlier = (each.name for name in layers for each in operands(self.graph[name]))
        leads_to_weights = self._reach(earlier, operands)
        ends: dict[str, None] = {}
        for name in layers:
            if name not in leads_to_weights:
                seen = {name}
                while len(onward := self.users[name]) == 1 and onward[0].op in _FINISHING:
                    supervisor.spend(supervisor.STEPS)
                    if onward[0].name in seen or onward[0].name in self.enclosed:
                        break
                    seen.add(name := onward[0].name)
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
