"""Opening the network that a port is compared with."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from torchtfutil.base.errors import Error, listing
from torchtfutil.checkpoints.model_file import ModelFile
from torchtfutil.network.network import Network
from torchtfutil.storage import stored_file


class RivalOutputs(Error):
    """A graph holds two networks that a port could stand for."""


def open_original(source: Any, network: str | int | None, outputs: Any) -> Network:
    if isinstance(source, Network):
        if outputs is not None:
            raise Error("outputs is for the path of a graph. Give it to load_graph, not here.")
        return source
    content = ModelFile(source, None, outputs, None, False, None, None).load()
    networks = dict(stored_file.find(content, Network))
    if len(networks) == 1:
        return next(iter(networks.values()))
    names = {label: each.name for label, each in networks.items()}
    if network is None:
        held = listing(f"{label} ({name})" for label, name in names.items())
        raise Error(f"{source} holds several networks: {held}. Pick one with network=.")
    return networks[stored_file.choose(names, str(network), str(source), "network=")]


def fitting_outputs(
    likely: Mapping[str, Collection[str]], places: Mapping[str, Collection[Any]]
) -> list[str]:
    """Those of a graph's `likely` outputs that need the variables for which a port has `places`.

    `likely` has the variables of each output, and `places` the port's variables that each fits.
    """

    def filled(variables: Collection[str]) -> int:
        counts = Counter(frozenset(places[name]) for name in variables if places.get(name))
        return sum(min(count, len(own)) for own, count in counts.items())

    chosen, used, rivals = list[str](), set[str](), dict[str, str]()
    while likely:
        merits = {k: (filled({*used, *own}), -len({*used, *own})) for k, own in likely.items()}
        best = max(merits, key=merits.__getitem__)
        if merits[best][0] == filled(used):
            break
        rivals |= {name: best for name, merit in merits.items() if merit == merits[best]}
        chosen.append(best)
        used.update(likely[best])
    for name, best in rivals.items():
        if not used.issuperset(likely[name]):
            raise RivalOutputs(
                f"The module fits the part of the graph that gives {best}, and equally the part "
                f"that gives {name}. Name the one that you have ported with outputs=."
            )
    return chosen
