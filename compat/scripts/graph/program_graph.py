"""`tf.Graph`: a trace that stays open for as long as the program holds it."""

import copy
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx

from torchtfutil.base.names import UniqueNames
from torchtfutil.compat.ir import dtypes, shapes, supervisor
from torchtfutil.compat.ir.blocks import GraphStore
from torchtfutil.compat.ops.neural.collections import DefaultGraph
from torchtfutil.compat.scripts.graph import network_variables
from torchtfutil.compat.scripts.graph.graph_encoding import Encoding
from torchtfutil.compat.scripts.program_names import program
from torchtfutil.compat.trace import Operation, Tensor, Variable, tracer
from torchtfutil.compat.trace.block_builder import BlockBuilder
from torchtfutil.compat.trace.tracer import Trace
from torchtfutil.network.network import Network
from torchtfutil.state.collection_store import GraphKeys
from torchtfutil.state.scopes import ScopeStack


class _Surroundings(threading.local):
    """What `with` blocks change. As in TensorFlow, each thread has its own."""

    after: tuple[fx.Node, ...] = ()
    placement, gradient_depth = "", 0
    may_grow = False  # even if the graph is finalized
    is_importing = False

    def __init__(self, trace: "ProgramTrace", outermost: BlockBuilder, names: UniqueNames) -> None:
        self.block, self.names = outermost, names
        self.scopes = ScopeStack(lambda path: trace.names.take(path))


def _per_thread(name: str) -> Any:
    return property(
        lambda self: getattr(self._surroundings, name),
        lambda self, value: setattr(self._surroundings, name, value),
    )


class ProgramTrace(Trace):
    """Its store has only the shapes of the variables. Its children are the networks in use."""

    is_program = True
    block, after, scopes = _per_thread("block"), _per_thread("after"), _per_thread("scopes")
    placement, gradient_depth = _per_thread("placement"), _per_thread("gradient_depth")
    may_grow, is_importing = _per_thread("may_grow"), _per_thread("is_importing")
    names = _per_thread("names")

    def __init__(self, graph: "Graph") -> None:
        block, names = BlockBuilder(None), UniqueNames()
        self._surroundings = _Surroundings(self, block, names)
        super().__init__(GraphStore(""), device=torch.device("meta"), block=block, names=names)
        self.ledger.graph, self.ledger.variable_names = graph, self.names
        self.tensors: dict[str, Tensor] = {}  # by path, except those inside branches and loops
        self.imports: list[Any] = []  # the graph files that are part of it
        self._networks = weakref.WeakValueDictionary[int, Network]()
        self._paths: dict[GraphStore, tuple[str, ...]] = {self.store: ()}
        self._growing = threading.RLock()

    def require_open(self) -> None:
        if self.ledger.graph.finalized and not self.may_grow:
            raise RuntimeError("Graph is finalized and cannot be modified.")

    def tensor(self, path: str, shape: shapes.Shape, dtype: dtypes.DType, node: fx.Node) -> Tensor:
        self.require_open()
        x = super().tensor(path, shape, dtype, node)
        x.home, x.device = self, self.placement
        if self.block.parent is None and not self.is_importing:
            self.tensors[path] = x
            self.ledger.graph.version += 1
        return x

    def call(self, function: Callable[..., Any], *args: Any, path: str = "") -> fx.Node:
        with self._growing:
            node = super().call(function, *args, path=path)
        node.meta.update(device=self.placement, is_imported=self.is_importing)
        return node

    def node_of(self, x: Tensor) -> fx.Node:
        if x.home not in (None, self):
            raise ValueError(f"{x!r} belongs to another graph.")
        return super().node_of(x)

    def path_to(self, store: GraphStore) -> tuple[str, ...]:
        """A component is a child too, so that each variable has one path."""
        if store not in self._paths:
            if not store.network_name:
                raise ValueError("The variable belongs to another graph.")
            self._paths[store] = (f"{store.network_name} {len(self._paths)}",)
            self.store.add_child(self._paths[store][0], store)
        return self._paths[store]

    def add_network(self, network: Network) -> None:
        """Puts its variables into the collections, without keeping it alive."""
        self._networks[id(network)] = network

    def variables_of_networks(self, key: Any) -> list[Variable]:
        if key not in (GraphKeys.GLOBAL_VARIABLES, GraphKeys.TRAINABLE_VARIABLES):
            return []
        found = (x for each in list(self._networks.values()) for x in network_variables.own(each))
        return [x for x in found if x.trainable or key == GraphKeys.GLOBAL_VARIABLES]

    __eq__, __hash__ = object.__eq__, object.__hash__


def _in_graph(function: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: "Graph", *args: Any, **kwargs: Any) -> Any:
        with self.as_default():
            return function(*args, **kwargs)

    return method


def _entered_in_graph(function: Callable[..., Any]) -> Callable[..., Any]:
    @contextmanager
    def method(self: "Graph", *args: Any, **kwargs: Any) -> Iterator[Any]:
        with self.as_default(), function(*args, **kwargs) as value:
            yield value

    return method


