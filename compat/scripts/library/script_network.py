"""`Network` as TensorFlow 1 programs see it: the same network, as a part of their graph."""

import copy
import copyreg
import functools
import inspect
import sys
import weakref
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch

from torchtfutil.base.arrays import for_torch
from torchtfutil.base.easydict import EasyDict
from torchtfutil.base.errors import suggestion
from torchtfutil.base.structures import leaves, map_leaves
from torchtfutil.compat.ir import supervisor
from torchtfutil.compat.runtime.traced_module import TracedModule
from torchtfutil.compat.scripts.graph import network_variables
from torchtfutil.compat.scripts.graph.entry_points import entry_point
from torchtfutil.compat.scripts.graph.program_graph import default_graph
from torchtfutil.compat.scripts.graph.program_session import chosen_session
from torchtfutil.compat.scripts.library import (
    fork_files,
    fork_networks,
    generations,
    live_modules,
    network_parts,
)
from torchtfutil.compat.source.function_lookup import find_tf1_function
from torchtfutil.compat.source.source_builder import SourceBuilder
from torchtfutil.compat.trace import Tensor
from torchtfutil.network import network as core
from torchtfutil.network import stored_state
from torchtfutil.state import variables
from torchtfutil.storage import resolver, stored_file

# The originals lack these, so a fork's method of such a name is another thing.
_ONLY_OURS = {"freeze", "unfreeze", "use_passes", "get_activations", "training"} | {
    name for name in dir(torch.nn.Module) if not name.startswith("_")
}
_TABLES = ("vars", "own_vars", "trainables")


class Unpickling:
    """What `install` was told about the source in pickles."""

    trust = False
    source_path: Path | None = None


class NetworkMet(BaseException):
    """Stops Python's pickler, which cannot write what the original libraries read."""


stops_pickler = ContextVar("a network stops the pickler", default=False)


