"""The order of one run of a program's graph.

A read sees the value from before the run, unless data or a control dependency puts it after a
write. Writes therefore wait for as long as anything else can run, which includes every backward
pass. The writes of one variable keep the order in which the program made them, and one
that changes the variable's value, as clipping does, starts from an earlier training step's result.
"""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator

from torch import fx

from torchtfutil.compat.ir.blocks import VariableName, accessed, blocks_of, nodes_within
from torchtfutil.compat.ir.fx_nodes import calls
from torchtfutil.compat.ir.kernel import kernel_of
from torchtfutil.compat.kernels import value_kernels
from torchtfutil.compat.kernels.value_kernels import assign_variable, read_variable

Accesses = dict[fx.Node, set[VariableName]]
Writers = dict[VariableName, list[fx.Node]]


def arrange(graph: fx.Graph) -> tuple[set[VariableName], set[VariableName]]:
    """Sorts the nodes. Returns the variables that are written, and those whose reads must copy."""
    nodes = [node for node in graph.nodes if node.op in ("call_function", "get_attr")]
    writes = _accesses(nodes, assign_variable, "writes")
    if not writes:
        return set(), set()
    reads, writers = _accesses(nodes, read_variable, "reads"), defaultdict(list)
    for node, names in writes.items():
        for name in names:
            writers[name].append(node)
    order = _sorted(nodes, _predecessors(nodes, reads, writes, writers), reads, writes)
    output = graph.output_node()
    for node in order:
        output.prepend(node)
    return set(writers), _overwritten_in_use(order, reads, writes, writers)


def _accesses(nodes: list[fx.Node], kernel: object, key: str) -> Accesses:
    return {node: names for node in nodes if (names := accessed(node, kernel, key))}


def _predecessors(
    nodes: list[fx.Node],
    reads: Accesses,
    writes: Accesses,
    writers: Writers,
) -> dict[fx.Node, set[fx.Node]]:
    known = set(nodes)
    before = {node: known & {*node.all_input_nodes, *node.meta.get("after", ())} for node in nodes}
    # For each node, a bit for each write that it depends on.
    bits, depends = {node: 1 << index for index, node in enumerate(writes)}, dict[fx.Node, int]()
    for node in nodes:
        depends[node] = 0
        for each in before[node]:
            depends[node] |= depends[each] | bits.get(each, 0)
    for node, names in reads.items():
        earlier = [each for name in names for each in writers.get(name, ()) if each < node]
        waits = depends[node]
        if node.target is read_variable:  # it takes place when the op that uses it runs
            before[node] = set()
            for user in node.users:
                waits |= depends.get(user, 0)
        before[node].update(
            each
            for each in earlier
            if waits & bits[each] or each.meta.get("initializes") or node.meta.get("updates")
        )
    trained = set[fx.Node]()  # what is computed from a gradient, or is an optimizer's step
    for node in nodes:
        if "tape" in node.meta or node.meta.get("writes") or trained & {*node.all_input_nodes}:
            trained.add(node)
    for name, chain in writers.items():
        steps = list[fx.Node]()
        for first, second in itertools.pairwise(chain):
            before[second].add(first)
            steps += [first] if _is_step(first, trained) else []
            for read in _own_reads(second, name, reads) if steps else ():
                before[read].update(each for each in steps if each < read)
    return before


def _is_step(write: fx.Node, trained: set[fx.Node]) -> bool:
    inner = (node for block in blocks_of(write) for _, node in nodes_within(block.graph))
    return write in trained or any(node.meta.get("writes") for node in inner)


def _own_reads(write: fx.Node, name: VariableName, reads: Accesses) -> Iterator[fx.Node]:
    """The reads of a variable from which, other than by a gradient, its new value is computed."""
    pending, seen = [write] if write.target is assign_variable else [], set[fx.Node]()
    while pending:
        if (node := pending.pop()) not in seen and "tape" not in node.meta:
            seen.add(node)
            pending += node.all_input_nodes
            if name in reads.get(node, ()):
                yield node


def _sorted(
    nodes: list[fx.Node], before: dict[fx.Node, set[fx.Node]], reads: Accesses, writes: Accesses
) -> list[fx.Node]:
    """Otherwise the nodes keep their order, which is the one that needs the least memory."""
    place, following = {node: index for index, node in enumerate(nodes)}, defaultdict(list)
    for node in nodes:
        for each in before[node]:
            following[each].append(node)
    # A branch reads when it runs, so a write that none of those has yet to read goes first.
    branches = {node: names for node, names in reads.items() if node.target is not read_variable}

    def rank(node: fx.Node) -> tuple[int, int]:
        if node not in writes:
            return 0, place[node]
        is_read = any(names & writes[node] for x, names in branches.items() if x is not node)
        return 1 + is_read, place[node]

    missing = {node: len(before[node]) for node in nodes}
    ready, order = sorted(rank(node) for node in nodes if not missing[node]), []
    while ready:
        order.append(node := nodes[heapq.heappop(ready)[1]])
        branches.pop(node, None)
        for each in following[node]:
            missing[each] -= 1
            if not missing[each]:
                heapq.heappush(ready, rank(each))
    return order


def _overwritten_in_use(
    order: list[fx.Node],
    reads: Accesses,
    writes: Accesses,
    writers: Writers,
) -> set[VariableName]:
    """A read gives the variable's own memory, which a view or autograd may hold for a while."""
    place = {node: index for index, node in enumerate(order)}
    last_use: dict[fx.Node, int] = {}  # of anything that is computed from it
    escaping = set()  # a view of it may be fetched or assigned
    for node in reversed(order):
        last_use[node] = place[node]
        for user in node.users:
            if user.op == "output" or user in writes or (user in escaping and _may_be_view(user)):
                escaping.add(node)
            if user in writes and any(blocks_of(user)):
                last_use[node] = max(last_use[node], place[user])
            elif user.op != "output" and user not in writes:
                last_use[node] = max(last_use[node], last_use[user])
    found = set()
    for node, names in reads.items():
        end = math.inf if node in escaping else last_use[node]
        for name in names:
            if any(place[node] <= place[each] <= end for each in writers.get(name, ())):
                found.add(name)
    return found


def _may_be_view(node: fx.Node) -> bool:
    """With one varying operand, even a product may be one: the passes drop `x * 1`."""
    record = kernel_of(node)
    varying = [each for each in node.all_input_nodes if not calls(each, value_kernels.constant)]
    return not (record.fresh or record.measures or (record.pointwise and len(varying) > 1))
