"""What a torch module holds besides its variables. docs/format.md describes each kind."""

import copy
import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import nn

from torchtfutil.base import torch_internals
from torchtfutil.base.claims import claim
from torchtfutil.base.errors import Error, listing, warn
from torchtfutil.base.torch_internals import buffer_places, tree_map_only
from torchtfutil.network.body import Body, BuiltNetwork, Variables
from torchtfutil.network.module_modes import set_modes
from torchtfutil.network.network_module import NetworkModule
from torchtfutil.state.variable_store import VariableStore
from torchtfutil.state.variables import assign

#: From each of `KINDS` to names and their values.
ModuleState = dict[str, dict[str, Any]]
#: Torch modules, by the prefix that their variables' names have.
Parts = Mapping[str, nn.Module]
Assignment = tuple[str, torch.Tensor, torch.Tensor]

KINDS = {"entries": object, "tensors": torch.Tensor, "training": bool, "requires_grad": bool}
FLAGS = ("training", "requires_grad")


def is_extra_state(name: str) -> bool:
    """Whether it is torch's key for what `get_extra_state` gives."""
    return name.rpartition("/")[2].rpartition(".")[2] == "_extra_state"


def parts_of(target: BuiltNetwork | nn.Module) -> Parts:
    if isinstance(target, NetworkModule) or not isinstance(target, nn.Module):
        return torch_parts(target._body)
    return {"": target}


def torch_parts(body: Body, components: bool = True) -> Parts:
    """The modules that are written in torch. A traced one holds nothing but variables."""
    parts = {} if body.torch_code is None else {"": body.module}
    for each in body.components.values() if components else ():
        parts |= {f"{each.name}/{k}": module for k, module in torch_parts(each._body).items()}
    return parts


def capture(parts: Parts) -> ModuleState:
    """The modules' state, with live values. A buffer that is not set yet is `None`."""
    state: ModuleState = {kind: {} for kind in KINDS}
    listed = {
        prefix + key: value
        for prefix, module in parts.items()
        for key, value in _state_dict(module).items()
    }
    state["entries"] = {
        k: v for k, v in listed.items() if is_extra_state(k) or not torch.is_tensor(v)
    }
    variables = {_place(v) for k, v in listed.items() if k not in state["entries"]}
    for prefix, layer in _layers(parts):
        state["training"][f"{prefix}training"] = layer.training
        parameters = {prefix + k: v for k, v in _parameters(layer).items()}
        state["requires_grad"] |= {k: v.requires_grad for k, v in parameters.items()}
        if not isinstance(layer, VariableStore):
            held = parameters | {prefix + k: v for k, v in buffer_places(layer).items()}
            state["tensors"] |= {k: v for k, v in held.items() if _place(v) not in variables}
    return state


def has_frozen_parts(module: nn.Module) -> bool:
    trains = all(each.training for each in module.modules())
    return not (trains and all(each.requires_grad for each in module.parameters()))


def resizable(parts: Parts) -> set[str]:
    """The buffers that a load may resize, because their layer has a loader of its own."""
    return {
        prefix + key
        for prefix, layer in _layers(parts)
        if torch_internals.has_own_loader(layer)
        for key in buffer_places(layer)
    }


def of_fixed_size(variables: Variables, parts: Parts) -> Variables:
    growing = resizable(parts)
    return {name: each for name, each in variables.items() if name not in growing}


def refuse_computed(target: BuiltNetwork | nn.Module, names: Sequence[str], writer: str) -> None:
    """Raise if a hook puts one of these into `state_dict` as a copy: a write would be lost."""
    computed = set()
    for prefix, module in parts_of(target).items():
        live = set(map(_place, (*module.parameters(), *module.buffers())))
        computed |= {prefix + k for k, v in _state_dict(module).items() if _place(v) not in live}
    if found := [name for name in names if name in computed]:
        raise Error(
            f"{writer} cannot set {listing(found)}, which the module's state_dict computes afresh. "
            "Remove that hook, or use torchtfutil.restore or copy_vars_from."
        )


def fill(
    parts: Parts, variables: Sequence[Assignment], state: ModuleState, exact: bool = False
) -> None:
    """Assign `variables`, and whatever in `state` has a place. The modules' load hooks run.

    With `exact`, a buffer takes the stored shape and type too.
    """
    to_load = parts if variables or state.get("entries") else {}
    hooked = {prefix: module for prefix, module in to_load.items() if loads_its_own_way(module)}
    if not hooked and not any(state.values()):
        return assign(variables)
    layers = dict(_layers(parts))
    tensors = [x for each in parts.values() for x in (*each.parameters(), *each.buffers())]
    modes, growing = state.get("training", {}), resizable(hooked)
    with claim(writes=[*layers.values(), *tensors]), _undone_on_failure(hooked):
        # Modes come first, because a layer's own `train` may change its weights.
        set_modes((layer, modes.get(f"{prefix}training")) for prefix, layer in layers.items())
        assign(x for x in variables if x[1].shape == x[2].shape or x[0] not in growing)
        for prefix, module in hooked.items():
            _load(module, prefix, variables, state.get("entries", {}))
        for prefix, layer in layers.items():
            for key, held in [*_parameters(layer).items(), *buffer_places(layer).items()]:
                if (value := state.get("tensors", {}).get(prefix + key)) is not None:
                    _put(layer, prefix, key, value, exact)
                wanted = state.get("requires_grad", {}).get(prefix + key)
                if wanted is not None and isinstance(held, nn.Parameter):
                    held.requires_grad_(wanted and (held.is_floating_point() or held.is_complex()))