class Network(core.Network):
    """What this class does not define is passed on to `_core`.

    torchtfutil's own code gets everything from there, so that it meets only torch tensors.
    """

    __module__ = fork_files.NETWORK
    _core: core.Network

    def __new__(cls, *args: Any, **kwargs: Any) -> "Network":
        return object.__new__(cls)  # only the core counts as a live network

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        """Takes `name`, `func` or `func_name`, and the static arguments."""
        kwargs |= fork_networks.by_name("__init__", ("name", "func"), args)
        added, name = fork_networks.take_added("__init__", kwargs), kwargs.pop("name", None)
        func = kwargs.pop("func", None) or kwargs.pop("func_name", None)
        with live_modules.in_use():
            if function := find_tf1_function(func):
                function.version = generations.own().version or function.version
            _bind(self, core.Network(name, function or func, **kwargs), "__init__", added)

    def __getattribute__(self, name: str) -> Any:
        own = object.__getattribute__(self, "__dict__")
        if name in own and name in _ONLY_OURS:  # ahead of a property of that name
            return own[name]
        if name.startswith("__") or name in own or "_core" not in own:
            return object.__getattribute__(self, name)
        network, caller = own["_core"], str(sys._getframe(1).f_globals.get("__name__"))
        if caller.startswith("torchtfutil.") and not caller.startswith(
            "torchtfutil.compat.scripts"
        ):
            return getattr(network, name)
        classes = type(self).__mro__
        if any(name in vars(each) for each in classes[: classes.index(core.Network)]):
            return object.__getattribute__(self, name)
        if name in _ONLY_OURS or not hasattr(network, name):
            file = fork_files.network_file()
            if file and (added := file.method("Network", name)) is not None:
                return added.__get__(self, type(self))
        value = getattr(network, name)
        return _forwarded(value) if inspect.ismethod(value) and name[0] != "_" else value

    def __setattr__(self, name: str, value: Any) -> None:
        own = vars(self)
        # A program's own `forward` or `training` must not replace the module's. torch sets flags.
        if "_core" not in own or (name in _ONLY_OURS and not isinstance(value, bool)):
            own[name] = value
        elif name in _TABLES:
            own["_tables"][name] = value
        else:
            object.__setattr__(own["_core"], name, value)  # never a child module

    # Variables

    @property
    def components(self) -> EasyDict:
        vars(self)["_parts"] = parts = for_script(self._core.components)
        return EasyDict(parts)

    def _shown(self, result: Any) -> Any:
        found = {id(_plain(x)): x for x in network_variables.with_components(self._core)}
        return map_leaves(lambda x: found.get(id(x), x), result)

    def _table(self, name: str) -> Any:
        """Programs freeze layers by changing `trainables`. The latest library hands out copies."""
        tables = self.__dict__["_tables"]
        if name not in tables:
            tables[name] = OrderedDict(self._shown(getattr(self._core, name)))
        return tables[name].copy() if self.__dict__["_generation"] == 5 else tables[name]

    vars = property(lambda self: self._table("vars"))
    own_vars = property(lambda self: self._table("own_vars"))
    trainables = trainable_vars = property(lambda self: self._table("trainables"))

    def copy_trainables_from(self, src_net: Any, **options: Any) -> Any:
        if all(
            list(x.trainables) == list(_plain(x).trainables) for x in (self, for_script(src_net))
        ):
            return self._core.copy_trainables_from(_plain(src_net), **options)
        names = [name for name in self.trainables if name in src_net.trainables]
        return variables.assign((x, _plain(self.vars[x]), _plain(src_net.vars[x])) for x in names)

    def update(self, kwargs: Any = None) -> None:
        self._core.update(kwargs)
        self.__dict__["_tables"].clear()

    def set_var(self, var_or_localname: Any, new_value: Any) -> None:
        value = chosen_session().run(new_value) if isinstance(new_value, Tensor) else new_value
        self._core.set_var(_plain(var_or_localname), value)

    def find_var(self, var_or_local_name: Any) -> Any:
        if not isinstance(var_or_local_name, str):
            return var_or_local_name
        if (found := self.vars.get(var_or_local_name)) is not None:
            return found
        found = self._core.find_var(var_or_local_name)
        if found is None and generations.own().library != fork_files.TFUTIL:
            hint = suggestion(var_or_local_name, self._core.vars)
            raise KeyError(f"{self.name} has no variable {var_or_local_name!r}.{hint}")
        return self._shown(found)

    # In the graph

    def get_output_for(self, *in_expr: Any, **kwargs: Any) -> Any:
        """Adds the network to the graph, unless it is given a torch tensor."""
        in_expr = fork_networks.fitted(self, "get_output_for", in_expr)
        network, given = self._core, leaves([in_expr, kwargs])
        is_traced = isinstance(network.module, TracedModule)
        if any(isinstance(each, Tensor) for each in given):
            if not is_traced:
                supervisor.unsupported(f"a network in torch ({self.name}) on a graph's tensors")
        elif not is_traced or any(map(torch.is_tensor, given)):
            return network.get_output_for(*in_expr, **kwargs)
        return network_parts.call(network.module, *in_expr, **kwargs)

    __call__ = get_output_for

    def _template(self) -> network_parts.Template | None:
        own, module = self.__dict__, self._core.module
        if "_added" not in own and isinstance(module, TracedModule):
            own["_added"] = network_parts.add_template(own["_graph"], module, self.scope)
        return own.get("_added")

    @property
    def input_templates(self) -> list[Any]:
        return [*(added.inputs if (added := self._template()) else self._core.input_templates)]

    @property
    def output_templates(self) -> list[Any]:
        return [*(added.outputs if (added := self._template()) else self._core.output_templates)]

    def list_layers(self) -> list[Any]:
        self._template()
        known, tensors = self.vars, self.__dict__["_graph"].trace.tensors
        return [
            (name, tensors.get(f"{self.scope}/{y.name}", known.get(y.name, y)), self._shown(held))
            for name, y, held in self._core.list_layers()
        ]

    def list_ops(self) -> list[Any]:
        self._template()
        prefix, operations = f"{self.scope}/", self.__dict__["_graph"].get_operations()
        inside = [each for each in operations if each.name.startswith(prefix)]
        return [each for each in inside if not each.name.startswith(f"{prefix}_")]

    def setup_as_moving_average_of(
        self, src_net: Any, beta: Any = 0.99, beta_nontrainable: Any = 0.0
    ) -> Any:
        """An operation, unless the network or a beta is torch's."""
        betas, network = (beta, beta_nontrainable), self._core
        is_eager = any(callable(each) or torch.is_tensor(each) for each in betas)
        if is_eager or not isinstance(network.module, TracedModule):
            return network.setup_as_moving_average_of(_plain(src_net), *betas)
        return network_parts.moving_average(
            network, _plain(src_net), frozenset(self.trainables), *betas
        )

    def run(self, *in_arrays: Any, **kwargs: Any) -> Any:
        for key in ("input_transform", "output_transform"):
            if isinstance(transform := kwargs.get(key), Mapping):
                kwargs[key] = {**transform, "func": _on_torch(transform.get("func"))}
        if tensors := {k: v for k, v in kwargs.items() if isinstance(v, Tensor)}:
            kwargs |= chosen_session().run(tensors)
        arrays: Sequence[Any] = fork_networks.fitted(self, "run", in_arrays)
        if isinstance(module := self._core.module, TracedModule):
            arrays = network_parts.without_unused(module, arrays)
        return self._core.run(*arrays, **{"per_row": (), **kwargs})  # the originals cut no keyword

    def clone(self, /, *args: Any, **kwargs: Any) -> "Network":
        kwargs |= fork_networks.by_name("clone", ["name"], args)
        added = fork_networks.take_added("clone", kwargs) | {"self": self}
        twin = self._core.clone(kwargs.pop("name", None), **kwargs)
        return _bind(Network.__new__(Network), twin, "clone", added)

    # The private members of the originals that the methods of forks use

    _build_func = property(lambda self: self._core._builder.function)
    _build_func_name = property(lambda self: self._build_func.name)
    _build_module_src = property(lambda self: self._build_func.module.text)
    _run_cache = property(lambda self: self.__dict__.setdefault("_cache", {}))
    _get_vars, _get_own_vars, _get_trainables = vars.fget, own_vars.fget, trainables.fget
    _get_components = components.fget  # type: ignore[attr-defined]

    def _init_fields(self, *args: Any, **fields: Any) -> None:
        if args or "_core" in self.__dict__:
            supervisor.unsupported("a method of its own that builds a Network again in place")
        self.__dict__.update({k if k[0] != "b" else f"_{k}": v for k, v in fields.items()})
        if fields:  # the latest library builds when it first needs to
            self._init_graph()

    def _init_graph(self) -> None:
        fields = dict(self.__dict__)
        if "_core" in fields or "_build_func" not in fields:
            supervisor.unsupported("a method of its own that builds a Network again in place")
        self.__dict__.clear()
        _bind(self, core.Network(fields["name"], fields["_build_func"], **fields["static_kwargs"]))

    # Pickling

    def __getstate__(self) -> stored_state.State:
        return {**self._core.__getstate__(), "components": dict(self.components)}

    def __setstate__(self, stored: stored_state.State) -> None:
        if isinstance(parts := stored.get("components"), dict):
            stored = {**stored, "components": {key: _plain(part) for key, part in parts.items()}}
        stored = stored_state.apply_import_handlers(stored)
        with live_modules.in_use():
            network = resolver.build_network(stored, None, Unpickling.trust, Unpickling.source_path)
        _bind(self, network)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if stops_pickler.get() and isinstance(self._core._builder, SourceBuilder):
            raise NetworkMet
        return copyreg.__newobj__, (Network,), self.__getstate__()  # type: ignore[attr-defined]

    def __deepcopy__(self, memo: dict[int, Any]) -> "Network":
        return for_script(copy.deepcopy(self._core, memo))


