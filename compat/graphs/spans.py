"""The nodes between inputs and outputs, and other ends that leave some of them out."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable

from torchtfutil.compat.graphs.enclosures import Enclosures
from torchtfutil.compat.graphs.nodes import CONTROL, SWITCHES, Node, Ref


class Span:
    """It reaches back from the outputs to the inputs, and to any node that `is_start`."""

    def __init__(
        self,
        enclosures: Enclosures,
        inputs: Iterable[Ref],
        outputs: Collection[Ref],
        is_start: Callable[[Node], object] = lambda node: False,
    ) -> None:
        self.enclosures, self.outputs, self.is_start = enclosures, outputs, is_start
        self.inputs = set(inputs)
        self._cut = self.inputs | {Ref(ref.node, CONTROL) for ref in self.inputs}
        roots = (ref.node for ref in outputs if ref not in self._cut)
        self.nodes = list(enclosures.graph.ordered(roots, self._needs))

    def tensors(self) -> set[Ref]:
        """All that its nodes take, and the outputs."""
        return set(self.outputs).union(*(n.inputs for n in self.nodes if not self.is_start(n)))

    def after(self, is_left_out: Callable[[Node], bool]) -> set[Ref] | None:
        """Inputs with which the outputs need none of those nodes, if there are any."""
        can_feed = self.enclosures.can_feed
        lost = self.following(is_left_out, can_feed)
        if any(ref.node in lost and ref not in self.inputs for ref in self.outputs):
            return None
        cuts = {ref for ref in self.tensors() if ref.node in lost and can_feed(ref)} | self.inputs
        return Span(self.enclosures, cuts, self.outputs).tensors() & cuts

    def before(self, lost: Collection[str]) -> list[Ref]:
        """The nearest tensors ahead of the `lost` nodes that can be fetched."""
        found: dict[Ref, None] = {}

        def earlier(node: Node) -> Iterable[str]:
            for ref in node.inputs[: 1 if node.op in SWITCHES else None]:  # no predicate
                if ref in self.inputs or (ref.node not in lost and self.enclosures.can_fetch(ref)):
                    found[ref] = None
                else:
                    yield ref.node

        list(self.enclosures.graph.ordered((n.name for n in self.nodes if n.name in lost), earlier))
        return list(found)

    def following(
        self, is_first: Callable[[Node], bool], stops_at: Callable[[Ref], bool] = lambda ref: False
    ) -> set[str]:
        """Those nodes, and all that depend on them."""
        uses = defaultdict(list)
        for node in self.nodes:
            for ref in self._edges(node):
                uses[ref.node].append((ref, node.name))

        def users(node: Node) -> list[str]:
            return [name for ref, name in uses[node.name] if not stops_at(ref)]

        firsts = (node.name for node in self.nodes if is_first(node))
        return {node.name for node in self.enclosures.graph.ordered(firsts, users)}

    def _edges(self, node: Node) -> list[Ref]:
        refs = [*(Ref(name, CONTROL) for name in node.controls), *node.inputs]
        return [] if self.is_start(node) else [ref for ref in refs if ref not in self._cut]

    def _needs(self, node: Node) -> list[str]:
        return [ref.node for ref in self._edges(node)]
