"""A network as a dict of plain values: the form that pickles and saved files hold."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from torchtfutil.base.arrays import as_tensor, dtype_name
from torchtfutil.base.devices import require_types
from torchtfutil.base.errors import Error, listing, warn
from torchtfutil.network import builds, module_state, variable_copies
from torchtfutil.network.body import Body, Builder, BuiltNetwork, Variables
from torchtfutil.network.module_state import FLAGS, KINDS, ModuleState
from torchtfutil.network.network_module import NetworkModule
from torchtfutil.state.variable_store import FLOAT_TYPES

State = dict[str, Any]
TRACED_FLAGS = "torchtfutil_flags"
FLOAT_TYPE = "torchtfutil_float_type"  # of stored source or a graph; torch code has its tensors'

#: Functions from state to state, applied in order to every network that is unpickled.
network_import_handlers: list[Callable[[State], State]] = []


def apply_import_handlers(state: State) -> State:
    for handler in network_import_handlers:
        state = handler(state)
        if not isinstance(state, dict):
            title = getattr(handler, "__name__", repr(handler))
            raise Error(f"The import handler {title} must return the state, but gave {state!r}.")
    return state


def export_state(network: BuiltNetwork) -> State:
    """The network's state. Its variables are the live tensors, and its components networks."""
    body, other = network._body, _other_state(network.name, network._body)
    float_type = body.float_type() if body.torch_code is None else None
    return {
        **network._builder.state(),
        **({FLOAT_TYPE: dtype_name(float_type)} if float_type else {}),
        **({"module_state": other} if other else {}),
        "name": network.name,
        "static_kwargs": dict(body.static_kwargs),
        "components": dict(body.components),
        "variables": list(body.own_vars().items()),
    }


def traced_flags(network: BuiltNetwork) -> State:
    """What `train`, `eval` and `requires_grad_` have done to stored source or a graph, if anything.

    Only Python's pickles hold this, because `torch.save` of a module must keep it for a child.
    """
    body = network._body
    frozen = [k for k, v in body.own_vars().items() if body.is_trainable(k) and _is_frozen(v)]
    if body.torch_code is not None or (network._mode is None and not frozen):
        return {}
    mode = {} if network._mode is None else {"training": network.training}
    return {TRACED_FLAGS: {**mode, "frozen": frozen}}


def _is_frozen(variable: torch.Tensor) -> bool:
    return variable.is_floating_point() and not variable.requires_grad


def _set_traced_flags(network: BuiltNetwork, flags: State) -> None:
    if "training" in flags:
        network._mode = network.module.training = field(flags, "training", bool)
    frozen = {name for name in field(flags, "frozen", list, optional=True) if isinstance(name, str)}
    for name, variable in network._body.own_vars().items():
        if name in frozen:
            variable.requires_grad_(False)


def _other_state(name: str, body: Body) -> ModuleState:
    """The module's state, without the kinds that are empty or as in a new build."""
    state = module_state.capture(module_state.torch_parts(body, components=False))
    tensors = {k: v for k, v in state["tensors"].items() if v is not None}
    if odd := [k for k, v in tensors.items() if v.layout != torch.strided or v.is_meta]:
        warn(f"Only dense buffers are stored, so {name} must rebuild {listing(odd)}.")
    state["tensors"] = {k: v.detach().cpu() for k, v in tensors.items() if k not in odd}
    for kind in () if body.starts_frozen else FLAGS:
        if all(state[kind].values()):
            del state[kind]
    return {kind: values for kind, values in state.items() if values}


