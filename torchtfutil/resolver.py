"""Deciding which kind of builder a `func=` or a stored state describes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torchtfutil import compat
from torchtfutil.compat.source.builder import SourceBuilder
from torchtfutil.compat.source.function import SourceFunction
from torchtfutil.compat.source.locate import find_tf1_function
from torchtfutil.errors import Error
from torchtfutil.importing import import_obj
from torchtfutil.network.body import Builder, Resolver
from torchtfutil.network.torch_builder import TorchBuilder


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
        from torchtfutil.compat.graphs.builder import GraphBuilder  # protobuf is slow to import

        return GraphBuilder(state["tf_graph"])
    return SourceBuilder(SourceFunction.from_state(state, trust, source_path), state)


def restrict_pickle() -> None:
    from torchtfutil.storage import guarded_pickle  # it imports the stand-ins, so only on request

    guarded_pickle.restrict()


Resolver.from_func, Resolver.from_state = from_func, from_state
compat._Storage.restrict_pickle = restrict_pickle
