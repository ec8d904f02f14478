"""Choosing a graph's inputs and outputs: by name, from its signature, or from its structure."""

import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any

from torchtfutil.compat.graphs import nodes, tensors
from torchtfutil.compat.graphs.extract import is_training_flag
from torchtfutil.compat.graphs.files import GraphFile
from torchtfutil.compat.graphs.nodes import Graph, Node, Ref
from torchtfutil.compat.graphs.registry import EFFECTS, is_supported
from torchtfutil.compat.trace import supervisor
from torchtfutil.errors import Error, listing, suggestion

WEIGHTED = re.compile(r"Conv\dD|Depthwise|MatMul|Einsum")
_SOURCES = re.compile(
    r"Placeholder(V2)?$|IteratorGetNext|QueueDequeue|Unstage|Parse(Single)?Example"
    r"|Decode(Jpeg|Png|Bmp|Gif|Image|Raw|AndCropJpeg)"
)
_GRADIENTS = re.compile(r"(^|/)gradients(_\d+)?/|_grad/|(^|/)gradient_tape/")
_ACTIVATIONS = ("Tanh", "Sigmoid", "Softmax")
# What may follow a network's last weights, but does not begin a loss.
_FINISHING = (
    *_ACTIVATIONS,
    *("Add", "AddV2", "BiasAdd", "Identity", "Relu", "Relu6", "LeakyRelu", "Maximum", "Minimum"),
    *("ClipByValue", "DepthToSpace", "Mul", "RealDiv", "Reshape", "Squeeze", "Transpose"),
    *("ResizeBilinear", "ResizeBicubic", "ResizeNearestNeighbor"),
)
_OUTPUT_NAME = re.compile(r"(?i)(?<![a-z])(out|outputs?|pred(s|ictions?)?|fake|generated)(?![a-z])")
_MOST_OBVIOUS = 16


