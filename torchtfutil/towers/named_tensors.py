"""Collections, and finding tensors and variables by name."""

import re
from typing import Any

import torch

from torchtfutil.base.arrays import as_tensor
from torchtfutil.base.errors import Error
from torchtfutil.state.collection_store import GraphKeys
from torchtfutil.state.scopes import VariableScope, scoped_name
from torchtfutil.state.session import Session, get_default_session

VARIABLE_KEYS = (GraphKeys.GLOBAL_VARIABLES, GraphKeys.TRAINABLE_VARIABLES)


def identity(input: Any, name: str = "Identity") -> torch.Tensor:
    """Name a tensor within the current name scope, and return it. The latest keeps the name."""
    tensor = as_tensor(input, "input")
    path = scoped_name(plain_name(name))
    get_default_session()._collections.name_tensor(path, tensor)
    return tensor


def add_to_collection(name: str, value: Any) -> None:
    """Add an item to a collection. Inside a tower, it stays until that tower runs again."""
    get_default_session()._collections.add(_writable(name), value)


def clear_collection(name: str) -> None:
    """Remove the items that `get_collection(name)` would give."""
    get_default_session()._collections.clear(_writable(name))


def get_collection(key: str, scope: Any = None) -> list[Any]:
    """The items from outside towers, then those of each tower's latest run.

    `scope` keeps those whose name begins with that regular expression. A tensor without a name
    counts as in the name scope where it was added.
    """
    session = get_default_session()
    if key not in VARIABLE_KEYS:
        return in_scope(session._collections.entries(key), scope, session)
    only_trainables = key == GraphKeys.TRAINABLE_VARIABLES
    store = session._store
    found = [
        v for k, v in store.variables().items() if store.is_trainable(k) or not only_trainables
    ]
    for network in session._collections.networks():
        found += (network.trainables if only_trainables else network.vars).values()
    for owned in list(session._collections.owned.values()):
        found += [v for v in owned.others.values() if v.requires_grad or not only_trainables]
    return in_scope(list({id(each): (each, "") for each in found}.values()), scope, session)


def in_scope(entries: list[tuple[Any, str]], scope: Any, session: Session) -> list[Any]:
    """The items whose names match `scope`. Each comes with the name scope where it was added."""
    if scope is None:
        return [item for item, _ in entries]
    try:
        pattern = re.compile(scope.name if isinstance(scope, VariableScope) else scope)
    except (TypeError, re.error) as error:
        raise Error(f"scope must be a name or a regular expression, not {scope!r}.") from error
    names = _tensor_names(session)

    def matches(item: Any, place: str) -> bool:
        name = getattr(item, "name", None)
        if torch.is_tensor(item):
            name = f"{names[id(item)]}:0" if id(item) in names else place and f"{place}/"
        return isinstance(name, str) and bool(pattern.match(name))

    return [item for item, place in entries if matches(item, place)]


def _tensor_names(session: Session) -> dict[int, str]:
    """By id. A variable's own name comes last, so that it wins."""
    collections = session._collections
    names = {id(tensor): name for name, tensor in collections.tensors().items()}
    for owned in list(collections.owned.values()):
        names |= {key: owned.other_names[key] for key in owned.others}
    for named in (*map(network_globals, collections.networks()), session._store.variables()):
        names |= {id(variable): name for name, variable in named.items()}
    return names


def network_variables(session: Session) -> dict[str, torch.Tensor]:
    """The variables of the session's networks, by global names such as `G/Dense/weight`."""
    found: dict[str, torch.Tensor] = {}
    for network in reversed(session._collections.networks()):  # the earliest of a name wins
        found |= {f"{network.scope}/{name}": variable for name, variable in network.vars.items()}
        found |= network_globals(network)
    return found


def network_globals(network: Any) -> dict[str, torch.Tensor]:
    local = network.vars
    return {name: local[key] for name, key in network.var_global_to_local.items()}


def plain_name(name: Any) -> str:
    if not isinstance(name, str):
        raise Error(f"name must be text, not {type(name).__name__}.")
    return name.removesuffix(":0")


def _writable(key: Any) -> str:
    if not isinstance(key, str):
        raise Error(f"A collection's name comes first and must be text, not {type(key).__name__}.")
    if key in VARIABLE_KEYS:
        raise Error(f"The collection {key!r} follows get_variable and the session's networks.")
    return key
