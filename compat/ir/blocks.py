"""Blocks, which are finished graphs: running them, and the one way to walk through them."""

import functools
import sys
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import fx

from torchtfutil.base.errors import Error, is_from_check, own_fault
from torchtfutil.base.known_values import upload_known
from torchtfutil.base.names import join_path
from torchtfutil.base.structures import TUPLES
from torchtfutil.compat.ir import dtypes
from torchtfutil.compat.ir.dtypes import Conversion, DType
from torchtfutil.compat.ir.fx_nodes import arguments, attribute_of
from torchtfutil.network.speed_settings import Tunable
from torchtfutil.state.variable_store import VariableStore

#: The names that lead from a network to one of its components.
Path = tuple[str, ...]
VariableName = tuple[Path, str]


class GraphStore(VariableStore, Tunable):
    """The variables of a traced network, with its components as children."""

    is_float64 = False  # whether an input or a variable is declared so

    def __init__(self, network_name: str) -> None:
        super().__init__()
        self.network_name = network_name
        self.declared_dtypes: dict[str, DType] = {}
        self.assigned_names: set[str] = set()  # written by some traced forward pass

    @property
    def conversion(self) -> Conversion:
        target = None if self.float_type is None else dtypes.as_dtype(self.float_type)
        return Conversion(target, self.is_float64)

    def descendant(self, path: Sequence[str]) -> "GraphStore":
        return self.child(path[0]).descendant(path[1:]) if path else self

    def readable(self, name: str) -> torch.Tensor:
        """A program's session overrides this and `writable`: its variables start without values."""
        return self.variable(name)

    def writable(self, name: str) -> torch.Tensor:
        return self.variable(name)

    def generator(self, seeds: tuple[int, ...], number: int, device: torch.device) -> Any:
        """That of a program's random op. Only a session has any."""
        return None

    def qualified(self, path: str) -> str:
        return join_path(self.network_name, path)

    def path_to(self, other: "GraphStore") -> tuple[str, ...] | None:
        if other is self:
            return ()
        for name, child in self.children_by_name().items():
            if (rest := child.path_to(other)) is not None:
                return (name, *rest)
        return None


@dataclass(frozen=True)
class Reads:
    """What the variables give during one call. Each is known by its store and its name."""

    #: Values in place of the live ones: those that are fed, and those that `tf.gradients` is by.
    stand_ins: dict[tuple[GraphStore, str], torch.Tensor] = field(default_factory=dict)
    #: The call writes these while a value that was read from them is still in use.
    copied: Collection[tuple[GraphStore, str]] = ()
    #: The call neither writes nor feeds variables, so what is computed from them can be kept.
    are_steady: bool = True
    #: Autograd is on for the sake of `tf.gradients`.
    are_recorded: bool = False
    #: The caller has autograd off, so only the stand-ins need gradients.
    are_detached: bool = False


@dataclass(frozen=True)
class Context:
    """The first argument of every graph. Graphs hold no variables and know no device."""

    store: GraphStore | None
    device: torch.device
    observer: Callable[[str, torch.Tensor], None] | None = None
    prefix: str = ""
    reads: Reads = Reads()
    #: The graph follows its stores' `float_type`, and not the types that the source declares.
    is_converted: bool = False
    keeps_float16: bool = False  # the host is working something out in place of a GPU

    def compute_dtype(self, declared: torch.dtype) -> torch.dtype:
        """A CPU computes float16 in float32, unless a conversion has asked for it."""
        is_widened = declared == torch.float16 and self.device.type == "cpu"
        is_kept = self.is_converted or self.keeps_float16
        return torch.float32 if is_widened and not is_kept else declared

    def type_of(self, store: GraphStore, name: str) -> DType:
        """That in which the graph has a variable."""
        declared = store.declared_dtypes[name]
        return store.conversion(declared) if self.is_converted else declared

    def owner(self, path: Sequence[str]) -> GraphStore:
        assert self.store is not None
        return self.store.descendant(path)

    def inside(self, path: Sequence[str], label: str) -> "Context":
        return replace(self, store=self.owner(path), prefix=join_path(self.prefix, label))


