"""Under torchrun, what belongs to the model starts as rank 0's, and is equal at every update.

That is what is trained, what `get_variable` has made, and all of a network. Any other variable
stays each rank's own once it is initialized, because programs keep their batches in such. Local
variables are its own from the start.
"""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import fx

from torchtfutil.base import process_group
from torchtfutil.base.checksums import checksum, checksums
from torchtfutil.base.torch_internals import version
from torchtfutil.compat.ir.blocks import Block, GraphStore, VariableName, accessed, nodes_within
from torchtfutil.compat.kernels.value_kernels import assign_variable
from torchtfutil.compat.scripts.graph.rank_start import message_device
from torchtfutil.compat.scripts.graph.session_state import SessionState
from torchtfutil.compat.trace.tracer import Trace
from torchtfutil.state.collection_store import GraphKeys

Values = Mapping[VariableName, torch.Tensor]

# For each run: the variables that it initializes, and those that it trains.
_written = weakref.WeakKeyDictionary[Block, tuple[set[VariableName], set[VariableName]]]()


@contextmanager
def kept_equal(trace: Trace, state: SessionState, block: Block) -> Iterator[None]:
    """Around a run. Every rank must make those that initialize or train."""
    if block not in _written:
        local = trace.ledger.collections.get(GraphKeys.LOCAL_VARIABLES, ())
        initialized = _writes(block, _initializes) - {((), x.local_name) for x in local}
        _written[block] = initialized, _writes(block, _trains)
    initialized, trained = _written[block]
    versions = state.resource(kept_equal, dict[VariableName, int])

    def named(names: set[VariableName]) -> Values:
        return {(path, name): state.descendant(path).variable(name) for path, name in names}

    if trained:
        model = {**_model(trace, state), **named(trained)}
        _equalize(model, versions, state.device)
    yield
    if initialized:
        _equalize(named(initialized), versions, state.device)
    if trained:
        versions.update({name: version(model[name]) for name in trained})
        _equalize(model, versions, state.device)


def _initializes(node: fx.Node) -> bool:
    return bool(node.meta.get("initializes")) and node.meta.get("op") == "Assign"


def _trains(node: fx.Node) -> bool:
    return "is_collective" in node.meta


def _writes(block: Block, counts: Callable[[fx.Node], bool]) -> set[VariableName]:
    nodes = (node for _, node in nodes_within(block.graph) if counts(node))
    return {name for node in nodes for name in accessed(node, assign_variable, "writes")}


def _model(trace: Trace, state: SessionState) -> Values:
    def held(store: GraphStore, path: tuple[str, ...]) -> Values:
        return {(path, name): value for name, value in store.variables().items()}

    local = set(trace.ledger.collections.get(GraphKeys.LOCAL_VARIABLES, ()))
    found: dict[VariableName, torch.Tensor] = {
        ((), x.local_name): state.value_of(x)
        for key, x in trace.ledger.variables.items()
        if (x.trainable or key != x.name) and x not in local and state.is_initialized(x)
    }
    for name, network in trace.store.children_by_name().items():
        found |= held(network, (name,))
    return found


def _equalize(values: Values, versions: dict[VariableName, int], device: torch.device) -> None:
    """`versions` tells which have been written since. If those agree, one number is sent."""

    def sums(names: list[VariableName]) -> dict[VariableName, int]:
        found = checksums([values[name] for name in names], device).tolist() if names else []
        return dict(zip(names, found, strict=True))

    own = sums(sorted(name for name, x in values.items() if versions.get(name) != version(x)))
    digests = process_group.gather_numbers([checksum(repr(own))], message_device(device))
    if any(each != digests[0] for each in digests):
        ranks = process_group.gather((own, set(values)))
        common = set.intersection(*(names for _, names in ranks))
        differing = sorted(x for x in common if len({each.get(x) for each, _ in ranks}) > 1)
        sent = [values[name] for name in differing]
        firsts = process_group.values_of(0, sent, message_device(device))
        with torch.no_grad():
            for name, first in zip(differing, firsts, strict=True):
                values[name].copy_(first)
    versions.update({name: version(x) for name, x in values.items()})
