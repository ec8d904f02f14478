"""Choosing a graph's inputs and outputs: by name, from its signature, or from its structure."""

import functools
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

from torchtfutil.base.errors import Error, OptionNeeded, listing, suggestion
from torchtfutil.compat.graphs import node_tensors, nodes
from torchtfutil.compat.graphs.enclosures import Enclosures
from torchtfutil.compat.graphs.forward_pass import (
    ORIGINS,
    SOURCES,
    ForwardPass,
    is_data,
    is_optional_data,
    is_origin,
)
from torchtfutil.compat.graphs.graph_file import GraphFile
from torchtfutil.compat.graphs.nodes import Graph, Ref
from torchtfutil.compat.graphs.op_support import is_refused
from torchtfutil.compat.graphs.spans import Span

_MOST_OBVIOUS = 16
_MOST_LISTED = 20


class Needs(NamedTuple):
    """The names of what an output is computed from."""

    nodes: set[str]
    variables: set[str]
    inputs: set[str]


class UnclearOutputs(OptionNeeded):
    #: The likeliest output comes first.
    likely: dict[Ref, Needs]


class Endpoints:
    def __init__(
        self, file: GraphFile, graph: Graph, printed: set[str], unsaved: Callable[[], set[str]]
    ) -> None:
        """`unsaved` gives the variables that have no values. Only advice asks for them."""
        self.file, self.graph, self.printed = file, graph, printed
        self.enclosures = Enclosures(graph)
        self._unsaved = functools.cache(unsaved)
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
            names = [each for each in self.graph if self.enclosures.can_fetch(Ref(each))]
            hint = suggestion(ref.node, [*names, *keys][:50_000])
            raise OptionNeeded(
                f"{self.file.path} has no tensor {name!r}.{hint or self.candidates()}"
            )
        return str(ref), self.graph.aliases.get(ref, ref)

    def outputs(self) -> list[tuple[str, Ref]]:
        if keys := self._numeric(self._keys("outputs")):
            return list(keys.items())
        found, is_certain = self._guess
        if not (is_certain and 0 < len(found) <= _MOST_OBVIOUS) or len(self.signatures) > 1:
            if keys := self._keys("outputs"):
                return list(keys.items())
            error = UnclearOutputs(
                f"It is not clear which tensors of {self.file.path} are the network's outputs. "
                f"Name them with outputs= (--output on the command line).{self.candidates()}"
            )
            error.likely = {ref: self._needs(ref) for ref in found[:_MOST_LISTED]}
            raise error
        return [(str(ref), ref) for ref in found]

    def _needs(self, output: Ref) -> Needs:
        needed = self.span((), [output]).nodes
        variables = {node.name for node in needed if node.op in nodes.VARIABLES}
        return Needs({node.name for node in needed}, variables, set(self.inputs([output])))

    def inputs(self, outputs: list[Ref], given: list[Ref] | None = None) -> dict[str, Ref]:
        """Those that are `given` or else in the signature, then whatever else the outputs need.

        That is the numbers after the decoders. Where a decoder is in a loop or a branch, it is the
        strings before that, or if those cannot be used, the numbers after it.
        """
        keys = self._keys("inputs") if given is None else _by_name(given)
        found = self._inputs(outputs, self._numeric(keys) if given is None else keys, SOURCES)
        added = {name: ref for name, ref in found.items() if name not in keys}
        if added == self._numeric(added) and all(map(self.enclosures.can_feed, added.values())):
            return found
        found = self._inputs(outputs, keys, ORIGINS)
        if self._runs(found.values(), outputs):
            return found
        later = self.span(given or (), outputs).after(functools.partial(is_data, self.graph))
        return found if later is None else _by_name(self._in_order(later))

    def _inputs(
        self, outputs: list[Ref], keys: dict[str, Ref], starts: re.Pattern[str]
    ) -> dict[str, Ref]:
        span = Span(self.enclosures, keys.values(), outputs, lambda node: starts.match(node.op))
        needed, graph = span.tensors(), self.graph
        keys = {key: ref for key, ref in keys.items() if ref in needed}
        outside = (ref for ref in needed - span.inputs if span.is_start(graph[ref.node]))
        others = [ref for ref in outside if is_data(graph, graph[ref.node])]
        if not keys and not others:
            others = [ref for ref in needed if is_optional_data(graph, graph[ref.node])]
        return keys | _by_name(self._in_order(others))

    def span(self, inputs: Iterable[Ref], outputs: list[Ref]) -> Span:
        return Span(self.enclosures, inputs, outputs)

    def _runs(self, inputs: Collection[Ref], outputs: list[Ref]) -> bool:
        is_fed = all(map(self.enclosures.can_feed, inputs))
        return is_fed and not any(map(is_refused, self.span(inputs, outputs).nodes))

    def _is_saved(self, inputs: Iterable[Ref], outputs: list[Ref]) -> bool:
        return self._unsaved().isdisjoint(node.name for node in self.span(inputs, outputs).nodes)

    def _in_order(self, refs: Iterable[Ref]) -> list[Ref]:
        order = {name: index for index, name in enumerate(self.graph)}
        return sorted(refs, key=lambda ref: (order[ref.node], ref.output))

    def describe(self, refs: Iterable[Ref]) -> str:
        producer = self.file.producer
        described = (node_tensors.described(self.graph, ref, producer) for ref in refs)
        return listing(described, _MOST_LISTED)

    def arguments(self, inputs: list[Ref], outputs: list[Ref]) -> str:
        """Arguments of `load_graph` for these outputs, if any inputs can give them.

        Inputs are dropped and added until no refused node and nothing from outside is needed.
        """
        span = self.span(filter(self.enclosures.can_feed, inputs), outputs)
        for is_outside in (is_data, is_origin) if outputs else ():
            found = span.after(lambda n: is_outside(self.graph, n) or is_refused(n))  # noqa: B023
            if found is not None and self._is_saved(found, outputs):
                sides = self._in_order(found), dict.fromkeys(outputs)
                names = ([f"{ref.node}:{ref.output}" for ref in each] for each in sides)
                return "inputs={}, outputs={}".format(*names)
        return ""

    def candidates(self) -> str:
        """The likely inputs and outputs and the signatures, as lines to append to a message."""

        def load(outputs: list[Ref]) -> bool:
            inputs = self.inputs(outputs).values()
            return self._runs(inputs, outputs) and self._is_saved(inputs, outputs)

        outputs = likely = self._guess[0]
        if not load(likely):
            outputs = [ref for ref in likely[:_MOST_LISTED] if load([ref])]
        inputs = list(self.inputs(outputs).values())
        if not likely:
            origins = (Ref(n.name) for n in self.graph.values() if is_origin(self.graph, n))
            inputs = list(filter(self.enclosures.can_feed, origins))
        lines = [
            f"Likely {side}: {self.describe(refs)}"
            for side, refs in (("inputs", inputs), ("outputs", outputs))
            if refs
        ]
        others = (self.arguments([], [ref]) for ref in likely[:_MOST_LISTED] if ref not in outputs)
        lines += [f"Past ops that are not supported: {each}" for each in others if each]
        for name, each in self.signatures.items():
            sides = [self.describe(self._refs(x).values()) for x in (each.inputs, each.outputs)]
            lines.append(f"Signature {name}: {' to '.join(sides)}")
        return "".join(f"\n  {line}" for line in lines)

    @functools.cached_property
    def forward_pass(self) -> ForwardPass:
        return ForwardPass(self.enclosures, self.file.producer, self.printed)

    @functools.cached_property
    def _guess(self) -> tuple[list[Ref], bool]:
        return self.forward_pass.ends()

    def _keys(self, side: str) -> dict[str, Ref]:
        return {} if self.signature is None else self._refs(getattr(self.signature, side))

    def _refs(self, infos: Mapping[str, Any]) -> dict[str, Ref]:
        refs = {key: Ref.parse(infos[key].name) for key in sorted(infos) if infos[key].name}
        return {key: self.graph.aliases.get(ref, ref) for key, ref in refs.items()}

    def _numeric(self, refs: dict[str, Ref]) -> dict[str, Ref]:
        return {
            k: r for k, r in refs.items() if node_tensors.type_of(self.graph, r) != nodes.STRING
        }


def _by_name(refs: Iterable[Ref]) -> dict[str, Ref]:
    return {str(ref): ref for ref in refs}
