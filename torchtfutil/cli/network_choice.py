"""Which of a file's networks a command means."""

from typing import Any

from torchtfutil.base import picture_writer
from torchtfutil.base.errors import Error
from torchtfutil.network.network import Network
from torchtfutil.storage import stored_file


def is_picture(shape: Any) -> bool:
    return len(shape) == 4 and any(shape[axis] in picture_writer.CHANNEL_COUNTS for axis in (1, 3))


def _draws_pictures(network: Network) -> bool:
    latents = network.input_shape
    takes_latents = len(latents) > 1 and None not in latents[1:] and not is_picture(latents)
    return takes_latents and any(map(is_picture, network.output_shapes))


def candidates(content: Any, wanted: str | None, title: str) -> dict[str, Network]:
    networks = dict(stored_file.find(content, Network))
    if wanted is None:
        return networks
    key = stored_file.choose(
        {k: each.name for k, each in networks.items()}, wanted, title, "--network"
    )
    return {key: networks[key]}


def _best_generator(networks: dict[str, Network]) -> Network | None:
    generators = {key: each for key, each in networks.items() if _draws_pictures(each)}
    # Training scripts store the moving average, which draws best, as Gs and last.
    averaged = [each for key, each in generators.items() if "Gs" in (key, each.name)]
    return [None, *generators.values(), *averaged][-1]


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
