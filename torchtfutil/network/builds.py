"""Building a network, and building it again for `clone`, `convert` and `update`."""

import copy
import weakref
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypeVar

import torch

from torchtfutil.base import keywords, modes
from torchtfutil.base.errors import Error, listing
from torchtfutil.base.keywords import CUSTOMARY_STATIC_ARGUMENTS
from torchtfutil.base.process_group import same_draws_on_every_rank
from torchtfutil.base.torch_internals import set_child
from torchtfutil.network import carried_state, module_state, variable_copies
from torchtfutil.network.body import Body, Builder, BuiltNetwork, Resolver, Variables
from torchtfutil.network.module_modes import copy_modes
from torchtfutil.state.session import Session, checked_device, get_default_session
from torchtfutil.state.variables import assign

Net = TypeVar("Net", bound=BuiltNetwork)

#: By global name, what `restore_variables` created before the network that needs it was built.
unclaimed: weakref.WeakKeyDictionary[Session, Variables] = weakref.WeakKeyDictionary()
_live: weakref.WeakSet[Any] = weakref.WeakSet()


def register(network: BuiltNetwork) -> None:
    """Called for every new network, before it has a body."""
    _live.add(network)
    get_default_session()._collections.add_network(network)


def live_networks() -> list[Any]:
    """Those of all sessions, so that an optimizer can find the networks of its variables."""
    return [network for network in _live if hasattr(network, "_body")]


def attach(
    network: BuiltNetwork, name: str, builder: Builder, body: Body, device: torch.device
) -> None:
    """Set all fields of a network."""
    if not isinstance(name, str):
        raise Error(f"A network's name comes first and must be text, not {name!r}.")
    network.name = name
    network.scope = get_default_session()._network_scopes.take(name.replace("/", "_"))
    network.copy_report, network._exact_averages = None, {}
    network._builder, network._body, network._device = builder, body, device
    set_child(network, "module", body.module)


def build(network: BuiltNetwork, name: str | None, func: Any, kwargs: dict[str, Any]) -> None:
    builder = Resolver.from_func(_one_function(func, kwargs), kwargs, None)
    name = builder.func_name if name is None else name
    device = checked_device(None)
    with same_draws_on_every_rank(str(name), device):
        attach(network, name, builder, builder.build(name, kwargs, device, {}), device)
        if not network._body.initialized:
            network.reset_vars()
    if restored := unclaimed.get(get_default_session()):
        names, variables = network.var_global_to_local, network.vars
        found = [each for each in names if each in restored]
        assign((each, variables[names[each]], restored[each]) for each in found)
        for each in found:
            del restored[each]
    _warn_of_unread(name, network._body, [k for k in kwargs if k not in CUSTOMARY_STATIC_ARGUMENTS])


def clone(old: Net, name: str | None, kwargs: Any, func: Any, strict: bool) -> Net:
    name, static = old.name if name is None else name, _new_kwargs(old._body, kwargs)
    if func is not None:
        builder = Resolver.from_func(func, static, old._builder)
        return _rebuilt(old, name, builder, static, strict)
    if kwargs is None:  # an exact copy, with whatever was changed since the network was built
        with suppress(RuntimeError, TypeError):  # some modules cannot be deep-copied
            return _renamed(copy.deepcopy(old), name)
    with old._body.turn(writes=False):
        return _rebuilt(old, name, old._builder.variant(static), static, strict)


def convert(old: Net, name: str | None, func: Any, kwargs: dict[str, Any]) -> Net:
    func = _one_function(func, kwargs)
    if func is None and (func := kwargs.pop("new_func_name", name)) is not None:  # dnnlib's form
        name = kwargs.pop("new_name", None)
        return old.clone_and_update(name, {**old._body.static_kwargs, **kwargs}, func)
    builder = Resolver.from_func(func, kwargs, old._builder)
    return _rebuilt(old, builder.func_name if name is None else name, builder, kwargs, False)


def update(network: BuiltNetwork, kwargs: Mapping[str, Any] | None) -> None:
    name, body = network.name, network._body
    static = _new_kwargs(body, kwargs)
    builder = network._builder.variant(static)
    components = dict(body.components) if kwargs is None else {}
    fresh = builder.build(name, static, network.device, components)
    _convert_like(fresh, body)
    if problems := _obstacles(name, body, fresh):
        raise Error(
            f"These arguments need other variables than {name} has ({listing(problems, 4)}), so it "
            "was left as it is. Use clone_and_update to build a network with new variables."
        )
    _warn_of_unread(name, fresh, _changed(body, static))
    with body.turn(writes=True):
        before, other = network.vars, carried_state.between(fresh, network)
        _adopt(network, builder, fresh)
        # A `state_dict` hook computes new tensors each time, so those values must be loaded again.
        computed = [(k, v, before[k]) for k, v in network.vars.items() if before.get(k, v) is not v]
        module_state.fill(module_state.torch_parts(body), computed, other)


