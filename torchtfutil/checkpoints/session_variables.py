"""A session's variables by their global names, which torch's tensors do not carry."""

import collections
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from torchtfutil.base.errors import Error
from torchtfutil.base.names import without_output_index
from torchtfutil.checkpoints.axes import rival_orders
from torchtfutil.checkpoints.torch_layers import Destination, destinations
from torchtfutil.compat.formats.checkpoints import tensor_names
from torchtfutil.compat.formats.checkpoints.reader import CheckpointReader
from torchtfutil.network.module_body import module_variables
from torchtfutil.network.module_state import refuse_computed
from torchtfutil.network.network import Network
from torchtfutil.state.session import Session, get_default_session
from torchtfutil.towers.named_tensors import network_globals

Variables = dict[str, torch.Tensor]


def session_or_default(session: Any) -> Session:
    if not isinstance(session, Session | None):
        raise Error(f"Expected a Session or None, not a {type(session).__name__}.")
    return session or get_default_session()


def all_variables(session: Session) -> list[tuple[str, torch.Tensor]]:
    """The variables that `get_variable` made outside networks, then those of the live networks.

    A name may come twice, as when `restore_variables` ran before the network was built.
    """
    groups = [session._store.variables(), *map(network_globals, session._collections.networks())]
    return [pair for group in groups for pair in group.items()]


def graph_names(given: Any, session: Session) -> dict[int, str]:
    """TensorFlow's name for each variable of a graph file, by its id. Ours begin with a scope."""
    graphs = [x for x in _networks(given, session) if x._builder.has_global_names]
    return {id(variable): name for each in graphs for name, variable in each.vars.items()}


def other_names(given: Any, session: Session) -> dict[int, list[str]]:
    """By a variable's id, what a file may call it besides its global name.

    Unless its network was given or is a graph, such a name could be another network's.
    """
    if isinstance(given, Mapping):  # it gives the names itself
        return {}
    found = {key: [name] for key, name in graph_names(given, session).items()}
    if isinstance(given, Network):
        found |= {id(x): [f"{given.name}/{name}", name] for name, x in given.vars.items()}
    return found


def _networks(given: Any, session: Session) -> list[Network]:
    return [each for each in _holders(given, session) if isinstance(each, Network)]


def stored_names(
    variables: Variables, others: Mapping[int, list[str]], reader: CheckpointReader
) -> dict[str, str]:
    """For each variable that the file has, its key there. `others` is from `other_names`."""
    objects = tensor_names.stored_objects(reader)
    named_keys = [(name, key) for each in objects for key, name in each.items()]
    uses = collections.Counter(name for name, _ in named_keys)
    keys = {name: key for name, key in named_keys if uses[name] == 1} | {x: x for x in reader}
    found = {name: name for name in variables if name in reader.tensors}
    taken = set(found)
    for name, variable in variables.items():
        free = (keys[x] for x in (name, *others.get(id(variable), ())) if x in keys)
        if name not in found and (key := next((x for x in free if x not in taken), None)):
            found[name] = key
    return found


def layers_of(given: Any, session: Session) -> dict[int, Destination]:
    """Each variable's layer, by the variable's id: for the session's own variables, and for those
    of `given` or else of the session's networks.
    """
    found = [x for each in (*_holders(given, session), session._store) for x in destinations(each)]
    return {id(each.variable): each for each in found}


def require_writable(names: Collection[str], given: Any, session: Session, writer: str) -> None:
    for each in _holders(given, session):
        local = each.var_global_to_local if isinstance(each, Network) else {k: k for k in names}
        refuse_computed(each, [local[name] for name in names if name in local], writer)


def _holders(given: Any, session: Session) -> list[Network | nn.Module]:
    return [given] if isinstance(given, nn.Module) else session._collections.networks()


def needs_conversion(name: str, variable: torch.Tensor, layers: Mapping[int, Destination]) -> bool:
    """Whether `name` is TensorFlow's for a variable that torch may lay out in another way."""
    shape = tuple(variable.shape)
    if (known := layers.get(id(variable))) is None:  # it may be any layer's
        is_doubtful = isinstance(variable, nn.Parameter) and bool(rival_orders(shape, shape))
        return is_doubtful and "/" in name and "." not in name.rpartition("/")[2]
    if known.is_scoped or known.is_called_as_in_torch(name) is not False:
        return False
    if known.is_kernel or known.is_rearranged:
        return True
    return not known.has_known_layout and bool(rival_orders(shape, shape))


def named(given: Any, session: Session) -> Variables:
    """Variables by name, from a dict, a `Network`, an `nn.Module` or a list of the session's."""
    if isinstance(given, Network):
        return network_globals(given)
    if isinstance(given, nn.Module):
        return module_variables(given)
    if isinstance(given, Mapping):
        if not all(isinstance(k, str) and torch.is_tensor(v) for k, v in given.items()):
            raise Error("A dict of variables must lead from names to tensors.")
        return {without_output_index(name): variable for name, variable in given.items()}
    listed = list(given) if isinstance(given, Iterable) and not torch.is_tensor(given) else [given]
    names = {id(variable): name for name, variable in all_variables(session)}
    for index, variable in enumerate(listed):
        if id(variable) not in names:
            raise Error(
                f"Item {index}, a {type(variable).__name__}, is no variable of the session or its "
                "networks, so it has no name. Pass a dict from names to tensors, or the module."
            )
    found: Variables = {}
    for variable in listed:
        if found.setdefault(name := names[id(variable)], variable) is not variable:
            raise Error(f"Two of the variables are called {name}. Pass only one of them.")
    return found