class Constant:
    """A value that is fixed at trace time, with a copy on each device that has used it."""

    def __init__(
        self, value: torch.Tensor, dtype: torch.dtype, exact: torch.Tensor | None = None
    ) -> None:
        self.value, self.dtype, self.exact = value, dtype, exact  # see `Tensor.exact`
        self._copies: dict[tuple[torch.device, torch.dtype], torch.Tensor] = {}

    def on(self, context: Context) -> torch.Tensor:
        place = context.device, context.compute_dtype(self.dtype)
        if place not in self._copies:
            if torch.compiler.is_exporting():  # that copy has no values, so it must not be kept
                return self.value.to(*place, copy=True)
            with torch.inference_mode(False):  # or autograd could not use the copy later
                self._copies[place] = upload_known(self.value.to(place[1], copy=True), place[0])
        return self._copies[place]


@dataclass(frozen=True, eq=False)
class Held:
    """Any Python object as an argument of a node. Only a whole program's own ops use one."""

    value: Any


class StepFailure(Error):
    """An operation failed at run time. `TracedModule` words the message."""

    def __init__(self, cause: Exception, path: str, line: str) -> None:
        super().__init__(f"{path}: {cause}")
        self.cause, self.path, self.line = cause, path, line


class Block:
    """A function from a context and tensors to a tuple: a network, a branch or a gradient."""

    def __init__(self, graph: fx.Graph) -> None:
        held = {str(node.target): attribute_of(node) for node in graph.find_nodes(op="get_attr")}
        self.graph, self.attributes = graph, SimpleNamespace(**held)

    def __call__(self, context: Context, *args: Any) -> tuple[Any, ...]:
        if self.must_record(context):
            return recorded(self, self, context, *args)
        if context.observer is not None:
            return self.walk([context, *args], functools.partial(_observed, context))
        function, lines = self._compiled
        try:
            return function(self.attributes, context, *args)
        except _FAILURES as error:
            frames = traceback.walk_tb(error.__traceback__)
            line = next(line for frame, line in frames if frame.f_code is function.__code__)
            name = lines[line - 1].split()[0]  # every generated line starts with its node's name
            node = next(node for node in self.graph.nodes if node.name == name)
            raise _located(error, node, context) from error

    def must_record(self, context: Context) -> bool:
        return self.watched is not None and not context.reads.are_recorded

    @functools.cached_property
    def watched(self) -> set[VariableName] | None:
        """The variables that a `tf.gradients` inside it is by. `None` if it takes no gradients."""
        if not any("tape" in node.meta for _, node in nodes_within(self.graph)):
            return None
        nodes = nodes_within(self.graph)
        found = ((owner, arguments(node)) for owner, node in nodes if "is_watched" in node.meta)
        return {(owner + path, name) for owner, (_, path, name) in found}

    def walk(self, inputs: Iterable[Any], step: Callable[[fx.Node, Any], Any]) -> Any:
        """The results, where `step(node, arguments)` gives the value of each node in turn.

        An input or an attribute comes with one argument: the value that it stands for.
        """
        *nodes, output = self.graph.nodes
        last_use = {used: node for node in self.graph.nodes for used in node.all_input_nodes}
        supplied, values = iter(inputs), dict[fx.Node, Any]()
        for node in nodes:
            if node.op == "call_function":
                values[node] = step(node, fx.map_arg(node.args, values.__getitem__))
            else:
                held = attribute_of(node) if node.op == "get_attr" else next(supplied)
                values[node] = step(node, (held,))
            for used in node.all_input_nodes:
                if last_use[used] is node:
                    del values[used]
        return fx.map_arg(output.args[0], values.__getitem__)

    def as_function(self) -> Callable[..., Any]:
        """The generated code, which takes `attributes` ahead of the block's own arguments."""
        return self._compiled[0]

    @functools.cached_property
    def _compiled(self) -> tuple[Any, list[str]]:
        # A GraphModule would keep the text of every graph for ever, and print on errors.
        code = self.graph.python_code("self")
        # fx takes any module whose name starts with "torch" to be in scope already.
        namespace = {**code.globals, "torchtfutil": sys.modules["torchtfutil"]}
        exec(compile(code.src, "<traced graph>", "exec"), namespace)
        return namespace["forward"], code.src.splitlines()


