"""Deciding which kind of builder a `func=` or a stored state describes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torchtfutil.base.dotted_names import import_obj
from torchtfutil.base.errors import Error
from torchtfutil.compat.source.function_lookup import find_tf1_function
from torchtfutil.compat.source.source_builder import SourceBuilder
from torchtfutil.compat.source.source_function import SourceFunction
from torchtfutil.network import stored_state
from torchtfutil.network.body import Builder, Resolver
from torchtfutil.network.network import Network
from torchtfutil.network.torch_builder import TorchBuilder
from torchtfutil.state.session import checked_device


def from_func(func: Any, static_kwargs: dict[str, Any], previous: Builder | None) -> Builder:
    if (function := find_tf1_function(func)) is not None:
        function.take_input_count(static_kwargs)
        if not function.input_names and isinstance(previous, SourceBuilder):
            function.count_inputs(len(previous.function.input_names))
        return SourceBuilder(function)
    target = import_obj(func) if isinstance(func, str) else func
    if not callable(target):
        raise Error(
            "func must be an nn.Module class, factory or instance, a build function, or the "
            f"dotted name of one; got {func!r}."
        )
    return TorchBuilder.from_kwargs(target, static_kwargs, previous)


def from_state(
    state: Mapping[str, Any], trust: bool = False, source_path: Path | None = None
) -> Builder:
    if isinstance(state.get("torch_builder"), TorchBuilder):
        return state["torch_builder"]
    if isinstance(state.get("tf_graph"), bytes):
        from torchtfutil.compat.graphs.graph_builder import GraphBuilder  # slow to import

        return GraphBuilder(state["tf_graph"])
    return SourceBuilder(SourceFunction.from_state(state, trust, source_path), state)


def build_network(
    state: dict[str, Any], device: Any, trust: bool = False, source_path: Path | None = None
) -> Network:
    """The network that a stored state describes. `device=None` is the session's."""
    network, builder = Network.__new__(Network), from_state(state, trust, source_path)
    stored_state.import_state(network, state, builder, checked_device(device))
    return network


Resolver.from_func, Resolver.from_state = from_func, from_state
