"""`tf.Graph`: a trace that stays open for as long as the program holds it."""

import copy
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from types import MappingProxyType
from typing import Any

import torch
from torch import fx

from torchtfutil.base.errors import suggestion
from torchtfutil.base.names import UniqueNames
from torchtfutil.compat.graphs.nodes import WITHOUT_RESULTS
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
    lift = None
    may_grow = False  # even if the graph is finalized
    is_hidden = is_importing = False
    overrides: Mapping[str, str] = MappingProxyType({})  # the gradient's name, by type of op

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
    names, is_hidden = _per_thread("names"), _per_thread("is_hidden")
    overrides, lift = _per_thread("overrides"), _per_thread("lift")

    def __init__(self, graph: "Graph") -> None:
        block, names = BlockBuilder(None), UniqueNames()
        self._surroundings = _Surroundings(self, block, names)
        super().__init__(GraphStore(""), device=torch.device("meta"), block=block, names=names)
        self.ledger.graph, self.ledger.variable_names = graph, self.names
        self.tensors: dict[str, Tensor] = {}  # by path, except those inside branches and loops
        self.named: dict[fx.Node, Tensor] = {}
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
        self._list(x, path, node.meta.get("op", ""))
        return x

    def hidden(self) -> AbstractContextManager[None]:
        """The tensors of this block are steps of one op. They take no names, and are not listed."""
        return self.changed(names=UniqueNames(), is_hidden=True)

    def name_results(self, results: Sequence[Any], path: str, kind: str) -> None:
        """Makes hidden tensors the results of an op of this type."""
        op = results[0].op
        op.name, op.type = path, kind
        op.results = results = [op.result] if results[0] is op else list(results)
        for index, x in enumerate(results):
            x.name, x.op = f"{path}:{index}", op
            if x.node is not None:
                x.node.meta.update(path=path, type=kind)
            self._list(x, x.name.removesuffix(":0"), kind)

    def _list(self, x: Tensor, path: str, kind: str) -> None:
        if self.is_hidden:
            return
        if kind in self.overrides:
            supervisor.unsupported(f"gradient_override_map for the {kind} {path}")
        if self.block.parent is None:
            self.tensors[path] = x
            self.named |= {} if x.node is None else {x.node: x}
            self.ledger.graph.version += 1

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
    add_to_collection = _in_graph(DefaultGraph.add_to_collection)
    add_to_collections = _in_graph(DefaultGraph.add_to_collections)
    get_name_scope = _in_graph(DefaultGraph.get_name_scope)
    unique_name = _in_graph(DefaultGraph().unique_name)
    name_scope = _entered_in_graph(DefaultGraph.name_scope)
    control_dependencies = _entered_in_graph(DefaultGraph.control_dependencies)
    device = _entered_in_graph(DefaultGraph.device)
    colocate_with = _entered_in_graph(DefaultGraph.colocate_with)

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
            if self._encoded[0] != (state := (self.version, [x.name for x in self._variables()])):
                self._encoded = state, Encoding(trace).graph_def
            return self._encoded[1]

    def as_graph_def(self, from_version: Any = None, add_shapes: bool = False) -> Any:
        """Our own nodes always have their shapes."""
        if from_version is not None:
            supervisor.unsupported("as_graph_def with from_version")
        return copy.deepcopy(self.encoded())

    def as_graph_element(
        self, obj: Any, allow_tensor: bool = True, allow_operation: bool = True
    ) -> Tensor:
        """From a tensor, an operation, or the name of one."""
        if isinstance(obj, str):
            obj = self.get_tensor_by_name(obj) if ":" in obj else self.get_operation_by_name(obj)
        if not isinstance(obj, Tensor):
            raise TypeError(f"A {type(obj).__name__} is no tensor or operation.")
        if not (allow_operation if isinstance(obj, Operation) else allow_tensor):
            raise TypeError(f"{obj!r} is not allowed here.")
        if obj.home not in (None, self.trace):
            raise ValueError(f"{obj!r} is not an element of this graph.")
        return obj

    def _variables(self) -> list[Variable]:
        networks = self.trace.variables_of_networks(GraphKeys.GLOBAL_VARIABLES)
        return [*self.trace.ledger.variables.values(), *networks]

    def _first_result(self, path: str) -> Any:
        if (found := self.trace.tensors.get(path)) is not None:
            return found
        wanted = f"{path}:0", f"{path.removesuffix('/read')}:0"
        if (found := next((x for x in self._variables() if x.name in wanted), None)) is None:
            hint = suggestion(path, list(self.trace.tensors)[:5000])
            raise KeyError(f"The name {path!r} refers to nothing that exists in the graph.{hint}")
        return found

    def get_tensor_by_name(self, name: str) -> Tensor:
        path, colon, index = _name(name).rpartition(":")
        if not (colon and index.isdigit()):
            raise ValueError(f"{name!r} names an operation. A tensor's name is like '{name}:0'.")
        first = self._first_result(path)
        if index == "0" and first.op.type not in WITHOUT_RESULTS:  # which traces no imported node
            return first
        if int(index) >= len(outputs := first.op.outputs):
            raise KeyError(f"{name!r} does not exist: {path} has {len(outputs)} outputs here.")
        return outputs[int(index)]

    def get_operation_by_name(self, name: str) -> Operation:
        if ":" in _name(name):
            raise ValueError(f"{name!r} names a tensor. An operation's name has no colon.")
        return self._first_result(name).op

    def get_operations(self) -> list[Any]:
        """The variables come first."""
        return list(dict.fromkeys(x.op for x in [*self._variables(), *self.trace.tensors.values()]))

    def is_feedable(self, tensor: Tensor) -> bool:
        return isinstance(tensor, Variable) or not (
            tensor.node is None or tensor.node.meta.get("is_fixed")
        )

    def prevent_feeding(self, tensor: Tensor) -> None:
        if tensor.node is not None:
            tensor.node.meta["is_fixed"] = True

    def is_fetchable(self, tensor_or_op: Tensor) -> bool:
        node = tensor_or_op.node
        return node is None or node.graph is self.trace.block.outermost.graph

    @contextmanager
    def gradient_override_map(self, op_type_map: Mapping[str, str]) -> Iterator[None]:
        with self.trace.changed(overrides={**self.trace.overrides, **op_type_map}):
            yield

    graph_def_versions = property(lambda self: self.encoded().versions)

    def finalize(self) -> None:
        if not self.finalized:
            self.get_collection(GraphKeys.REGULARIZATION_LOSSES)  # which makes the waiting ones
        self.finalized = True

    def _unsafe_unfinalize(self) -> None:
        self.finalized = False


def _name(name: Any) -> str:
    if not isinstance(name, str):
        raise TypeError(f"A name must be text, not a {type(name).__name__}.")
    return name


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
