"""The steps of `clone` and `update` that go through every component."""

from typing import TYPE_CHECKING

from torchtfutil.network import variable_copies

if TYPE_CHECKING:
    from torchtfutil.network.network import Network


def renamed(twin: "Network", name: str) -> "Network":
    """Give a deep copy its name, and scopes of its own."""
    for component in twin.components.values():
        renamed(component, component.name)
    twin._attach(name, twin._builder, twin._body, twin._device)
    twin._body.rename(name)
    twin.copy_report = variable_copies.match(twin.vars, twin.vars)
    return twin


def obstacles(network: "Network", fresh: "Network") -> list[str]:
    """Why `network` cannot take on the structure of `fresh` with the tensors that it has."""
    old, new = network._body, fresh._body
    if type(old) is not type(new) or old.components.keys() != new.components.keys():
        return ["other components"]
    held, needed = old.held_vars(), new.own_vars()
    report = variable_copies.match(needed, held)
    problems = variable_copies.misfits(needed, held, "the update", network.name)
    problems += [f"{name} is new" for name in report.missing]
    problems += [
        f"{name} changes its type or whether it is trainable"
        for name in report.copied
        if needed[name].dtype != held[name].dtype
        or new.is_trainable(name) != old.is_trainable(name)
    ]
    for key, part in old.components.items():
        problems += [f"{part.name}/{each}" for each in obstacles(part, new.components[key])]
    return problems


def adopt(network: "Network", fresh: "Network") -> None:
    if fresh is network:
        return
    for key, component in network.components.items():
        adopt(component, fresh.components[key])
    network._body.adopt(fresh._body)
    network._builder = network._builder.updated(fresh._builder)
