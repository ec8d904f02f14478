"""The variables of a `Network` as `tf.Variable`s. Every graph and session shares them."""

import weakref

import torch

from torchtfutil.compat.runtime.traced_module import TracedModule
from torchtfutil.compat.trace import Variable
from torchtfutil.network.network import Network


class NetworkVariable(Variable):
    def __init__(self, network: Network, local_name: str) -> None:
        assert isinstance(network.module, TracedModule)
        super().__init__(network.module, local_name)
        self.network, self.name = network, f"{network.scope}/{local_name}:0"

    def _for_torch(self) -> torch.Tensor:
        return self.store.variable(self.local_name)


# Programs use variables as keys, so each has one object for as long as that is held.
_known = weakref.WeakValueDictionary[tuple[int, str], NetworkVariable]()


def own(network: Network) -> list[NetworkVariable]:
    """A network that is written in torch has none."""
    found = []
    for name in network.own_vars if isinstance(network.module, TracedModule) else ():
        if (variable := _known.get((id(network), name))) is None:
            variable = _known[id(network), name] = NetworkVariable(network, name)
        found.append(variable)
    return found


def with_components(network: Network) -> list[NetworkVariable]:
    parts = network.components.values()
    return [*own(network), *(each for part in parts for each in with_components(part))]
