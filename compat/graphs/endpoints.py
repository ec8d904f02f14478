"""Choosing a graph's inputs and outputs: by name, from its signature, or from its structure."""

import functools
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torchtfutil.base.errors import Error, listing, suggestion
from torchtfutil.compat.graphs import node_tensors, nodes
from torchtfutil.compat.graphs.forward_pass import (
    ORIGINS,
    SOURCES,
    ForwardPass,
    is_data,
    is_optional_data,
    is_origin,
)
from torchtfutil.compat.graphs.graph_file import GraphFile
from torchtfutil.compat.graphs.nodes import Graph, Node, Ref

_MOST_OBVIOUS = 16


class Endpoints:
    def __init__(self, file: GraphFile, graph: Graph, printed: set[str]) -> None:
        self.file, self.graph, self.printed = file, graph, printed
        signatures = {k: v for k, v in file.meta.signature_def.items() if not k.startswith("__")}
        self.signatures = dict(sorted(signatures.items()))
        only = next(iter(signatures.values())) if len(signatures) == 1 else None
        self.signature = signatures.get("serving_default", signatures.get("default", only))

    def named(self, name: Any, side: str) -> tuple[str, Ref]:
        """The label and tensor for the name of a tensor, a node or a key of the signature."""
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
        found, is_certain = self._guess
        if not (is_certain and 0 < len(found) <= _MOST_OBVIOUS) or len(self.signatures) > 1:
            if keys := self._keys("outputs"):
                return list(keys.items())
            raise Error(
                f"It is not clear which tensors of {self.file.path} are the network's outputs. "
                f"Name them with outputs= (--output on the command line).{self.candidates()}"
            )
        return [(str(ref), ref) for ref in found]

    def inputs(self, outputs: Iterable[Ref]) -> dict[str, Ref]:
        """The numbers after the decoders if those can be fed, and otherwise the strings before."""
        roots, keys = list(outputs), self._keys("inputs")
        found = self._inputs(roots, self._numeric(keys), SOURCES, is_data)
        if found == self._numeric(found) and not any(map(self._is_enclosed, found.values())):
            return found
        return self._inputs(roots, keys, ORIGINS, is_origin)

    def _is_enclosed(self, ref: Ref) -> bool:
        """Whether it is computed inside a loop or a branch."""
        before = self.graph.ordered(
            [ref.node], lambda n: () if n.op in ("Merge", *nodes.EXITS) else n.needs
        )
        return any(node.op in ("Enter", *nodes.SWITCHES) for node in before)

    def _inputs(
        self, roots: list[Ref], keys: dict[str, Ref], stops: re.Pattern[str], test: Any
    ) -> dict[str, Ref]:
        """Those of the signature, then whatever else the outputs take from outside."""
        needed = self.reached(roots, keys.values(), stops)
        keys = {key: ref for key, ref in keys.items() if ref in needed}
        others = [ref for ref in self.sources(needed, test) if ref not in keys.values()]
        if not keys and not others:
            others = self.sources(needed, is_optional_data)
        return keys | {str(ref): ref for ref in others}

    def reached(
        self, outputs: list[Ref], inputs: Iterable[Ref], stops: re.Pattern[str] = SOURCES
    ) -> set[Ref]:
        """The tensors that the outputs need, going back as far as the inputs or outside data."""
        cut = set(inputs)

        def needs(node: Node) -> list[str]:
            refs = [] if stops.match(node.op) else [*map(Ref, node.controls), *node.inputs]
            return [ref.node for ref in refs if ref not in cut]

        between = self.graph.ordered((ref.node for ref in outputs if ref not in cut), needs)
        return set(outputs).union(*(n.inputs for n in between if not stops.match(n.op)))

    def sources(
        self, refs: Iterable[Ref], test: Callable[[Graph, Node], bool] = is_data
    ) -> list[Ref]:
        """Those that come from outside and need a value, in the file's order."""
        order = {name: index for index, name in enumerate(self.graph)}
        found = [ref for ref in refs if test(self.graph, self.graph[ref.node])]
        return sorted(found, key=lambda ref: (order[ref.node], ref.output))

    def describe(self, refs: Iterable[Ref]) -> str:
        producer = self.file.producer
        return listing((node_tensors.described(self.graph, ref, producer) for ref in refs), 20)

    def candidates(self) -> str:
        """The likely inputs and outputs and the signatures, as lines to append to a message."""
        outputs = self._guess[0]
        everything = {ref for node in self.graph.values() for ref in node.inputs}
        used = self.reached(outputs, ()) if outputs else everything
        inputs = self._numeric({str(ref): ref for ref in self.sources(used)}).values()
        lines = [
            f"Likely {side}: {self.describe(refs)}"
            for side, refs in (("inputs", inputs), ("outputs", outputs))
            if refs
        ]
        for name, each in self.signatures.items():
            sides = [self.describe(self._refs(x).values()) for x in (each.inputs, each.outputs)]
            lines.append(f"Signature {name}: {' to '.join(sides)}")
        return "".join(f"\n  {line}" for line in lines)

    @functools.cached_property
    def _guess(self) -> tuple[list[Ref], bool]:
        return ForwardPass(self.graph, self.file.producer, self.printed).ends()

    def _keys(self, side: str) -> dict[str, Ref]:
        return {} if self.signature is None else self._refs(getattr(self.signature, side))

    def _refs(self, infos: Mapping[str, Any]) -> dict[str, Ref]:
        refs = {key: Ref.parse(infos[key].name) for key in sorted(infos) if infos[key].name}
        return {key: self.graph.aliases.get(ref, ref) for key, ref in refs.items()}

    def _numeric(self, refs: dict[str, Ref]) -> dict[str, Ref]:
        return {
            k: r for k, r in refs.items() if node_tensors.type_of(self.graph, r) != nodes.STRING
        }