@program("Graph")
class Graph:
    seed: int | None = None
    finalized = building_function = False
    version = 0  # grows with each operation

    def __init__(self) -> None:
        self.trace = ProgramTrace(self)
        #: What has been compiled, by its fetches and feeds. All sessions share it.
        self.runs: dict[Any, Any] = {}
        self.lock = threading.RLock()
        self.count_stream = itertools.count().__next__  # numbers the random ops that have seeds
        #: What each Saver stores, by the name of its restore op.
        self.saved_variables: dict[str, dict[str, Variable]] = {}
        self._encoded: tuple[Any, Any] = None, None

    @contextmanager
    def as_default(self) -> Iterator["Graph"]:
        with tracer.tracing(self.trace):
            yield self

    get_collection = _in_graph(DefaultGraph.get_collection)
    get_collection_ref = _in_graph(DefaultGraph.get_collection_ref)
    get_name_scope = _in_graph(DefaultGraph.get_name_scope)
    unique_name = _in_graph(DefaultGraph().unique_name)
    name_scope = _entered_in_graph(DefaultGraph.name_scope)
    control_dependencies = _entered_in_graph(DefaultGraph.control_dependencies)
    device = _entered_in_graph(DefaultGraph.device)
    colocate_with = _entered_in_graph(DefaultGraph.colocate_with)

    def add_to_collection(self, name: Any, value: Any) -> None:
        self.add_to_collections([name], value)

    def add_to_collections(self, names: Any, value: Any) -> None:
        self.trace.require_open()
        with self.as_default():
            DefaultGraph.add_to_collections(names, value)

    def clear_collection(self, name: Any) -> None:
        self.trace.require_open()
        self.get_collection_ref(name)  # so that no regularizer is still waiting
        del self.trace.ledger.collections[name]

    def get_all_collection_keys(self) -> list[str]:
        usual = GraphKeys.GLOBAL_VARIABLES, GraphKeys.TRAINABLE_VARIABLES
        keys = [*self.trace.ledger.collections, *usual, GraphKeys.REGULARIZATION_LOSSES]
        return [k for k in dict.fromkeys(keys) if isinstance(k, str) and self.get_collection(k)]

    collections = property(get_all_collection_keys)

    def encoded(self) -> Any:
        """The GraphDef, which is kept until the graph grows, and must not be changed."""
        trace = self.trace
        with self.lock, self.as_default(), trace.outermost():
            networks = trace.variables_of_networks(GraphKeys.GLOBAL_VARIABLES)
            if self._encoded[0] != (state := (self.version, [x.name for x in networks])):
                self._encoded = state, Encoding(trace).graph_def
            return self._encoded[1]

    def as_graph_def(self, from_version: Any = None, add_shapes: bool = False) -> Any:
        """Our own nodes always have their shapes."""
        if from_version is not None:
            supervisor.unsupported("as_graph_def with from_version")
        return copy.deepcopy(self.encoded())

    def as_graph_element(self, obj: Any, *args: Any, **options: Any) -> Tensor:
        """From a tensor, an operation, or the name of one."""
        if isinstance(obj, str):
            return self.get_tensor_by_name(obj) if ":" in obj else self.get_operation_by_name(obj)
        if not isinstance(obj, Tensor):
            raise TypeError(f"A {type(obj).__name__} is no tensor or operation.")
        if obj.home not in (None, self.trace):
            raise ValueError(f"{obj!r} is not an element of this graph.")
        return obj

    def get_tensor_by_name(self, name: str) -> Tensor:
        path, colon, index = name.rpartition(":")
        if not (colon and index.isdigit()):
            raise ValueError(f"{name!r} names an operation. A tensor's name is like '{name}:0'.")
        if (found := self.trace.tensors.get(path if index == "0" else name)) is not None:
            return found
        networks = self.trace.variables_of_networks(GraphKeys.GLOBAL_VARIABLES)
        for variable in (*self.trace.ledger.variables.values(), *networks):
            if variable.name == name:
                return variable
        raise KeyError(f"The name {name!r} refers to a tensor that does not exist in the graph.")

    def get_operation_by_name(self, name: str) -> Operation:
        return self.get_tensor_by_name(f"{name}:0").op

    def finalize(self) -> None:
        if not self.finalized:
            self.get_collection(GraphKeys.REGULARIZATION_LOSSES)  # which makes the waiting ones
        self.finalized = True

    def _unsafe_unfinalize(self) -> None:
        self.finalized = False


class _Default:
    graph = Graph()


Trace.default = lambda: _Default.graph.trace


def default_graph() -> Graph:
    trace = tracer.active()
    return (trace and trace.ledger.graph) or _Default.graph


def set_default_graph(graph: Graph) -> None:
    _Default.graph = graph


@program("reset_default_graph")
def reset_default_graph() -> None:
    if default_graph() is not _Default.graph:
        raise AssertionError("tf.reset_default_graph() cannot be used in another graph's block.")
    set_default_graph(Graph())


@program("placeholder")
def placeholder(dtype: Any, shape: Any = None, name: str | None = None) -> Tensor:
    trace = default_graph().trace
    with trace.outermost():
        return trace.input(name or "Placeholder", shapes.as_shape(shape), dtypes.as_dtype(dtype))
