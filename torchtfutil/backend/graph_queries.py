"""Questions about a network's graph, and showing it in TensorBoard."""

# mypy: disable-error-code="import-untyped"
import hashlib
import os
import re
from collections.abc import Callable
from typing import Any

from torchtfutil.backend import eager_capture, traced_capture
from torchtfutil.backend.operations import Operation, Recorder, device_name
from torchtfutil.base.errors import Error
from torchtfutil.compat.runtime.traced_module import TracedModule
from torchtfutil.network.network import Network
from torchtfutil.state.session import Session, get_default_session
from torchtfutil.state.summaries import create_summary_writer
from torchtfutil.towers.placement import parse_device

Filter = str | Callable[[str], Any] | None


def get_all_operations(
    otype: Filter = None,
    device: Any = None,
    sort: bool = False,
    scope: str | None = None,
    footprint: str | None = None,
    graph: Network | Session | None = None,
    beginning_scope: bool = True,
) -> list[Operation]:
    """The operations of a network, or of all the session's networks, always sorted by ID.

    `otype` and `device` are names, or functions that judge one. `scope` is a regular expression
    for a scope, which also matches its numbered repeats; `""` means outside all scopes. For one
    network, it may leave out the network's own name.
    """
    if not (otype is None or isinstance(otype, str) or callable(otype)):
        raise Error(f"otype must be a name such as 'MatMul', or a function of one; got {otype!r}.")
    if device is not None and not callable(device):
        device = device_name(parse_device(device, "device"))
    in_scope = _scope_filter(scope, beginning_scope)
    prefix = f"{graph.scope}/" if isinstance(graph, Network) else ""
    found = [
        each
        for each in _operations(graph)
        if _accepts(otype, each.type)
        and _accepts(device, each.device)
        and (in_scope(each.name) or in_scope(each.name.removeprefix(prefix)))
    ]
    return [x for x in found if footprint is None or get_operation_footprint(x) == footprint]


def get_operationID(op: Operation, graph: Network | Session | None = None) -> int:
    """Its place in the order of creation: in `graph`, or else in the one it was listed from."""
    _check_operation(op)
    if graph is None or graph is op._listed_in:
        return op._id
    for each in _operations(graph):
        if each == op:
            return each._id
    raise Error(f"{op.name} is not an operation of that graph.")


def get_operation_footprint(op: Operation) -> str:
    """A digest of the operation's name, and the types and sources of all that it depends on."""
    _check_operation(op)
    pending, seen, parts = [op], {op}, [op.name]
    while pending:
        each = pending.pop()
        parts.append(each.type if each.inputs else f"{each.type} {each.name} {each.shape}")
        pending += [x for x in dict.fromkeys(each.inputs) if x not in seen]
        seen.update(each.inputs)
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:32]


def save_graph(path: str | os.PathLike[str], graph: Network | Session | None = None) -> None:
    """Write the graph into the log folder `path`, for TensorBoard's Graphs tab. Rank 0 writes."""
    from tensorboard.compat.proto import event_pb2, graph_pb2

    if not (operations := _operations(graph)):
        raise Error("The session has no network whose graph could be saved. Pass graph=network.")
    proto = graph_pb2.GraphDef(node=[each.node_def for each in operations])
    if (writer := create_summary_writer(path)) is not None:
        with writer:
            writer.file_writer.add_event(event_pb2.Event(graph_def=proto.SerializeToString()))


def _operations(graph: Any) -> list[Operation]:
    graph = get_default_session() if graph is None else graph
    if isinstance(graph, Network):
        found = _captured(graph)
    elif isinstance(graph, Session):
        found = [x for network in graph._collections.networks() for x in _captured(network)]
        recorder = Recorder(graph, "")
        found += [recorder.variable(*each) for each in graph._store.variables().items()]
    else:
        raise Error(
            f"graph must be a Network, a Session or None, not {type(graph).__name__}. Wrap a "
            "module as Network(name, module, input_shapes=...)."
        )
    for index, each in enumerate(found):
        each._id, each._listed_in = index, graph
    return found


def _captured(network: Network) -> list[Operation]:
    if isinstance(network.module, TracedModule):
        return traced_capture.capture(network, network.module)
    return eager_capture.capture(network)


def _accepts(wanted: Filter, value: str) -> bool:
    return wanted is None or bool(wanted(value) if callable(wanted) else wanted == value)


def _scope_filter(scope: Any, at_beginning: bool) -> Callable[[str], Any]:
    if scope is None or scope == "":
        return lambda name: scope is None or "/" not in name
    try:
        return re.compile(rf"{'^' if at_beginning else '(^|/)'}({scope})(_\d+)?/").search
    except re.error as error:
        raise Error(
            f"scope must be a regular expression, but {scope!r} is not: {error}."
        ) from error


def _check_operation(op: Any) -> None:
    if not isinstance(op, Operation):
        raise Error(f"op must be an operation from get_all_operations, not {type(op).__name__}.")
