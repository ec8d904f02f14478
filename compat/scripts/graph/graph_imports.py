"""`tf.import_graph_def`. A node is traced when something first needs its value or its shape.

So the gradients of a training graph cost nothing, and a program can still change the shapes of an
imported graph's tensors, as the usual code for Inception scores does.
"""

import copy
from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

from torch import fx

from torchtfutil.base.names import join_path
from torchtfutil.compat.graphs import function_calls, list_ops, node_tensors, nodes, pruner
from torchtfutil.compat.graphs.conditions import Guards, find_conditions
from torchtfutil.compat.graphs.loop_frames import find_loops, stop_gradients
from torchtfutil.compat.graphs.nodes import CONTROL, OWN_OP, Node, Ref
from torchtfutil.compat.ir import dtypes, shapes, supervisor
from torchtfutil.compat.ops import tf_scopes, tf_variables, types
from torchtfutil.compat.ops.registry import member
from torchtfutil.compat.ops.tensor_arrays import TensorArray
from torchtfutil.compat.scripts.graph.import_frames import (
    ProgramFrame,
    guarded_import,
    is_reference,
)
from torchtfutil.compat.scripts.graph.program_graph import default_graph
from torchtfutil.compat.scripts.program_names import program
from torchtfutil.compat.trace import Operation, Tensor, Variable, convert, tracer

_FIELDS = ("static_shape", "dtype", "node", "constant", "sizes", "known", "pieces")
_MOST_RESULTS = 2**16


def _traced(field: str) -> Any:
    def read(self: "ImportedTensor") -> Any:
        return self.fields()[field]

    def write(self: "ImportedTensor", value: Any) -> None:
        self.fields()[field] = value

    return property(read, write)


class ImportedTensor(Tensor):
    is_imported = True
    static_shape, dtype, node, constant, sizes, known, pieces = map(_traced, _FIELDS)

    def __init__(self, source: "Import", ref: Ref) -> None:
        self.source, self.ref, self.home, self.device = source, ref, source.trace, source.device
        #: In the file, where a later result of a function's call has no node of its own.
        self.place = source.calls.get(ref, ref)
        self.name = f"{source.names[self.place.node]}:{self.place.output}"

    def fields(self) -> dict[str, Any]:
        state = vars(self)
        if "node" not in state:
            self.source.resolve(self.ref)
        # Programs write these into the object's dictionary, so no setter would see them.
        for key in ("_shape", "_shape_val"):
            if key in state:
                self._reshape(shapes.as_shape(state.pop(key)))
        return state

    def _reshape(self, shape: shapes.Shape) -> None:
        """Weights and sizes keep their shapes, which the ops on them need."""
        if shape == self.static_shape or self.node is None or self.source.is_constant(self.ref):
            return
        if self.node.users or self.source.is_used(self.ref.node):
            supervisor.unsupported(f"a new shape for {self.name} after ops were built on it")
        shapes.merge(self.static_shape, shape)
        self.static_shape = self.node.meta["shape"] = shape

    def meets(self, rank: int) -> None:
        """If it is fed before anything has used it, later nodes are traced for that rank."""
        if self.static_shape is None and not self.source.is_used(self.ref.node):
            self._reshape((None,) * rank)

    @cached_property
    def op(self) -> Operation:
        return self.source.operation(self.place.node)


class ImportedOperation(Operation):
    is_imported = True
    static_shape, dtype, constant, sizes = (), dtypes.bool_, None, None

    def __init__(self, source: "Import", message: Any) -> None:
        self.source, self.message, self.home = source, message, source.trace
        self.name, self.device = source.names[message.name], source.device
        self.type, self.result = message.op.removeprefix(OWN_OP), source.tensor(Ref(message.name))

    node = property(lambda self: self.result.node)

    @property
    def outputs(self) -> list[Tensor]:
        name = self.message.name
        return [self.source.tensor(Ref(name, i)) for i in range(self.source.count_results(name))]

    @property
    def inputs(self) -> list[Tensor]:
        refs = (Ref.parse(each) for each in self.message.input if each[:1] != "^")
        return [self.source.mapped.get(ref, self.source.tensor(ref)) for ref in refs]

    @property
    def control_inputs(self) -> list[Operation]:
        return [self.source.element(each[1:]) for each in self.message.input if each[:1] == "^"]

    @property
    def node_def(self) -> Any:
        return self.source.renamed(self.message, lambda x: x.name.removesuffix(":0"))