def import_state(
    network: BuiltNetwork, state: State, builder: Builder, device: torch.device
) -> None:
    """Build an empty network and fill it. Every variable must find its stored value."""
    name = field(state, "name", str)
    kwargs = field(state, "static_kwargs", dict)
    components = field(state, "components", dict, optional=True)
    if not all(isinstance(key, str) for key in [*kwargs, *components]):
        raise Error(f"The stored network {name} is damaged: one of its keywords is not text.")
    if not all(hasattr(component, "_body") for component in components.values()):
        raise Error(f"The stored network {name} is damaged: a component is not a network.")
    values, other = stored_variables(state), stored_module_state(state)
    try:
        body = builder.build(name, kwargs, device, components)
    except Error as error:
        error.args = (f"{error} {builder.doubts()}".rstrip(),)
        raise
    builds.attach(network, name, builder, body, device)
    if FLOAT_TYPE in state:
        known = {dtype_name(each): each for each in FLOAT_TYPES}
        if (dtype := known.get(field(state, FLOAT_TYPE, str))) is None:
            raise Error(f"The stored network {name} is damaged: its float type is unknown.")
        require_types(device, [dtype], name)
        body.set_float_type(dtype)

    parts = module_state.torch_parts(body, components=False)
    for key in list(filter(module_state.is_extra_state, values)) if parts else ():
        other["entries"][key] = values.pop(key)  # version 1 stored it among the variables
    expected = body.own_vars()
    for key, component in body.components.items():
        if component is not components.get(key):  # made by the source just now, so still empty
            expected.update({f"{component.name}/{k}": v for k, v in component.vars.items()})
    if parts and expected.keys() != values.keys():
        _allow_for_inner_networks(name, body.module, expected, values)
    problems = variable_copies.match(expected, values).leftovers("the source", "the file")
    if wrong := variable_copies.misfits(
        module_state.of_fixed_size(expected, parts), values, "the source", "the file"
    ):
        problems.append(listing(wrong))
    if problems:
        advice = builder.doubts() or (
            "If the source or its arguments were changed after training, put them right with a "
            "function in network_import_handlers."
        )
        raise Error(
            f"The stored variables of {name} do not fit its source: {'; '.join(problems)}. {advice}"
        )
    wanted = module_state.capture(parts)["entries"]
    entries = variable_copies.match(wanted, other["entries"])
    if entries.unused and not any(map(module_state.loads_its_own_way, parts.values())):
        raise Error(
            f"{name} has no place for its stored {listing(entries.unused)}. Give its class back "
            "the set_extra_state that it had."
        )
    require_types(device, (x.dtype for x in values.values() if parts), name)
    for key, variable in expected.items() if parts else ():
        if variable.is_floating_point() and values[key].is_floating_point():
            variable.data = variable.data.to(values[key].dtype)  # as after `module.double()`
    module_state.fill(parts, [(k, v, values[k]) for k, v in expected.items()], other, exact=True)
    variable_copies.warn_of_missing(entries, name, "The file")
    _set_traced_flags(network, field(state, TRACED_FLAGS, dict, optional=True))


def _allow_for_inner_networks(
    name: str, module: nn.Module, expected: Variables, values: Variables
) -> None:
    """For a file from the time when a network in a module's attribute was not its child.

    It has that network's variables only if the module held them under another name too.
    """
    aliases = {id(v): k for k, v in module.state_dict(keep_vars=True).items() if k in values}
    for path, inner in module.named_modules():
        keys = [key for key in expected if key.startswith(f"{path}.module.")]
        if not isinstance(inner, NetworkModule) or not values.keys().isdisjoint(keys):
            continue
        if stored := {k: aliases[id(expected[k])] for k in keys if id(expected[k]) in aliases}:
            values.update({key: values.pop(alias) for key, alias in stored.items()})
        elif keys:
            warn(f"The file lacks the network {path} of {name}, which is as its class made it.")
            for key in keys:
                del expected[key]


def stored_module_state(state: State) -> ModuleState:
    """With every kind, empty if the state has none."""
    stored = field(state, "module_state", dict, optional=True) if "torch_builder" in state else {}
    found = {kind: dict(field(stored, kind, dict, optional=True)) for kind in KINDS}
    for kind, values in found.items():
        if not all(isinstance(k, str) and isinstance(v, KINDS[kind]) for k, v in values.items()):
            raise Error(f"A stored network is damaged: its {kind!r} has a value of another type.")
    return found


def stored_variables(state: State) -> dict[str, torch.Tensor]:
    """A state's own variables by name."""
    entries = field(state, "variables", list | tuple | dict)
    values = {}
    for entry in entries.items() if isinstance(entries, dict) else entries:
        if not (isinstance(entry, list | tuple) and len(entry) == 2 and isinstance(entry[0], str)):
            raise Error("A stored network is damaged: its variables are not (name, value) pairs.")
        if entry[0] in values:
            raise Error(f"A stored network is damaged: it has two values for {entry[0]}.")
        values[entry[0]] = as_tensor(entry[1], f"The stored variable {entry[0]}")
    return values


def field(state: Mapping[str, Any], key: str, kind: Any, optional: bool = False) -> Any:
    """An `optional` entry that is absent reads as an empty `kind`."""
    if optional and key not in state:
        return kind()
    if not isinstance(state.get(key), kind):
        found = f"of type {type(state[key]).__name__}" if key in state else "missing"
        raise Error(f"A stored network is damaged: its entry {key!r} is {found}. Get a fresh copy.")
    return state[key]
