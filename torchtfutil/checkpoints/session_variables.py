"""A session's variables by their global names, which torch's tensors do not carry."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from torchtfutil.compat.checkpoints.reader import without_output_index
from torchtfutil.errors import Error
from torchtfutil.network.module_body import module_variables
from torchtfutil.network.network import Network
from torchtfutil.session import Session, get_default_session

Variables = dict[str, torch.Tensor]


def session_or_default(session: Any) -> Session:
    if not isinstance(session, Session | None):
        raise Error(f"Expected a Session or None, not a {type(session).__name__}.")
    return session or get_default_session()


def network_globals(network: Network) -> Variables:
    local = network.vars
    return {name: local[key] for name, key in network.var_global_to_local.items()}


def global_variables(session: Session) -> Variables:
    """Those of its live networks, and those that `get_variable` made outside networks."""
    found: Variables = {}
    for network in session._collections.networks():
        found |= network_globals(network)
    return found | session._store.variables()


def named(given: Any, session: Session) -> Variables:
    """From a dict by name, a `Network`, an `nn.Module`, or variables of the session."""
    if isinstance(given, Network):
        return network_globals(given)
    if isinstance(given, nn.Module):
        return module_variables(given)
    if isinstance(given, Mapping):
        if not all(isinstance(k, str) and torch.is_tensor(v) for k, v in given.items()):
            raise Error("A dict of variables must lead from names to tensors.")
        return {without_output_index(name): variable for name, variable in given.items()}
    listed = list(given) if isinstance(given, Iterable) and not torch.is_tensor(given) else [given]
    names = {id(variable): name for name, variable in global_variables(session).items()}
    for index, variable in enumerate(listed):
        if id(variable) not in names:
            raise Error(
                f"Item {index}, a {type(variable).__name__}, is no variable of the session or its "
                "networks, so it has no name. Pass a dict from names to tensors, or the module."
            )
    return {names[id(variable)]: variable for variable in listed}