class Import:
    """The nodes of one GraphDef, in the default graph under the name scope `prefix`."""

    def __init__(
        self,
        graph_def: Any,
        prefix: str,
        input_map: Mapping[Any, Any] | None,
        trainables: Collection[str] | None = None,
        initializers: Collection[str] = (),
        collections: Any = (),
    ) -> None:
        self.trace = trace = default_graph().trace
        trace.require_open()
        self.graph_def, self.block, self.device = (
            copy.deepcopy(graph_def),
            trace.block,
            trace.placement,
        )
        self.mapped = {Ref.parse(_text(k)): _with_node(x) for k, x in (input_map or {}).items()}
        self.messages = {each.name: each for each in self.graph_def.node}
        self._initializers, self._guards = initializers, dict[str, Guards]()
        self._tensors, self._operations = dict[Ref, ImportedTensor](), dict[str, Operation]()
        with guarded_import():
            self.graph = graph = function_calls.inlined(self.graph_def)
            stop_gradients(graph, collections)
            self.calls = {ref: call for call, ref in graph.aliases.items()}
            self.order = [node.name for node in graph.ordered(self.messages)]
            self.names = {name: self._free_name(join_path(prefix, name)) for name in graph}
        values = self._apply_input_map()
        if changed := trace.overrides.keys() & {node.op for node in graph.values()}:
            supervisor.unsupported(f"gradient_override_map for an imported {min(changed)}")
        with guarded_import():
            pruner.drop_messages(graph)
            list_ops.mark_hidden_writes(graph)
            for node in graph.values():
                # A loop saves values for TensorFlow's gradient, whose own loop cannot run here.
                node.controls = [x for x in node.controls if "StackPush" not in graph[x].op]
                if node.op in ("Stack", "StackV2"):
                    node.op, node.inputs, node.attrs = "NoOp", [], {}
            loops = find_loops(graph)
            conditions = find_conditions(loops, self._guards)
            self.variables = self._make_variables(trainables)
            self._consumers = graph.consumers()
        values |= {name: [x] for name, x in self.variables.items()}
        counts: dict[str, int] = {}
        for ref in (ref for node in graph.values() for ref in node.inputs):
            counts[ref.node] = min(max(counts.get(ref.node, 1), ref.output + 1), _MOST_RESULTS)
        options: Any = [], self.graph_def.versions.producer, counts, self._adopt
        self._frame = ProgramFrame(graph, conditions, loops, _constant, ChainMap(values), *options)
        if self.block.parent is None:  # in a branch or a loop, a node has no name to be found by
            listed = (name for name in self.order if name in self.messages)
            trace.tensors |= {self.names[name]: self.tensor(Ref(name)) for name in listed}
            trace.imports.append(self)
            trace.ledger.graph.version += len(self.messages)
        # A run keeps the order in which the program made its assignments.
        with self._tracing():
            self._frame._run(x.name for x in self.graph_def.node if x.op.startswith(OWN_OP))

    def _free_name(self, name: str) -> str:
        is_taken = name in self.trace.tensors or f"{name}:0" in self.trace.ledger.variables
        numbered = self.trace.names.take(name)
        return numbered if is_taken or name in self.trace.ledger.variables else name

    def _apply_input_map(self) -> dict[str, list[Tensor]]:
        graph, values, moved = self.graph, {}, dict[Ref, Ref]()
        for ref, x in self.mapped.items():
            if ref.node not in self.messages:
                raise ValueError(f"input_map names {ref}, which is not in the graph.")
            if ref.output != CONTROL:
                x = self._fitted(ref, x)
            new = graph.add(Node(graph.free_name(f"{ref.node}/mapped"), "Placeholder"))
            moved[graph.aliases.get(ref, ref)], values[new.node] = new, [x]
        for node in graph.values() if moved else ():
            node.inputs = [moved.get(ref, ref) for ref in node.inputs]
            node.controls = [moved.get(Ref(x, CONTROL), Ref(x)).node for x in node.controls]
        return values

    def _fitted(self, ref: Ref, x: Tensor) -> Tensor:
        """Our own nodes were traced for the shape that they had, and TensorFlow's take any."""
        node, code = self.graph[ref.node], node_tensors.type_of(self.graph, ref)
        if (
            node.op.startswith(("Placeholder", "Const", OWN_OP))
            and code != x.dtype.as_datatype_enum
        ):
            raise ValueError(f"input_map gives {x!r} for {ref}, a {node_tensors.type_name(code)}.")
        if node.attr("_is_fixed"):
            raise ValueError(
                f"input_map cannot replace {ref}, which is used as a shape or an axis."
            )
        if not any(each.op.startswith(OWN_OP) for each in self.graph.values()):
            return x
        shape = node_tensors.shape_of(self.graph, ref, self.graph_def.versions.producer)
        if not x.shape.is_compatible_with(shape):
            raise ValueError(
                f"input_map gives {x!r} for {ref}, which was saved with shape {shape}."
            )
        is_sure = shapes.merge(x.static_shape, shape) == x.static_shape
        return x if is_sure else member("ensure_shape")(x, shape)

    def _make_variables(self, trainables: Collection[str] | None) -> dict[str, Variable]:
        """By node, with the nodes that only pass a variable on."""
        found, shared = dict[str, Variable](), dict[Any, Variable]()
        for node in map(self.graph.__getitem__, self.order):
            if node.op in ("Identity", "RefIdentity") and is_reference(node) and not node.controls:
                if node.input(0).node in found:
                    found[node.name] = found[node.input(0).node]
            elif node.op in nodes.VARIABLES:
                key = str(node.attr("container", "")), str(node.attr("shared_name") or node.name)
                with suppress(TypeError, ValueError, supervisor.Unsupported):  # then a run fails
                    if key not in shared:
                        shared[key] = self._variable(node, node.name in (trainables or ()))
                    found[node.name] = shared[key]
        return found

    def _variable(self, node: Node, trainable: bool) -> Variable:
        name, dtype = self.names[node.name], dtypes.as_dtype(node.attr("dtype"))
        if dtype is dtypes.string:
            raise TypeError("a variable cannot hold strings")
        tf_variables.allocate(name, nodes.shape_from(node.attr("shape")), dtype, trainable)
        x = self.trace.ledger.variables[f"{name}:0"] = Variable(self.trace.store, name)
        x.home, x.device, x.is_imported = self.trace, self.device, self.block.parent is None
        return x

    def tensor(self, ref: Ref) -> Tensor:
        if ref.node in self.variables:
            return self.variables[ref.node]
        return self._lazy(self.graph.aliases.get(ref, ref))

    def _lazy(self, ref: Ref) -> "ImportedTensor":
        if ref not in self._tensors:
            self._tensors[ref] = ImportedTensor(self, ref)
        return self._tensors[ref]

    def operation(self, name: str) -> Operation:
        if name in self.variables:
            return self.variables[name].op
        if name not in self._operations:
            self._operations[name] = ImportedOperation(self, self.messages[name])
        return self._operations[name]

    def element(self, name: Any) -> Any:
        """The tensor or the operation that has this name in the file."""
        ref = Ref.parse(name := _text(name))
        if ref.node not in self.messages or (
            ref.output and ref.output >= self.count_results(ref.node)
        ):
            raise ValueError(f"{name!r} is not in the imported graph.")
        return self.tensor(ref) if ":" in name else self.operation(ref.node)

    def count_results(self, name: str) -> int:
        if self.messages[name].op.removeprefix(OWN_OP) in nodes.WITHOUT_RESULTS:
            return 0
        if count := sum(call.node == name for call in self.graph.aliases):
            return count
        self.resolve(Ref(name))
        used = self._frame.counts.get(name, 1)
        return max(used, len(self._frame.values.get(name, ())))

    def is_constant(self, ref: Ref) -> bool:
        source = self.graph.source(ref, ("Identity", "ReadVariableOp", "CheckNumerics", "Cast"))
        is_known = self.tensor(ref).known is not None
        return is_known or self.graph[source.node].op in ("Const", *nodes.VARIABLES)

    def is_used(self, name: str) -> bool:
        return any(each.name in self._frame.values for each in self._consumers[name])

    def resolve(self, ref: Ref) -> None:
        with self._tracing():
            is_inside = self._guards.get(ref.node) or self.graph[ref.node].op in nodes.SWITCHES
            is_inside = is_inside or ref.node in self._frame.loops.around
            self._frame._run([] if is_inside else [ref.node])
            if "node" not in vars(self._lazy(ref)):
                problem = "is inside a branch or a loop" if is_inside else "is not supported"
                self._take(ref, self._frame.missing(ref, f"{ref} {problem}"))

    @contextmanager
    def _tracing(self) -> Iterator[None]:
        trace = self.trace
        changes = {"block": self.block, "after": (), "placement": self.device, "may_grow": True}
        own = trace.changed(**changes, is_importing=self.block.parent is None, overrides={})
        with trace.ledger.graph.lock, tracer.tracing(trace), own, trace.hidden(), guarded_import():
            yield

    def _adopt(self, name: str, results: list[Tensor]) -> list[Tensor]:
        pairs, kept = enumerate(results), Variable | TensorArray
        return [y if isinstance(y, kept) else self._take(Ref(name, i), y) for i, y in pairs]

    def _take(self, ref: Ref, y: Tensor) -> Tensor:
        """Makes the tensor that the program holds stand for what has been traced."""
        x = self._lazy(ref)
        vars(x).update({field: getattr(y, field) for field in _FIELDS})
        if y.node is not None:
            self.trace.named |= {y.node: x} if x.place.node in self.messages else {}
            flags = {"initializes": ref.node in self._initializers}
            flags["is_fixed"] = bool(self.graph[ref.node].attr("_is_fixed"))
            y.node.meta |= {key: True for key, is_set in flags.items() if is_set}
            y.node.meta["path"] = x.name.removesuffix(":0")
        return x

    def traced_nodes(self) -> dict[fx.Node, str]:
        """The names of those that stand for a tensor of the file."""
        traced = ((vars(x).get("node"), x) for x in self._tensors.values())
        listed = ((node, x) for node, x in traced if node and x.place.node in self.messages)
        return {node: x.name.removesuffix(":0") for node, x in listed}

    def renamed(self, message: Any, name_of: Callable[[Tensor], str]) -> Any:
        """The node as it is in the program's graph."""

        def moved(ref: Ref) -> str:
            if ref not in self.mapped:
                return str(Ref(self.names[ref.node], ref.output))
            name = name_of(self.mapped[ref])
            return f"^{Ref.parse(name).node}" if ref.output == CONTROL else name

        result = copy.deepcopy(message)
        result.name, result.device = self.names[message.name], self.device
        result.input[:] = [moved(Ref.parse(each)) for each in message.input]
        result.attr.pop("_class", None)
        if result.attr.get("shared_name") and result.name != message.name:
            result.attr["shared_name"].s = result.name.encode()
        return result

    def write(self, graph_def: Any, name_of: Callable[[Tensor], str]) -> None:
        """The file's own nodes, so that TensorFlow can still run those that it had written."""
        for name, message in self.messages.items():
            graph_def.node.append(self.renamed(message, name_of))
            written, x = graph_def.node[-1], self._tensors.get(Ref(name))
            if message.op == "Placeholder":  # old files have their own way to say "unknown"
                shape = node_tensors.shape_of(self.graph, Ref(name), self._frame.producer)
                written.attr["shape"].CopyFrom(nodes.shape_attr(shape))
            if x is not None and (node := vars(x).get("node")) and node.meta.get("is_fixed"):
                written.attr["_is_fixed"].b = True
        known = {each.signature.name for each in graph_def.library.function}
        functions = self.graph_def.library.function
        graph_def.library.function.extend(x for x in functions if x.signature.name not in known)


