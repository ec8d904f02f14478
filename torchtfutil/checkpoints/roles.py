"""odin's roles, which are names of collections, and its files that keep them."""

import os
import pickle
from collections.abc import Iterable
from typing import Any

import torch

from torchtfutil.base.arrays import as_tensor, dtype_name
from torchtfutil.base.errors import Error, listing
from torchtfutil.base.names import without_output_index
from torchtfutil.checkpoints import session_variables
from torchtfutil.checkpoints.dictionaries import write_values
from torchtfutil.checkpoints.saver import read_matching
from torchtfutil.compat.formats.archive_choice import VARIABLES
from torchtfutil.compat.formats.archive_paths import Unpacker
from torchtfutil.compat.formats.checkpoints.paths import Location, locate
from torchtfutil.compat.formats.checkpoints.reader_choice import open_reader
from torchtfutil.compat.formats.pickles.unpickler import read_pickle
from torchtfutil.network import builds
from torchtfutil.state.collection_store import GraphKeys
from torchtfutil.state.scopes import get_variable_scope
from torchtfutil.state.session import Session, get_default_session
from torchtfutil.state.variables import fill, get_variable
from torchtfutil.storage.model_sources import located

_ENDING = ".collections"
_ALL, _TRAINABLE = GraphKeys.GLOBAL_VARIABLES, GraphKeys.TRAINABLE_VARIABLES


def add_roles(variables: Any, roles: Any) -> Any:
    """Put one or more variables into the session's collections. A role is a name or a class."""
    store = get_default_session()._collections
    listed = [variables] if torch.is_tensor(variables) else list(variables)
    if not all(map(torch.is_tensor, listed)):
        raise Error("add_roles takes a variable or a list of them, and then the roles.")
    for role in _role_names(roles) - {_ALL, _TRAINABLE}:  # those two are implied
        for variable in listed:
            store.add(role, variable, token=("role", id(variable)))
    return variables


def get_roles(var: torch.Tensor) -> tuple[str, ...]:
    """The names of the collections that hold a variable, sorted."""
    return _roles_of([var], get_default_session())[0]


def _role_names(roles: Any) -> set[str]:
    listed = roles if isinstance(roles, list | tuple | set) else [] if roles is None else [roles]
    if not all(isinstance(role, str | type) for role in listed):
        raise Error(f"A role is a name or a class, not {roles!r:.80}.")
    return {role if isinstance(role, str) else role.__name__ for role in listed}


def _roles_of(variables: Iterable[torch.Tensor], session: Session) -> list[tuple[str, ...]]:
    store = session._collections
    keys = {key for additions in store._visible() for key in additions.collections}
    members = {key: set(map(id, store.items(key))) for key in keys}
    found = []
    for variable in variables:
        roles = [key for key, ids in members.items() if id(variable) in ids]
        found.append(tuple(sorted([*roles, _ALL, *[_TRAINABLE] * variable.requires_grad])))
    return found


def save_variables(
    var_list: Any, path: str | os.PathLike[str], session: Session | None = None
) -> str:
    """Write a V2 checkpoint and `PATH.collections`, without a state file. Returns the prefix."""
    session = session_variables.session_or_default(session)
    variables = session_variables.named(var_list, session)
    if not variables:
        raise Error("var_list is empty, so there is nothing to save.")
    if str(path).lower().endswith((".npz", ".safetensors")):
        raise Error(f"{path} could hold no roles. Give a prefix, or use save_checkpoint_vars.")
    names = [f"{name}:0" for name in variables]
    roles = dict(zip(names, _roles_of(variables.values(), session), strict=True))
    described = [(name, dtype_name(v.dtype), list(v.shape)) for name, v in variables.items()]
    extra = {_ENDING: pickle.dumps([roles, described], protocol=2)}
    return write_values(variables, path, write_state=False, extra_files=extra)


def restore_variables(path: str | os.PathLike[str], session: Session | None = None) -> None:
    """Fill the variables that `save_variables` wrote, creating those that the session lacks."""
    session = session_variables.session_or_default(session)
    with located(path, VARIABLES) as local, Unpacker() as unpacker:
        _restore_variables(locate(unpacker.local(local, VARIABLES)), session)


def _restore_variables(location: Location, session: Session) -> None:
    roles = _stored_roles(location.prefix + _ENDING)
    theirs = session_variables.graph_names(None, session)
    variables = [
        (stored, variable)
        for name, variable in session_variables.all_variables(session)
        if (stored := name if name in roles else theirs.get(id(variable), name)) in roles
    ]
    known = dict(variables)
    session_variables.require_writable(known, None, session, "restore_variables")
    new = [name for name in roles if name not in known]
    scope = get_variable_scope()
    if new and (scope.name or scope.reuse is True):
        raise Error(
            f"Cannot create {listing(new)} inside the variable scope {scope.name!r}. Call "
            "restore_variables outside any."
        )
    with open_reader(location.path) as reader:
        entries = read_matching(known, reader)
        entries += read_matching({k: v for k, v in variables if known[k] is not v}, reader)
        values = {name: as_tensor(reader[name], f"{name} in {reader.path}") for name in new}
    with session.as_default():
        fill(entries)
        for name, value in values.items():
            is_trainable = _TRAINABLE in roles[name]
            known[name] = get_variable(name, None, value.dtype, value, trainable=is_trainable)
            builds.unclaimed.setdefault(session, {})[name] = known[name]
        for name, names in roles.items():
            add_roles(known[name], names)


def _stored_roles(path: str) -> dict[str, list[str]]:
    try:
        with open(path, "rb") as file:
            content = read_pickle(file, path, trust=False)
    except OSError as error:
        raise Error(
            f"Cannot read {path}: {error.strerror}. For a checkpoint that save_variables did not "
            "write, use torchtfutil.restore."
        ) from error
    try:
        collections, described = content
        by_name = {without_output_index(name): roles for name, roles in dict(collections).items()}
        return {name: sorted(_role_names(by_name[name])) for name, _, _ in described}
    except (TypeError, ValueError, KeyError) as error:
        raise Error(f"{path} does not list variables and their roles. Get a fresh copy.") from error