def untracked(variable: torch.Tensor) -> torch.Tensor:
    """Its memory. As in TensorFlow, a backward pass goes on if another thread has written there."""
    return variable.data


def recorded(block: Block, function: Callable[..., Any], context: Context, *args: Any) -> Any:
    """Calls `function`, which stands for `block`, with autograd on for the block's gradients."""
    is_detached, stand_ins = not torch.is_grad_enabled(), dict(context.reads.stand_ins)

    def own(x: Any) -> Any:
        if not (is_detached and isinstance(x, torch.Tensor)):
            return x
        return x.clone() if x.is_inference() else x.detach()

    with torch.inference_mode(False), torch.enable_grad():
        for path, name in block.watched or ():
            store = context.owner(path)
            value = stand_ins[store, name] if (store, name) in stand_ins else store.readable(name)
            if is_detached or not value.requires_grad:
                stand_ins[store, name] = untracked(value).requires_grad_()
        changes = {"stand_ins": stand_ins, "are_recorded": True, "are_detached": is_detached}
        context = replace(context, reads=replace(context.reads, **changes))  # type: ignore[arg-type]
        return TUPLES.map(own, function(context, *TUPLES.map(own, args)))


def held_blocks(node: fx.Node) -> Iterator[fx.Node]:
    for each in node.all_input_nodes:
        if each.op == "get_attr" and isinstance(attribute_of(each), Block):
            yield each


def blocks_of(node: fx.Node) -> Iterator[Block]:
    return map(attribute_of, held_blocks(node))


def graphs_within(graph: fx.Graph, path: Path = ()) -> Iterator[tuple[Path, fx.Graph]]:
    """Itself, and its branches, loops, gradients and components, each with its component's path."""
    yield path, graph
    for held in graph.find_nodes(op="get_attr"):
        if isinstance(block := attribute_of(held), Block):
            for user in held.users:
                yield from graphs_within(block.graph, path + user.meta.get("component", ()))


def nodes_within(graph: fx.Graph, path: Path = ()) -> Iterator[tuple[Path, fx.Node]]:
    return ((owner, node) for owner, each in graphs_within(graph, path) for node in each.nodes)


def accessed(node: fx.Node, kernel: Any, key: str) -> set[VariableName]:
    """The variables that a node reads or writes, with those of the blocks that it calls.

    `kernel` is the one that does so, and `key` is where a Python function's node lists them.
    """
    owner, found = node.meta.get("component", ()), set[VariableName]()
    inner = (each for block in blocks_of(node) for each in nodes_within(block.graph, owner))
    for prefix, each in [((), node), *inner]:
        if each.target is kernel:
            found.add((prefix + arguments(each)[1], arguments(each)[2]))
        found.update(each.meta.get(key, ()))
    return found


def _observed(context: Context, node: fx.Node, args: Any) -> Any:
    """One step of a call that is being watched, which is slower than the generated code."""
    try:
        value = node.target(*args) if callable(node.target) else args[0]
    except _FAILURES as error:
        raise _located(error, node, context) from error
    if context.observer and node.meta.get("observable"):
        context.observer(join_path(context.prefix, node.meta["path"]), value)
    return value


_FAILURES = (RuntimeError, ValueError, IndexError, TypeError, ArithmeticError)


def _located(error: Exception, node: fx.Node, context: Context) -> Exception:
    if isinstance(error, torch.OutOfMemoryError):  # callers catch this one to shrink the batch
        return torch.OutOfMemoryError(*error.args)
    path = join_path(context.prefix, node.meta.get("path", ""))
    # torch rejects shapes and values with the other types. A TypeError means a wrong call of ours.
    if isinstance(error, TypeError | NotImplementedError) and not is_from_check(error):
        return own_fault(f"running {path}", error)
    return StepFailure(error, path, node.meta.get("line", ""))
