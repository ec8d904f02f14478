"""Recovering the branches of `tf.cond` from its Switch and Merge nodes."""

import itertools
import re
from dataclasses import dataclass, field

from torchtfutil.compat.graphs.loop_frames import Loops
from torchtfutil.compat.graphs.nodes import SWITCHES, Damaged, Graph, Node, Ref
from torchtfutil.compat.ir import supervisor

Guards = frozenset[tuple[Ref, int]]  # the (predicate, outcome) pairs under which a tensor exists
_UNREPEATABLE = re.compile("Random|TruncatedN|Multinomial|Assign|^(Resource)?Scatter|CudnnRNN")


@dataclass(eq=False)
class Condition:
    """Merges that share work, which must therefore run as one."""

    predicate: Ref
    #: For each Merge, its inputs if the predicate is false and if it is true.
    merges: dict[str, tuple[Ref, Ref]] = field(default_factory=dict)
    #: For each outcome, the nodes that the Merges only wait for, such as checks.
    awaited: tuple[list[str], list[str]] = field(default_factory=lambda: ([], []))
    inside: set[str] = field(default_factory=set)
    #: What the branches take from outside, in order.
    operands: dict[str, None] = field(default_factory=dict)
    #: Whether one of the Merges ends a gradient of the others.
    has_gradient: bool = False


_Owners = dict[tuple[Ref, str], Condition]  # by the predicate and a node inside


def find_conditions(loops: Loops, guards: dict[str, Guards] | None = None) -> dict[str, Condition]:
    """The condition that each Merge belongs to, by the Merge's name.

    A caller that asks for each node's `guards` takes any graph. A Merge that cannot be
    traced, such as a gradient's, then loses its inputs.
    """
    graph = loops.graph
    is_lenient, guards = guards is not None, {} if guards is None else guards

    found: dict[str, Condition] = {}
    owners: _Owners = {}
    for node in loops.ordered():
        sides = note_guards(graph, node, guards)
        if node.op != "Merge" or len(sides) < 2:
            continue
        if is_lenient and (len(sides) > 2 or not opposed(*sides)):
            node.inputs = []
            continue
        condition = _condition(graph, node, sides, guards, owners)
        if not _uses_another_branch(node, condition, owners):
            _join(condition, owners, found)
        elif is_lenient:
            node.inputs = []
        else:  # A gradient computes again what it needs of the branch, if that gives the same.
            found[node.name] = condition = _condition(graph, node, sides, guards, {})
            condition.has_gradient = True
            if any(_UNREPEATABLE.search(graph[name].op) for name in condition.inside):
                _join(condition, owners, found)
    return found


def note_guards(graph: Graph, node: Node, guards: dict[str, Guards]) -> list[Guards]:
    """Adds the node's to those of its needs. Returns those of each input."""
    refs = (graph.turns_of(node) or ())[:1] or node.inputs
    sides = [guards_of(graph, ref, guards) for ref in refs]
    if node.op == "Merge" and sides:  # it runs even if a node that it waits for does not
        guards[node.name] = frozenset.intersection(*sides)
    else:
        after = [guards.get(name, frozenset()) for name in node.controls]
        guards[node.name] = frozenset().union(*sides, *after)
    supervisor.spend(supervisor.STEPS, len(guards[node.name]) // 8)
    return sides


def guards_of(graph: Graph, ref: Ref, guards: dict[str, Guards]) -> Guards:
    node, inherited = graph[ref.node], guards.get(ref.node, frozenset())
    if node.op not in SWITCHES:
        return inherited
    predicate = graph.source(node.input(1))
    is_loop = graph[predicate.node].op == "LoopCond"
    return inherited if is_loop else inherited | {(predicate, ref.output)}


def opposed(first: Guards, second: Guards) -> list[tuple[Ref, int]]:
    return [(p, side) for p, side in first if (p, 1 - side) in second]


def _condition(
    graph: Graph, merge: Node, sides: list[Guards], guards: dict[str, Guards], owners: _Owners
) -> Condition:
    """What this Merge adds. Its search ends at the nodes of earlier conditions."""
    if len(sides) > 2 or not (pairs := opposed(*sides)):
        raise Damaged(f"the inputs of {merge.name} are not the two branches of a condition")
    predicate, side = min(pairs)
    condition = Condition(predicate)
    condition.merges[merge.name] = merge.inputs[side], merge.inputs[1 - side]
    for awaited, branch in zip(condition.awaited, (sides[side], sides[1 - side]), strict=True):
        awaited += (name for name in merge.controls if guards.get(name, frozenset()) <= branch)

    def is_guarded(name: str) -> bool:
        return not guards.get(name, frozenset()).isdisjoint([(predicate, 0), (predicate, 1)])

    def needs(node: Node) -> list[str]:
        return node.needs if is_guarded(node.name) and (predicate, node.name) not in owners else []

    roots = itertools.chain((ref.node for ref in merge.inputs), *condition.awaited)
    for node in graph.ordered(roots, needs):
        supervisor.spend(supervisor.STEPS)
        if is_guarded(node.name):
            condition.inside.add(node.name)
        else:
            condition.operands[node.name] = None
    return condition


def _uses_another_branch(merge: Node, condition: Condition, owners: _Owners) -> bool:
    """A gradient does. It needs the results of that `tf.cond` too, so the two cannot run as one."""
    keys = ((condition.predicate, name) for name in condition.inside)
    others, scope = {owners[key] for key in keys if key in owners}, merge.name.rpartition("/")[0]
    return any(x.has_gradient or next(iter(x.merges)).rpartition("/")[0] != scope for x in others)


def _join(condition: Condition, owners: _Owners, found: dict[str, Condition]) -> None:
    """Makes it one with the earlier conditions that have the same predicate and share a node."""
    keys = [(condition.predicate, name) for name in sorted(condition.inside)]
    earlier = list(dict.fromkeys(owners[key] for key in keys if key in owners))
    whole = max(earlier, key=lambda each: len(each.inside), default=Condition(condition.predicate))
    for part in (each for each in (*earlier, condition) if each is not whole):
        whole.merges |= part.merges
        for awaited, more in zip(whole.awaited, part.awaited, strict=True):
            awaited += more
        whole.inside |= part.inside
        whole.operands |= part.operands
        whole.has_gradient |= part.has_gradient
        owners.update({(whole.predicate, name): whole for name in part.inside})
        found.update(dict.fromkeys(part.merges, whole))
