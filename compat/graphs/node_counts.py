"""Refusing a graph that is too large from a count of its nodes, before any work is done on them."""

from collections.abc import Collection, Iterator
from typing import Any

from torchtfutil.base.errors import Error
from torchtfutil.base.limits import limits
from torchtfutil.compat.graphs.function_calls import DEEPEST_CALL, INLINED
from torchtfutil.compat.graphs.nodes import OBJECTS_IN_NODE, Ref

# Ample shares of each limit for one node, so that a single change of the limits is enough.
_SHARES = {"graph_operations": 8, "source_steps": 32, "source_seconds": 2e-3, "source_bytes": 32768}
_COUNTLESS = 10**12


def require_room(meta: Any, inputs: Collection[Any], outputs: Collection[Any], title: str) -> None:
    """Counts what these tensors need. A name that only a function has is not yet known."""
    sizes, messages = _Sizes(meta.graph_def.library), meta.graph_def.node
    needed = total = sum(map(sizes.of_node, messages))
    if total > limits.graph_operations:
        by_name = {each.name: each for each in messages}
        cuts, roots = ({Ref.parse(str(name)) for name in each} for each in (inputs, outputs))
        if not roots or any(ref.node not in by_name for ref in roots):
            signatures = meta.signature_def.values()
            roots = {Ref.parse(x.name) for each in signatures for x in each.outputs.values()}
        if roots:
            needed = sum(map(sizes.of_node, _between(by_name, cuts, roots)))
    require_count(needed, total, title)


def require_count(needed: int, total: int, title: str) -> None:
    wanted = {name: int(share * needed) + 1 for name, share in _SHARES.items()}
    wanted["unpickled_objects"] = 4 * OBJECTS_IN_NODE * total  # inlining adds nodes of its own
    settings = (f"limits.{k} = {v:_}" for k, v in wanted.items() if v > getattr(limits, k))
    remedy = f"raise the limits of torchtfutil before loading: {'; '.join(settings)}."
    if needed > limits.graph_operations:
        raise Error(
            f"{title} has {needed:,} nodes to run, with those of its functions, which is more than "
            f"the {limits.graph_operations:,} of torchtfutil.limits.graph_operations. Name inputs "
            f"and outputs that have fewer between them, or {remedy}"
        )
    if total > (most := limits.unpickled_objects // OBJECTS_IN_NODE):
        raise Error(
            f"{title} holds {total:,} nodes, with those of its functions, and "
            f"torchtfutil.limits.unpickled_objects has room for {most:,}. To open it, {remedy}"
        )


def _between(by_name: dict[str, Any], cuts: set[Ref], roots: set[Ref]) -> Iterator[Any]:
    pending, unseen = list(roots), dict(by_name)
    while pending:
        if (ref := pending.pop()) not in cuts and (message := unseen.pop(ref.node, None)):
            pending += map(Ref.parse, message.input)
            yield message


class _Sizes:
    """How many nodes a call stands for. A function is counted once for all its calls."""

    def __init__(self, library: Any) -> None:
        self.functions = {each.signature.name: each for each in library.function}
        self.known: dict[str, int] = {}

    def of_node(self, message: Any, depth: int = 0) -> int:
        if message.op in INLINED:
            named = (each for x in message.attr.values() for each in (x.func, *x.list.func))
            return 1 + sum(self._of_function(each.name, depth) for each in named)
        return 1 + self._of_function(message.op, depth)

    def _of_function(self, name: str, depth: int) -> int:
        """Inlining reports a function that is missing or that calls itself."""
        if name in self.functions and name not in self.known and depth <= DEEPEST_CALL:
            self.known[name] = 0
            body = self.functions[name].node_def
            self.known[name] = min(sum(self.of_node(each, depth + 1) for each in body), _COUNTLESS)
        return self.known.get(name, 0)