#: The networks that programs hold, oldest first, by the id of their core.
held: weakref.WeakValueDictionary[int, Network] = weakref.WeakValueDictionary()


def for_script(content: Any) -> Any:
    """`content`, with each network in its tuples, lists and dicts as a program sees it."""
    if isinstance(content, core.Network) and not isinstance(content, Network):
        return held.get(id(content)) or _bind(Network.__new__(Network), content)
    return stored_file.replace_items(content, for_script)


def _bind(
    shown: Network, network: core.Network, method: str = "", arguments: Any = None
) -> Network:
    """It holds its components and variables, so that they keep their identity."""
    graph, own = default_graph(), network_variables.own(network)
    for each in own:
        each.device = graph.trace.placement
    graph.trace.add_network(network)
    parts, version = for_script(network.components), generations.own().version
    vars(shown).update(_core=network, _graph=graph, _parts=parts, _variables=own)
    vars(shown).update(_tables={}, _generation=version)
    held[id(network)] = shown
    fork_networks.complete(shown, network, method, arguments or {})
    return shown


def _plain(value: Any) -> Any:
    if isinstance(value, Network):
        return vars(value)["_core"]
    return for_torch(value)


def _forwarded(method: Any) -> Any:
    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        with live_modules.in_use():
            result = method(*map(_plain, args), **{k: _plain(v) for k, v in kwargs.items()})
        return for_script(result) if isinstance(result, core.Network) else result

    return call


def _on_torch(function: Any) -> Any:
    """A transform is traced as a whole, unless it is written in torch."""
    if not inspect.isfunction(function) or "torch" in inspect.unwrap(function).__globals__:
        return function

    @functools.wraps(function)
    def transform(*args: Any, **kwargs: Any) -> Any:
        try:
            return entry_point(function)(*args, **kwargs)
        except (AttributeError, TypeError):  # it uses torch's methods without importing torch
            return function(*args, **kwargs)

    return transform
