"""`restore`: stored values into a network that exists already."""

import torch
from torch import nn

from torchtfutil.compat.pickles.unpickler import StoredNetwork
from torchtfutil.errors import Error
from torchtfutil.network import copying, state
from torchtfutil.network.module_body import module_variables
from torchtfutil.network.network import Network
from torchtfutil.storage import reading
from torchtfutil.storage.reading import PathOrFile, StoredFile


def restore(
    target: Network | nn.Module,
    path: PathOrFile,
    *,
    strict: bool = True,
    network: str | int | None = None,
) -> copying.CopyReport:
    """Fill `target` by variable name from a saved file or a pickle, running none of its code.

    From a file of several networks, `network` picks one by index, key or name; the default is
    the one with the target's name.
    """
    if not isinstance(target, Network | nn.Module):
        raise Error(f"restore fills a Network or an nn.Module, not a {type(target).__name__}.")
    return restore_from(target, reading.read_file(path, trust=False), strict, network)


def restore_from(
    target: Network | nn.Module, file: StoredFile, strict: bool, network: str | int | None
) -> copying.CopyReport:
    stored = dict(reading.find(file.content, StoredNetwork))
    names = {k: state.field(reading.state_of(each), "name", str) for k, each in stored.items()}
    name = target.name if isinstance(target, Network) else type(target).__name__
    if network is None:
        network = next(iter(stored)) if len(stored) == 1 else name
    label = reading.choose(names, str(network), file.title, "network=")
    variables = target.vars if isinstance(target, Network) else module_variables(target)
    return copying.copy_by_name(variables, _variables(stored[label]), name, file.title, strict)


def _variables(stored: StoredNetwork) -> dict[str, torch.Tensor]:
    values = state.stored_variables(reading.state_of(stored))
    for part in reading.components_of(stored):
        prefix = state.field(reading.state_of(part), "name", str)
        values |= {f"{prefix}/{name}": value for name, value in _variables(part).items()}
    return values
