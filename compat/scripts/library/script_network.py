"""`Network` as TensorFlow 1 scripts see it: the same network, as a part of their graph."""

import copy
import copyreg
import functools
import inspect
import weakref
from pathlib import Path
from typing import Any

import torch

from torchtfutil.base.easydict import EasyDict
from torchtfutil.base.structures import leaves, map_leaves
from torchtfutil.compat.runtime.traced_module import TracedModule
from torchtfutil.compat.scripts.graph import network_variables
from torchtfutil.compat.scripts.graph.entry_points import entry_point
from torchtfutil.compat.scripts.graph.program_graph import default_graph
from torchtfutil.compat.source.components import Component
from torchtfutil.compat.trace import Variable
from torchtfutil.network import network as core
from torchtfutil.network import stored_state
from torchtfutil.storage import resolver, stored_file

_HOLD_VARIABLES = ("vars", "own_vars", "trainables", "find_var", "list_layers")


class Unpickling:
    """What `install` was told about the source in pickles."""

    trust = False
    source_path: Path | None = None


class Network(core.Network):
    """Passes every attribute on to `_core`, so the library's own code meets only torch tensors."""

    __module__ = "dnnlib.tflib.network"  # as scripts pickle it

    def __new__(cls, *args: Any, **kwargs: Any) -> "Network":
        return object.__new__(cls)  # only the core counts as a live network

    def __init__(self, name: str | None = None, func: Any = None, **static_kwargs: Any) -> None:
        _bind(self, core.Network(name, func, **static_kwargs))

    def __getattribute__(self, name: str) -> Any:
        own = object.__getattribute__(self, "__dict__")
        if name.startswith("__") or name == "_core" or "_core" not in own:
            return object.__getattribute__(self, name)
        if name == "get_output_for":
            return self.__call__
        value = getattr(own["_core"], name)
        if name.startswith("_"):
            return value
        if name == "components":
            own["_parts"] = EasyDict(for_script(value))  # held, so that they keep their identity
            return EasyDict(own["_parts"])

        def shown(result: Any) -> Any:
            if name in _HOLD_VARIABLES:
                return _with_variables(result, own["_core"])
            return for_script(result) if isinstance(result, core.Network) else result

        if not inspect.ismethod(value):
            return shown(value)

        @functools.wraps(value)
        def method(*args: Any, **kwargs: Any) -> Any:
            return shown(value(*map(_plain, args), **{k: _plain(v) for k, v in kwargs.items()}))

        return method

    def __call__(self, *in_expr: Any, **kwargs: Any) -> Any:
        """Adds the network to the graph, unless it is given a torch tensor."""
        network = _plain(self)
        is_eager = any(map(torch.is_tensor, leaves([in_expr, kwargs])))
        if is_eager or not isinstance(network.module, TracedModule):
            return network.get_output_for(*in_expr, **kwargs)
        return entry_point(Component(network.module).get_output_for)(*in_expr, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(_plain(self), name, value)

    def __getstate__(self) -> stored_state.State:
        return {**_plain(self).__getstate__(), "components": dict(self.components)}

    def __setstate__(self, stored: stored_state.State) -> None:
        if isinstance(parts := stored.get("components"), dict):
            stored = {**stored, "components": {key: _plain(part) for key, part in parts.items()}}
        stored = stored_state.apply_import_handlers(stored)
        _bind(self, resolver.build_network(stored, None, Unpickling.trust, Unpickling.source_path))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return copyreg.__newobj__, (Network,), self.__getstate__()  # type: ignore[attr-defined]

    def __deepcopy__(self, memo: dict[int, Any]) -> "Network":
        return for_script(copy.deepcopy(_plain(self), memo))


#: The networks that scripts hold, oldest first, by the id of their core.
held: weakref.WeakValueDictionary[int, Network] = weakref.WeakValueDictionary()


def for_script(content: Any) -> Any:
    """`content`, with each network in its tuples, lists and dicts as a script sees it."""
    if isinstance(content, core.Network) and not isinstance(content, Network):
        return held.get(id(content)) or _bind(Network.__new__(Network), content)
    return stored_file.replace_items(content, for_script)


def _bind(shown: Network, network: core.Network) -> Network:
    vars(shown).update(_parts=for_script(network.components), _core=network)
    held[id(network)] = shown
    default_graph().trace.add_network(network)
    return shown


def _plain(value: Any) -> Any:
    if isinstance(value, Network):
        return vars(value)["_core"]
    return value.store.variable(value.local_name) if isinstance(value, Variable) else value


def _with_variables(result: Any, network: core.Network) -> Any:
    found = {id(_plain(each)): each for each in network_variables.with_components(network)}
    return map_leaves(lambda x: found.get(id(x), x), result)
