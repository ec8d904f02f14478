"""Which of a file's networks a command means."""

from typing import Any

from torchtfutil.base import picture_writer
from torchtfutil.base.errors import Error, listing
from torchtfutil.network.network import Network
from torchtfutil.storage import stored_file


def is_picture(shape: Any) -> bool:
    return len(shape) == 4 and any(shape[axis] in picture_writer.CHANNEL_COUNTS for axis in (1, 3))


def draws_pictures(network: Network) -> bool:
    latents = network.input_shape
    takes_latents = len(latents) > 1 and None not in latents[1:] and not is_picture(latents)
    return takes_latents and any(map(is_picture, network.output_shapes))


def _translates(net: Network) -> bool:
    return all(any(len(s) > 2 for s in side) for side in (net.input_shapes, net.output_shapes))


def candidates(content: Any, wanted: str | None, title: str) -> dict[str, Network]:
    """All of a file's networks by their keys, or only the wanted one."""
    networks = dict(stored_file.find(content, Network))
    if wanted is None:
        return networks
    names = {key: each.name for key, each in networks.items()}
    key = stored_file.choose(names, wanted, title, "--network")
    return {key: networks[key]}


def _moving_average(networks: dict[str, Network]) -> Network | None:
    """Training scripts store it as Gs, and last. It draws better than the trained network."""
    named = (each for key, each in reversed(networks.items()) if "Gs" in (key, each.name))
    return next(named, None)


def _best_generator(networks: dict[str, Network]) -> Network | None:
    generators = {key: each for key, each in networks.items() if draws_pictures(each)}
    return _moving_average(generators) or next(reversed(generators.values()), None)


def choose_generator(content: Any, wanted: str | None, title: str) -> Network:
    networks = candidates(content, wanted, title)
    if (generator := _best_generator(networks)) is None:
        raise Error(
            f"None of these networks in {title} makes pictures from latents: "
            f"{', '.join(map(repr, networks.values()))}. Use Network.run from Python."
        )
    return generator


def choose_network(content: Any, wanted: str | None, title: str) -> Network:
    """The wanted network, the only one, or else the generator."""
    networks = candidates(content, wanted, title)
    if len(networks) == 1:
        return next(iter(networks.values()))
    if (generator := _best_generator(networks)) is None:
        held = ", ".join(f"{key} ({each.name})" for key, each in networks.items())
        raise Error(f"{title} holds several networks: {held}. Pick one with --network.")
    return generator


def choose_translator(content: Any, wanted: str | None, title: str) -> Network:
    """The wanted network, the only one, or else the one that makes images from images."""
    networks = candidates(content, wanted, title)
    fitting = {k: net for k, net in networks.items() if len(networks) == 1 or _translates(net)}
    if not fitting:
        raise Error(
            f"None of these networks in {title} makes images from images: "
            f"{listing(map(repr, networks.values()))}. Pick one with --network."
        )
    averaged = _moving_average(fitting)
    if len(fitting) > 1 and averaged is None:
        held = listing(f"{key} ({net.name})" for key, net in fitting.items())
        raise Error(f"{title} has several networks for images: {held}. Pick one with --network.")
    return averaged or next(iter(fitting.values()))