def _text(name: Any) -> str:
    return name.decode() if isinstance(name, bytes) else name


def _with_node(value: Any) -> Tensor:
    x = convert(value)
    return x if x.node is not None or isinstance(x, Variable | Operation) else types.identity(x)


@program("import_graph_def", "graph_util.import_graph_def")
@program("python.framework.importer.import_graph_def")
def import_graph_def(
    graph_def: Any,
    input_map: Mapping[str, Any] | None = None,
    return_elements: Iterable[str] | None = None,
    name: str | None = None,
    op_dict: Any = None,
    producer_op_list: Any = None,
) -> list[Any] | None:
    """`op_dict` and `producer_op_list` describe TensorFlow's kernels, so they have no bearing."""
    if getattr(getattr(graph_def, "DESCRIPTOR", None), "name", "") != "GraphDef":
        raise TypeError(f"graph_def must be a tf.GraphDef, not a {type(graph_def).__name__}.")
    with tf_scopes.name_scope(name, "import") as scope:
        found = Import(graph_def, scope.removesuffix("/"), input_map)
    return None if return_elements is None else elements_of(found, return_elements)


def elements_of(found: Import, names: Iterable[str]) -> list[Any]:
    elements = list(map(found.element, names))
    if found.block.parent is not None:  # which is closed by the time that they are used
        for each in elements:
            _ = each.node
    return elements


def _constant(node: Node) -> Tensor:
    return convert(node_tensors.constant_value(node))
