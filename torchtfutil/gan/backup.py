"""A copy of all that a snapshot holds of some networks, kept on their device."""

from collections.abc import Callable, Iterable

import torch

from torchtfutil.network import module_state
from torchtfutil.network.network import Network


@torch.no_grad()
def back_up(networks: Iterable[Network]) -> Callable[[], None]:
    """Gives the function that puts the networks back as they are now."""
    copies = []
    for network in networks:
        parts = module_state.parts_of(network)
        state = module_state.capture(parts)
        state["entries"] = module_state.independent_copy(state["entries"])
        state["tensors"] = {k: v.clone() for k, v in state["tensors"].items() if v is not None}
        copies.append((network, parts, {k: v.clone() for k, v in network.vars.items()}, state))

    def put_back() -> None:
        for network, parts, values, state in copies:
            variables = [(name, each, values[name]) for name, each in network.vars.items()]
            module_state.fill(parts, variables, state, exact=True)

    return put_back