def _layers(parts: Parts) -> Iterator[tuple[str, nn.Module]]:
    """Each layer with its prefix, parents first. Components are not entered: they are parts."""
    for prefix, module in parts.items():
        own = [("", module)] if isinstance(module, VariableStore) else module.named_modules()
        yield from ((f"{prefix}{name}." if name else prefix, layer) for name, layer in own)


def _parameters(layer: nn.Module) -> dict[str, torch.Tensor]:
    return dict(nn.Module.named_parameters(layer, recurse=False, remove_duplicate=False))


def _place(value: Any) -> Any:
    """A key for a tensor's memory, which `detach` leaves the same."""
    is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
    has_memory = is_dense and not nn.parameter.is_lazy(value) and value.data_ptr()
    return (value.data_ptr(), value.shape) if has_memory else id(value)


def _state_dict(module: nn.Module) -> dict[str, Any]:
    return {} if isinstance(module, VariableStore) else module.state_dict(keep_vars=True)


def loads_its_own_way(module: nn.Module) -> bool:
    """Whether a layer has hooks or methods of its own for its `state_dict`."""
    return not isinstance(module, VariableStore) and torch_internals.has_own_state_dict(module)


def _load(
    module: nn.Module, prefix: str, variables: Sequence[Assignment], entries: Mapping[str, Any]
) -> None:
    """Load through the module's hooks. They expect every key, so the rest keep their values."""
    current = module.state_dict(keep_vars=True)
    by_name = {name: value for name, _, value in variables}
    by_id = {id(variable): value for _, variable, value in variables}  # a tied one has more names
    given = {k: by_name.get(prefix + k, by_id.get(id(v), v)) for k, v in current.items()}
    given |= {k.removeprefix(prefix): v for k, v in entries.items() if k.startswith(prefix)}
    result = _load_state_dict(module, independent_copy(given), current)
    if lost := [key for key in getattr(result, "unexpected_keys", ()) if key not in current]:
        raise KeyError(f"it has no use for {listing(lost)}")


def _load_state_dict(module: nn.Module, values: dict[str, Any], like: dict[str, Any]) -> Any:
    ordered = torch_internals.with_layer_versions(values, like)
    takes_strict = len(inspect.signature(module.load_state_dict).parameters) > 1
    return module.load_state_dict(ordered, **({"strict": False} if takes_strict else {}))


def independent_copy(values: Mapping[str, Any]) -> dict[str, Any]:
    """A deep copy, because in `load_state_dict` a module may keep or change what it is given."""
    return copy.deepcopy(tree_map_only(torch.Tensor, torch.Tensor.detach, dict(values)))


@contextmanager
def _undone_on_failure(hooked: Parts) -> Iterator[None]:
    modes = [(layer, layer.training) for _, layer in _layers(hooked)]
    before = [(each, independent_copy(each.state_dict())) for each in hooked.values()]
    try:
        yield
    except Exception as error:
        if not hooked:
            raise
        set_modes(modes)
        for module, values in before:
            current = module.state_dict(keep_vars=True)
            with suppress(Exception):  # what failed just now may always fail
                _load_state_dict(module, independent_copy(values), current)
            tensors = [
                k for k, v in current.items() if torch.is_tensor(v) and not is_extra_state(k)
            ]
            assign((key, current[key], values[key]) for key in tensors)
        raise Error(
            f"{listing(type(each).__name__ for each in hooked.values())} did not accept the state "
            f"that it was given, and was left as it was ({type(error).__name__}: {error}). Check "
            "that it is built as the module that the state came from."
        ) from error


def _put(layer: nn.Module, prefix: str, key: str, value: torch.Tensor, exact: bool) -> None:
    """Sets a tensor that `state_dict` leaves out: in place if it can, or else by replacing it."""
    held = getattr(layer, key)
    fits = held is not None and (held.shape, held.dtype) == (value.shape, value.dtype)
    if key in _parameters(layer) or (fits and held.is_contiguous() and not held.is_inference()):
        if held.shape == value.shape:
            assign([(prefix + key, held, value)])
    elif exact or held is None or not held.numel() or held.shape == value.shape:
        like = next(layer.parameters(), value) if held is None else held
        dtype = value.dtype if exact or held is None else held.dtype
        buffer_places(layer)[key] = value.detach().to(like.device, dtype, copy=True)
    else:
        warn(
            f"The non-persistent buffer {prefix}{key} is {list(held.shape)}, so it was taken for a "
            f"cache, and did not get the value of shape {list(value.shape)}."
        )
