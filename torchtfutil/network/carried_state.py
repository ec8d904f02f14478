"""What goes from one network to another together with the variables."""

import weakref
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_flatten

from torchtfutil.base.arrays import view_as_numpy
from torchtfutil.network import module_state
from torchtfutil.network.module_state import ModuleState
from torchtfutil.state.session import Session, get_default_session
from torchtfutil.state.variables import assign

if TYPE_CHECKING:
    from torchtfutil.network.network import Network

#: By global name, what `restore_variables` created before the network that needs it was built.
unclaimed: weakref.WeakKeyDictionary[Session, dict[str, torch.Tensor]] = weakref.WeakKeyDictionary()


def take_restored(network: "Network") -> None:
    if restored := unclaimed.get(get_default_session()):
        names, variables = network.var_global_to_local, network.vars
        found = [name for name in names if name in restored]
        assign((name, variables[names[name]], restored[name]) for name in found)
        for name in found:
            del restored[name]


def between(target: "Network", source: "Network", components: bool = True) -> ModuleState:
    """The source's extra state and non-persistent buffers that the target has places for."""
    theirs = module_state.capture(module_state.parts_of(source, components))
    ours = module_state.capture(module_state.parts_of(target, components))
    state = {
        "entries": {k: v for k, v in theirs["entries"].items() if k in ours["entries"]},
        "tensors": {
            k: v
            for k, v in theirs["tensors"].items()
            if v is not None and k in ours["tensors"] and _has_room(ours["tensors"][k], v)
        },
    }
    if not any(state.values()) or are_built_alike(target, source):
        return state
    # What a new build of the source gives again follows from its arguments, and stays behind.
    fresh = module_state.capture(module_state.parts_of(_built_again(source), components))
    return {
        kind: {k: v for k, v in values.items() if not are_equal(v, fresh[kind].get(k))}
        for kind, values in state.items()
    }


def are_built_alike(target: "Network", source: "Network") -> bool:
    """The arguments that made an instance are not known, so it counts as alike."""
    ours, theirs = (getattr(each._builder, "func", None) for each in (target, source))
    if isinstance(theirs, nn.Module):
        return True
    return ours is theirs and are_equal(dict(target.static_kwargs), dict(source.static_kwargs))


def _has_room(held: torch.Tensor | None, value: torch.Tensor) -> bool:
    is_dense = value.layout == torch.strided
    return is_dense and (held is None or not held.numel() or held.shape == value.shape)


def _built_again(network: "Network") -> "Network":
    name, builder, device = network.name, network._builder, network.device
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        body = builder.build(name, network.static_kwargs, device, {})
    twin = type(network).__new__(type(network))
    twin._attach(name, builder, body, device, network.scope)
    return twin


def are_equal(a: Any, b: Any) -> bool:
    (ours, our_form), (theirs, their_form) = tree_flatten(a), tree_flatten(b)
    pairs = zip(map(_comparable, ours), map(_comparable, theirs), strict=True)
    return our_form == their_form and all(x is y or np.array_equal(x, y) for x, y in pairs)


def _comparable(leaf: Any) -> Any:
    return view_as_numpy(leaf) if isinstance(leaf, torch.Tensor) else leaf
