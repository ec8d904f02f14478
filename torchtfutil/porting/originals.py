"""Opening the network that a port is compared with."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from torch import nn

from torchtfutil.base.errors import Error, listing
from torchtfutil.base.names import join_path
from torchtfutil.checkpoints.model_file import ModelFile
from torchtfutil.checkpoints.torch_layers import Destination
from torchtfutil.checkpoints.value_sources import open_source
from torchtfutil.compat.formats import archive_choice, archive_paths
from torchtfutil.network.network import Network
from torchtfutil.porting.candidates import Candidates
from torchtfutil.storage import stored_file
from torchtfutil.storage.model_sources import located

if TYPE_CHECKING:
    from torchtfutil.compat.graphs.endpoints import Needs
    from torchtfutil.compat.graphs.nodes import Ref

#: For each stored variable, the port's variables that it fits.
_Places = Mapping[str, Collection[Destination]]


class RivalOutputs(Error):
    """A graph holds two networks that a port could stand for."""


def open_original(port: nn.Module, source: Any, network: str | int | None, outputs: Any) -> Network:
    """Where a graph's outputs are not clear, the port's variables choose them."""
    from torchtfutil.compat.graphs.endpoints import UnclearOutputs  # slow to import

    if isinstance(source, Network):
        if outputs is not None:
            raise Error("outputs is for the path of a graph. Give it to load_graph, not here.")
        return source
    if isinstance(source, Mapping | nn.Module):
        raise Error("The source holds values, but no graph.")
    try:
        return _load(source, network, outputs)
    except UnclearOutputs as error:
        has_variables = any(each.variables for each in error.likely.values())
        places = _places(port, source, network) if has_variables else {}
        if not (chosen := _fitting_outputs(error.likely, places)):
            raise
        return _load(source, network, list(map(str, _with_side_outputs(chosen, error.likely))))


def _load(source: Any, network: str | int | None, outputs: Any) -> Network:
    content = ModelFile(source, None, outputs, None, False, None, None).load()
    networks = dict(stored_file.find(content, Network))
    if len(networks) == 1:
        return next(iter(networks.values()))
    names = {label: each.name for label, each in networks.items()}
    if network is None:
        held = listing(f"{label} ({name})" for label, name in names.items())
        raise Error(f"{source} holds several networks: {held}. Pick one with network=.")
    return networks[stored_file.choose(names, str(network), str(source), "network=")]


def saved_keys(path: Any) -> dict[str, str]:
    """For each variable of a graph, the key under which its Saver stores it."""
    from torchtfutil.compat.graphs import function_calls, graph_paths, graph_variables

    with located(path, archive_choice.GRAPH) as local, archive_paths.Unpacker() as unpacker:
        file = graph_paths.find(unpacker.local(local, archive_choice.GRAPH), None)
    places = graph_variables.restored_from(file, function_calls.inlined(file.meta.graph_def))
    return {name: key for name, (key, _) in places.items()}


def _places(port: nn.Module, source: Any, network: str | int | None) -> _Places:
    opened, places = open_source(source, port, network), defaultdict(list)
    with opened.reader:
        for variable, names in Candidates(port, opened, {}).names.items():
            for name in names:
                places[join_path(opened.scope, name)].append(variable)
    return places


def _fitting_outputs(likely: Mapping["Ref", "Needs"], places: _Places) -> list["Ref"]:
    """Outputs are taken until their variables fill as many of the port's as they can."""
    chosen, used, ties = list["Ref"](), set[str](), dict["Ref", "Ref"]()

    def merit(output: "Ref") -> tuple[int, int]:
        variables = used | likely[output].variables
        return _count_filled(variables, places), -len(variables)

    while likely and merit(best := max(likely, key=merit))[0] > _count_filled(used, places):
        ties |= {other: best for other in likely if merit(other) == merit(best)}
        chosen.append(best)
        used |= likely[best].variables
    for other, best in ties.items():
        if not likely[other].variables <= used:
            raise RivalOutputs(
                f"The module fits the part of the graph that gives {best}, and equally the part "
                f"that gives {other}. Name the one that you have ported with outputs=."
            )
    return chosen


def _count_filled(stored: Collection[str], places: _Places) -> int:
    """Three stored variables that all fit the same two places fill two."""
    rivals = Counter(frozenset(places[name]) for name in stored if name in places)
    return sum(min(count, len(shared)) for shared, count in rivals.items())


def _with_side_outputs(chosen: list["Ref"], likely: Mapping["Ref", "Needs"]) -> list["Ref"]:
    """Adds those that need no further variable or input, such as a result's other channels.

    An earlier or later form of an output is left out: a port without its last step would match it.
    """
    variables = {name for each in chosen for name in likely[each].variables}
    inputs = {name for each in chosen for name in likely[each].inputs}
    taken = set(chosen)
    for output, needs in likely.items():
        is_other_form = any(
            x.node != output.node and (x.node in needs.nodes or output.node in likely[x].nodes)
            for x in taken
        )
        needs_no_more = needs.variables <= variables and needs.inputs <= inputs
        if needs.variables and needs_no_more and not is_other_form:
            taken.add(output)
    return [output for output in likely if output in taken]
