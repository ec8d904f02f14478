"""Refusing inputs and outputs that cannot make a network, with others that can."""

from collections.abc import Iterable, Iterator

from torchtfutil.base.errors import Error
from torchtfutil.compat.graphs import op_support
from torchtfutil.compat.graphs.conditions import find_conditions
from torchtfutil.compat.graphs.enclosures import IN_A_BRANCH
from torchtfutil.compat.graphs.endpoints import Endpoints
from torchtfutil.compat.graphs.forward_pass import is_origin
from torchtfutil.compat.graphs.loop_frames import find_loops
from torchtfutil.compat.graphs.nodes import Damaged, Graph, Node, Ref

_Choice = tuple[list[Ref], list[Ref]]  # inputs and outputs


def require_open(ends: Endpoints, inputs: list[Ref], outputs: list[Ref]) -> None:
    """None may be inside a loop, or part a branch from its condition."""
    obstacle = ends.enclosures.obstacle
    enclosed = [ref for ref in (*inputs, *outputs) if obstacle(ref) not in ("", IN_A_BRANCH)]
    if not enclosed and any(map(obstacle, inputs)) and _loses_a_branch(ends, inputs, outputs):
        enclosed = list(filter(obstacle, inputs))
    if not enclosed:
        return

    def moved(refs: list[Ref], is_forwards: bool) -> list[Ref]:
        names = {ref.node for ref in refs if obstacle(ref)}
        if is_forwards:
            near = [Ref(name) for name in ends.forward_pass.after(names)]
        else:
            span = ends.span((), refs)
            near = [ref for ref in span.before(names) if ref.node in ends.forward_pass.steps]
        return [ref for ref in refs if not obstacle(ref)] + near

    ref = enclosed[0]
    choices = [(moved(inputs, not is_wide), moved(outputs, is_wide)) for is_wide in (True, False)]
    raise Error(
        f"{ref.node}:{ref.output} of {ends.file.path} {obstacle(ref)}, so it cannot be an "
        f"{'input' if ref in inputs else 'output'}.{_offer(ends, 'The nearest that can', choices)}"
    )


def _loses_a_branch(ends: Endpoints, inputs: list[Ref], outputs: list[Ref]) -> bool:
    """Whether a Merge is left with a side that no longer follows from a Switch."""
    cut = {ref.node: Node(ref.node, "Placeholder") for ref in inputs}
    kept = {node.name: node for node in ends.span(inputs, outputs).nodes}
    try:
        find_conditions(find_loops(Graph((cut | kept).values())))
    except Damaged:
        return True
    return False


def require_runnable(ends: Endpoints, inputs: list[Ref], outputs: list[Ref]) -> None:
    """The outputs must need no further input, and no op that is not supported."""
    span, missing = ends.span(inputs, outputs), []
    if any(is_origin(ends.graph, node) for node in span.nodes):
        missing = [ref for ref in ends.inputs(outputs, inputs).values() if ref not in inputs]
        span = ends.span(inputs := inputs + missing, outputs)

    def choices() -> Iterator[_Choice]:
        yield inputs, outputs
        yield inputs, last_before(span.following(op_support.is_refused))
        yield inputs, last_before(span.following(op_support.is_refused, ends.enclosures.can_feed))

    def last_before(lost: set[str]) -> list[Ref]:
        found = span.before(lost) + [ref for ref in outputs if ref.node not in lost]
        found = [ref for ref in found if ref.node in ends.forward_pass.steps and ref not in inputs]
        earlier = {ref for node in ends.span(inputs, found).nodes for ref in node.inputs}
        return [ref for ref in found if ref not in earlier]

    if problem := op_support.complaint(span.nodes, str(ends.file.path)):
        raise Error(problem + _offer(ends, "Inputs after them or outputs before them", choices()))
    if missing:
        raise Error(
            f"The outputs of {ends.file.path} also need {ends.describe(missing)}. Add to inputs "
            "either that or a tensor between it and the outputs."
        )


def _offer(ends: Endpoints, title: str, choices: Iterable[_Choice]) -> str:
    if lines := list(dict.fromkeys(filter(None, (ends.arguments(*each) for each in choices)))):
        return "\n  ".join([f" {title} (--input and --output on the command line):", *lines])
    return ends.candidates()
