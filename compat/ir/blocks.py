"""Running traced graphs."""

import functools
import operator
import re
import sys
import traceback
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import fx

from torchtfutil.base.errors import Error, is_from_check, own_fault
from torchtfutil.base.names import join_path
from torchtfutil.compat.ir.dtypes import DType
from torchtfutil.network.speed_settings import Tunable
from torchtfutil.state.variable_store import VariableStore


class GraphStore(VariableStore, Tunable):
    """The variables of a traced network, with its components as children."""

    def __init__(self, network_name: str) -> None:
        super().__init__()
        self.network_name = network_name
        self.declared_dtypes: dict[str, DType] = {}
        self.assigned_names: set[str] = set()  # written by some traced forward pass

    def descendant(self, path: Sequence[str]) -> "GraphStore":
        return functools.reduce(VariableStore.child, path, self)

    def path_to(self, other: "GraphStore") -> tuple[str, ...] | None:
        if other is self:
            return ()
        for name, child in self.children_by_name().items():
            if (rest := child.path_to(other)) is not None:
                return (name, *rest)
        return None


@dataclass(frozen=True)
class Context:
    """The first argument of every graph. Graphs hold no variables and know no device."""

    store: GraphStore | None
    device: torch.device
    observer: Callable[[str, torch.Tensor], None] | None = None
    prefix: str = ""

    def compute_dtype(self, declared: torch.dtype) -> torch.dtype:
        on_cpu = self.device.type == "cpu"
        return torch.float32 if declared == torch.float16 and on_cpu else declared

    def owner(self, path: Sequence[str]) -> GraphStore:
        assert self.store is not None
        return self.store.descendant(path)

    def inside(self, path: Sequence[str], label: str) -> "Context":
        return replace(self, store=self.owner(path), prefix=join_path(self.prefix, label))


class Constant:
    """A value that is fixed at trace time, with a copy on each device that has used it."""

    def __init__(self, value: torch.Tensor, dtype: torch.dtype) -> None:
        self.value, self.dtype = value, dtype
        self._copies: dict[torch.device, torch.Tensor] = {}

    def on(self, context: Context) -> torch.Tensor:
        if context.device not in self._copies:
            with torch.inference_mode(False):  # or autograd could not use the copy later
                dtype = context.compute_dtype(self.dtype)
                self._copies[context.device] = self.value.to(context.device, dtype, copy=True)
        return self._copies[context.device]


class StepFailure(Error):
    """An operation failed at run time. `TracedModule` words the message."""

    def __init__(self, cause: Exception, path: str, line: str) -> None:
        super().__init__(f"{path}: {cause}")
        self.cause, self.path, self.line = cause, path, line


class Block:
    """A function from a context and tensors to a tuple: a network, a branch or a gradient.

    Each call node has `path` (its scope and name), `line` and `after` (control dependencies) in
    its `meta`, and `shape` and `dtype` if it yields a tensor. `get_attr` nodes name `attributes`.
    """

    def __init__(self, graph: fx.Graph, attributes: dict[str, Any]) -> None:
        self.graph, self.attributes = graph, SimpleNamespace(**attributes)

    def __call__(self, context: Context, *args: Any) -> tuple[Any, ...]:
        if context.observer is not None:
            *nodes, output = self.graph.nodes
            return self.interpret(nodes, output.args[0], context, args)
        function, lines = self._compiled
        try:
            return function(self.attributes, context, *args)
        except _FAILURES as error:
            frames = traceback.walk_tb(error.__traceback__)
            line = next(line for frame, line in frames if frame.f_code is function.__code__)
            name = lines[line - 1].split()[0]  # every generated line starts with its node's name
            node = next(node for node in self.graph.nodes if node.name == name)
            raise _located(error, node, context) from error

    def interpret(
        self, nodes: Iterable[fx.Node], results: Any, context: Context, args: Sequence[Any]
    ) -> Any:
        """Node by node: slower than the generated code, but it can be watched or run in part."""
        nodes, supplied = list(nodes), iter((context, *args))
        wanted: set[fx.Node] = set()
        fx.map_arg(results, wanted.add)
        last_use = {used: node for node in nodes for used in node.all_input_nodes}
        values: dict[fx.Node, Any] = {}
        for node in nodes:
            if node.op == "placeholder":
                values[node] = next(supplied)
            elif node.op == "get_attr":
                values[node] = getattr(self.attributes, str(node.target))
            else:
                try:
                    arguments = fx.map_arg(node.args, values.__getitem__)
                    values[node] = operator.call(node.target, *arguments)  # type: ignore[arg-type]
                except _FAILURES as error:
                    raise _located(error, node, context) from error
            if context.observer and node.meta.get("observable"):
                context.observer(join_path(context.prefix, node.meta["path"]), values[node])
            for used in node.all_input_nodes:
                if last_use[used] is node and used not in wanted:
                    del values[used]
        return fx.map_arg(results, values.__getitem__)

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


def needed_for(results: Iterable[fx.Node], given: Container[fx.Node] = ()) -> set[fx.Node]:
    """What TensorFlow would run to fetch these nodes, if it had the `given` ones."""
    needed: set[fx.Node] = set()
    pending = list(results)
    while pending:
        if (node := pending.pop()) not in needed and node not in given:
            needed.add(node)
            pending += [*node.all_input_nodes, *node.meta.get("after", ())]
    return needed


_FAILURES = (RuntimeError, ValueError, IndexError, TypeError, ArithmeticError)


def unsigned_refusal(error: Exception) -> ValueError | None:
    """torch stores wide unsigned integers, but has few kernels for them."""
    if not (found := re.search(r"not implemented for 'UInt(16|32|64)'", str(error))):
        return None
    return ValueError(f"torch lacks this operation on uint{found[1]}; cast to int64 ahead of it")


def _located(error: Exception, node: fx.Node, context: Context) -> Exception:
    if isinstance(error, torch.OutOfMemoryError):  # callers catch this one to shrink the batch
        return torch.OutOfMemoryError(*error.args)
    path = join_path(context.prefix, node.meta.get("path", ""))
    error = unsigned_refusal(error) or error
    # torch rejects shapes and values with the other types. A TypeError means a wrong call of ours.
    if isinstance(error, TypeError | NotImplementedError) and not is_from_check(error):
        return own_fault(f"running {path}", error)
    return StepFailure(error, path, node.meta.get("line", ""))