class Endpoints:
    def __init__(self, file: GraphFile, graph: Graph) -> None:
        self.file, self.graph = file, graph
        signatures = {k: v for k, v in file.meta.signature_def.items() if not k.startswith("__")}
        self.signatures = dict(sorted(signatures.items()))
        only = next(iter(signatures.values())) if len(signatures) == 1 else None
        self.signature = signatures.get("serving_default", signatures.get("default", only))

    def named(self, name: Any, side: str) -> tuple[str, Ref]:
        """A tensor, a node or a key of the signature, with the name that the network shows."""
        if not isinstance(name, str):
            raise Error(f"{side} are names of tensors, such as 'x:0'; got {name!r:.80}.")
        keys, ref = self._keys(side), Ref.parse(name)
        if name in keys and ref.node not in self.graph:
            return name, keys[name]
        if ref.node not in self.graph or ref.output < 0:
            hint = suggestion(ref.node, [*self.graph, *keys][:50_000])
            raise Error(f"{self.file.path} has no tensor {name!r}.{hint or self.candidates()}")
        return str(ref), self.graph.aliases.get(ref, ref)

    def outputs(self) -> list[tuple[str, Ref]]:
        if keys := self._numeric(self._keys("outputs")):
            return list(keys.items())
        found, is_certain = self._output_candidates()
        if not (is_certain and 0 < len(found) <= _MOST_OBVIOUS) or len(self.signatures) > 1:
            raise Error(
                f"It is not clear which tensors of {self.file.path} are the network's outputs. "
                f"Name them with outputs= (--output on the command line).{self.candidates()}"
            )
        return [(str(ref), ref) for ref in found]

    def inputs(self, outputs: Iterable[Ref]) -> dict[str, Ref]:
        """Those of the signature, then whatever else the outputs take from outside."""
        keys = self._numeric(self._keys("inputs"))
        roots = list(outputs)
        needed = self.reached(roots, keys.values())
        keys = {key: ref for key, ref in keys.items() if ref in needed}
        others = [ref for ref in self.sources(needed) if ref not in keys.values()]
        return keys | {str(ref): ref for ref in others}

    def reached(self, outputs: list[Ref], inputs: Iterable[Ref]) -> set[Ref]:
        """The tensors between the outputs and the inputs, or the data that comes from outside."""
        cut, reached = set(inputs), set(outputs)

        def needs(node: Node) -> list[str]:
            if _SOURCES.match(node.op):
                return []
            reached.update(node.inputs)
            after = [name for name in node.controls if Ref(name) not in cut]
            return [*after, *(ref.node for ref in node.inputs if ref not in cut)]

        for _ in self.graph.ordered((ref.node for ref in outputs if ref not in cut), needs):
            pass
        return reached

    def sources(self, refs: Iterable[Ref]) -> list[Ref]:
        """Those that come from outside and need a value, in the file's order."""
        order = {name: index for index, name in enumerate(self.graph)}
        found = [
            ref
            for ref in refs
            if _SOURCES.match(self.graph[ref.node].op)
            and not is_training_flag(self.graph, self.graph[ref.node])
        ]
        return sorted(found, key=lambda ref: (order[ref.node], ref.output))

    def describe(self, refs: Iterable[Ref]) -> str:
        return listing((tensors.described(self.graph, r, self.file.producer) for r in refs), 20)

    def candidates(self) -> str:
        """Lines for a message, each after a line break."""
        outputs = self._output_candidates()[0]
        everything = {ref for node in self.graph.values() for ref in node.inputs}
        used = self.reached(outputs, ()) if outputs else everything
        inputs = self._numeric({str(ref): ref for ref in self.sources(used)}).values()
        lines = [
            f"Likely {side}: {self.describe(refs)}"
            for side, refs in (("inputs", inputs), ("outputs", outputs))
            if refs
        ]
        for name, each in self.signatures.items():
            sides = (
                self.describe(self._refs(side).values()) for side in (each.inputs, each.outputs)
            )
            lines.append(f"Signature {name}: {' to '.join(sides)}")
        return "".join(f"\n  {line}" for line in lines)

    def _keys(self, side: str) -> dict[str, Ref]:
        return {} if self.signature is None else self._refs(getattr(self.signature, side))

    def _refs(self, infos: Mapping[str, Any]) -> dict[str, Ref]:
        refs = {key: Ref.parse(infos[key].name) for key in sorted(infos) if infos[key].name}
        return {key: self.graph.aliases.get(ref, ref) for key, ref in refs.items()}

    def _numeric(self, refs: dict[str, Ref]) -> dict[str, Ref]:
        return {k: r for k, r in refs.items() if tensors.type_of(self.graph, r) != nodes.STRING}

    def _output_candidates(self) -> tuple[list[Ref], bool]:
        """Where the forward pass ends, and whether nothing else comes into question."""
        forward = self._forward()
        users = {
            name: [each for each in consumers if each.name in forward]
            for name, consumers in self.graph.consumers().items()
            if name in forward
        }
        awaited = {name for node in self.graph.values() for name in node.controls}
        if not any(_GRADIENTS.search(name) for name in self.graph):
            ends = [n for n in users if not users[n] and n not in awaited and self._is_result(n)]
            layered = [name for name in ends if forward[name]]
            shapes = [tensors.shape_of(self.graph, Ref(n), self.file.producer) for n in layered]
            if () not in shapes:  # a scalar is a loss
                return list(map(Ref, layered or ends)), True
        ends = self._after_last_weights(forward, users)
        others = [
            name
            for name, node in self.graph.items()
            if forward.get(name) and name not in ends
            if node.op in _ACTIVATIONS or _OUTPUT_NAME.search(name.rpartition("/")[2])
        ]
        return list(map(Ref, others[:10] + ends + others[10:])), len(ends) == 1 and not others

    def _is_result(self, name: str) -> bool:
        op = self.graph[name].op
        return op not in ("Switch", "Shape", "Rank", "Size") and not _SOURCES.match(op)

    @functools.cached_property
    def _layers(self) -> set[str]:
        """Where there are variables, a convolution without one belongs to a loss."""
        weights: set[str] = set()
        data: set[str] = set()
        for node in self.graph.ordered(self.graph):
            before = [ref.node for ref in node.inputs[: 1 if node.op == "Switch" else None]]
            if _SOURCES.match(node.op) or not data.isdisjoint(before):
                data.add(node.name)
            elif node.op in nodes.VARIABLES or not weights.isdisjoint(before):
                weights.add(node.name)
        products = [node for node in self.graph.values() if WEIGHTED.search(node.op)]
        trained = {node.name for node in products if not weights.isdisjoint(node.needs)}
        return trained or {node.name for node in products}

    def _forward(self) -> dict[str, bool]:
        """The numbers that follow from data, and whether they have passed a layer."""
        found: dict[str, bool] = {}
        for node in self.graph.ordered(self.graph):
            before = [found[ref.node] for ref in node.inputs if ref.node in found]
            if _GRADIENTS.search(node.name) or node.op in EFFECTS or node.op == "Shape":
                continue
            if tensors.type_of(self.graph, Ref(node.name)) == nodes.STRING:
                continue
            if _SOURCES.match(node.op) and not is_training_flag(self.graph, node):
                found[node.name] = False
            elif before and (is_supported(node.op) or not _is_bookkeeping(node)):
                found[node.name] = any(before) or node.name in self._layers
        return found

    def _after_last_weights(
        self, forward: dict[str, bool], users: dict[str, list[Node]]
    ) -> list[str]:
        leads_to_weights: set[str] = set()
        for name in reversed(forward):
            if any(u.name in leads_to_weights or u.name in self._layers for u in users[name]):
                leads_to_weights.add(name)
        ends: dict[str, None] = {}
        for name in users:
            if name in self._layers and name not in leads_to_weights:
                seen = {name}
                while len(onward := users[name]) == 1 and onward[0].op in _FINISHING:
                    supervisor.spend(supervisor.STEPS)
                    if (name := onward[0].name) in seen:
                        break
                    seen.add(name)
                ends[name] = None
        return list(ends)


def _is_bookkeeping(node: Node) -> bool:
    return bool(re.search(r"Summary|Apply|Enqueue|Save|Encode|Print|Dataset", node.op))