def _one_function(func: Any, static_kwargs: dict[str, Any]) -> Any:
    """`func` or `func_name`. Both is an error, or a stored `func` could choose what we import."""
    if func is not None and "func_name" in static_kwargs:
        raise Error(f"Give func or func_name, not both: got func={func!r:.80}.")
    return static_kwargs.pop("func_name", func)


def _new_kwargs(body: Body, kwargs: Mapping[str, Any] | None) -> dict[str, Any]:
    if not isinstance(kwargs, Mapping | None):
        raise Error(f"kwargs must be a dict of static arguments, not {kwargs!r}.")
    return dict(body.static_kwargs if kwargs is None else kwargs)


def _changed(body: Body, kwargs: Mapping[str, Any]) -> list[str]:
    """The arguments that the user has just given. A warning about stored ones would not help."""
    old = body.static_kwargs
    return [name for name, value in kwargs.items() if name not in old or old[name] is not value]


def _warn_of_unread(name: str, body: Body, given: list[str]) -> None:
    if not modes.probing.get():  # a component is handed its parent's arguments
        unread = body.unread_static_arguments(given)
        keywords.warn_of_unread(given, unread, name, body.known_arguments)


def built_like(old: Net, name: str, builder: Builder, kwargs: dict[str, Any]) -> Net:
    """On the device and in the type of `old`. Its variables may have no values yet."""
    with same_draws_on_every_rank(name, old.device):
        new = old._wrap(name, builder, builder.build(name, kwargs, old.device, {}), old.device)
    _convert_like(new._body, old._body)
    return new


def _rebuilt(old: Net, name: str, builder: Builder, kwargs: dict[str, Any], strict: bool) -> Net:
    new: Any = built_like(old, name, builder, kwargs)
    if not new._body.initialized and not new.vars.keys() <= old.vars.keys():
        new.reset_vars()
    _warn_of_unread(name, new._body, _changed(old._body, kwargs))
    new.copy_vars_from(old, strict=strict)
    with old._body.turn(writes=False):
        copy_modes(new.module, old.module)
    if old._mode is not None:  # `old` may be out of training only because it is frozen
        new.training, new.module.training = old._mode, old.training
    return new


def _convert_like(new: Body, old: Body) -> None:
    for key in new.components.keys() & old.components.keys():
        _convert_like(new.components[key]._body, old.components[key]._body)
    if dtype := old.float_type():
        new.set_float_type(dtype)


def _renamed(twin: Net, name: str) -> Net:
    """Give a deep copy its name, and scopes of its own."""
    for component in twin._body.components.values():
        _renamed(component, component.name)
    attach(twin, name, twin._builder, twin._body, twin._device)
    twin._body.rename(name)
    twin.copy_report = variable_copies.match(twin.vars, twin.vars)
    return twin


def _obstacles(name: str, old: Body, new: Body) -> list[str]:
    """Why `old` cannot take on the structure of `new` with the tensors that it has."""
    if type(old) is not type(new) or old.components.keys() != new.components.keys():
        return ["other components"]
    held, needed = old.held_vars(), new.own_vars()
    report = variable_copies.match(needed, held)
    problems = variable_copies.misfits(needed, held, "the update", name)
    problems += [f"{key} is new" for key in report.missing]
    problems += [
        f"{key} changes its type or whether it is trainable"
        for key in report.copied
        if needed[key].dtype != held[key].dtype or new.is_trainable(key) != old.is_trainable(key)
    ]
    for key, part in old.components.items():
        inner = _obstacles(part.name, part._body, new.components[key]._body)
        problems += [f"{part.name}/{each}" for each in inner]
    return problems


def _adopt(network: BuiltNetwork, builder: Builder, fresh: Body) -> None:
    if fresh is network._body:  # a component that was handed to the new build
        return
    for key, component in network._body.components.items():
        _adopt(component, fresh.components[key]._builder, fresh.components[key]._body)
    network._body.adopt(fresh)
    set_child(network, "module", network._body.module)
    network._builder = network._builder.updated(builder)
