"""Recording operations into torch.fx graphs."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import torch
from torch import fx

from torchtfutil.base import modes
from torchtfutil.base.names import UniqueNames, join_path
from torchtfutil.base.structures import TUPLES
from torchtfutil.compat.ir import shapes, supervisor
from torchtfutil.compat.ir.blocks import Block, Constant, Context, GraphStore, Held
from torchtfutil.compat.ir.dtypes import DType
from torchtfutil.compat.ir.fx_nodes import attribute, needed_for
from torchtfutil.compat.ir.kernel import Cost, Effect, kernel_of
from torchtfutil.compat.ir.op_types import type_for
from torchtfutil.compat.ir.shapes import Shape
from torchtfutil.compat.kernels import array_kernels, control_kernels, value_kernels
from torchtfutil.compat.trace.block_builder import BlockBuilder
from torchtfutil.compat.trace.tensor import Operation, Size, Tensor, Variable, is_from_data
from torchtfutil.compat.trace.widening import widening_for
from torchtfutil.state.scopes import ScopeStack

Role = Literal["compute", "plumbing", "landmark", "variable"]

#: As an argument of `emit`, stands for the run-time `Context`.
CONTEXT = object()
_FOLDING_CONTEXT = Context(None, torch.device("cpu"))
_FOLDING_LIMIT = 4096  # elements
_STEEP_LIMIT = 2**18  # elements of the operands
_LITERALS = (int, float, bool, str, type(None), type(...), torch.dtype)


@dataclass
class Ledger:
    """What TensorFlow keeps in its graph beside the operations."""

    variables: dict[str, Variable] = field(default_factory=dict)  # by full name
    collections: dict[Any, list[Any]] = field(default_factory=dict)
    # Regularizers are applied only if the source asks for their losses.
    pending_losses: list[Callable[[], Any]] = field(default_factory=list)
    graph: Any = None  # the `tf.Graph` of a whole program
    outermost: Any = None  # the handle of the network's own variable scope
    opened_scopes: set[str] = field(default_factory=set)  # which default names must avoid
    variable_names: UniqueNames = field(default_factory=UniqueNames)
    layer_names: UniqueNames = field(default_factory=UniqueNames)
    argument_defaults: dict[Any, dict[str, Any]] = field(default_factory=dict)


@dataclass
class Trace:
    """The state of one call of a build function, or of the graph of a whole program."""

    is_program: ClassVar[bool] = False
    #: Set by `compat.scripts`: gives the trace of the default graph.
    default: ClassVar[Callable[[], "Trace"] | None] = None

    store: GraphStore
    is_template: bool = False
    device: torch.device | None = None  # where new variables go; None if none may be created
    block: BlockBuilder = field(default_factory=lambda: BlockBuilder(None))
    ledger: Ledger = field(default_factory=Ledger)
    after: tuple[fx.Node, ...] = ()
    names: UniqueNames = field(default_factory=UniqueNames)
    log: list[tuple[str, Tensor, Role]] = field(default_factory=list)
    #: The program of each component's call, by the scope under which the log has its operations.
    components: dict[str, Any] = field(default_factory=dict)
    has_inlined: bool = False  # whether the nodes of a component, at any depth, were copied in
    initializers: dict[str, Any] = field(default_factory=dict)
    gradient_depth: int = 0
    has_array_inputs: bool = False
    placement: str = ""  # as `tf.device` has set it
    #: While a call on torch tensors is traced: makes an input of a further one.
    lift: Callable[[Any], Any] | None = None

    def __post_init__(self) -> None:
        # `names` is looked up at each use, because a branch works on a copy of it.
        prefix = "" if self.is_program else f"{self.store.network_name}/"
        self.scopes = ScopeStack(lambda path: self.names.take(path), prefix)

    @property
    def name_scope(self) -> str:
        return self.scopes.current.name_scope

    @contextmanager
    def changed(self, **values: Any) -> Iterator[None]:
        before = {name: getattr(self, name) for name in values}
        for name, value in values.items():
            setattr(self, name, value)
        try:
            yield
        finally:
            for name, value in before.items():
                setattr(self, name, value)

    def outermost(self) -> AbstractContextManager[None]:
        """A block whose operations belong to no branch, and wait for nothing."""
        return self.changed(block=self.block.outermost, after=())

    def input(self, name: str, shape: Shape, dtype: DType) -> Tensor:
        node, path = self.block.placeholder(), self.unique_path(name)
        node.meta.update(path=path, shape=shape, dtype=dtype, observable=not self.block.parent)
        return self.tensor(path, shape, dtype, node)

    def tensor(self, path: str, shape: Shape, dtype: DType, node: fx.Node) -> Tensor:
        return Tensor(shape, dtype, self.full_name(path), node=node)

    def require_open(self) -> None:
        """A program can finalize its graph."""

    def variables_of_networks(self, key: Any) -> list[Variable]:
        """What a collection holds besides the items in the ledger."""
        return []

    def unique_path(self, name: str) -> str:
        if self.is_program and name.endswith("/"):  # a name scope, whose name the op takes
            return name.removesuffix("/")
        return self.names.take(join_path(self.name_scope, "".join(name)))

    def full_name(self, path: str) -> str:
        return f"{self.store.qualified(path)}:0"

    def path_to(self, store: GraphStore) -> tuple[str, ...]:
        if (path := self.store.path_to(store)) is None:
            raise ValueError(f"{store.network_name} is no component of {self.store.network_name}")
        return path

    def call(self, function: Callable[..., Any], *args: Any, path: str = "") -> fx.Node:
        supervisor.spend(supervisor.OPERATIONS)
        arguments = tuple(map(self.argument, args))
        node = self.block.graph.create_node("call_function", function, arguments)
        after = [self.block.local(each) for each in self.after]
        node.meta.update(path=path or self.name_scope, line=supervisor.location(), after=after)
        node.meta["stateful"] = kernel_of(function).effect is not Effect.NONE
        return node

    def argument(self, value: Any) -> Any:
        # Arguments end up in generated code by their repr, so only exact built-in types pass.
        if type(value) in _LITERALS:
            return value
        if isinstance(value, Tensor):
            return self.node_of(value)
        if isinstance(value, fx.Node):
            return self.block.local(value)
        if value is CONTEXT:
            return self.block.context
        if isinstance(value, Block | Constant | Held):
            return attribute(self.block.graph, value)
        if isinstance(value, slice):
            return slice(*map(self.argument, (value.start, value.stop, value.step)))
        if isinstance(value, list | tuple):
            return TUPLES.map(self.argument, value)
        raise TypeError(f"a {type(value).__name__} is not a valid argument for this operation")

    def node_of(self, x: Tensor) -> fx.Node:
        if isinstance(x, Operation):
            with self.changed(after=(*self.after, *filter(None, [x.node]))):
                return self.call(value_kernels.fill, CONTEXT, (), True, torch.bool)
        if x.node is not None:
            return self.block.local(x.node)
        if isinstance(x, Variable):
            path = self.path_to(x.store)
            return self.call(value_kernels.read_variable, CONTEXT, path, x.local_name)
        if x.sizes is not None:
            sizes = x.sizes if x.rank else x.sizes[0]
            return self.call(value_kernels.pack_sizes, CONTEXT, sizes, x.dtype.torch)
        assert x.constant is not None
        if x not in self.block.constants:
            with self.changed(after=()):
                constant = Constant(x.constant, x.dtype.torch, x.exact)
                self.block.constants[x] = self.call(value_kernels.constant, CONTEXT, constant)
        return self.block.constants[x]


_active: ContextVar[Trace | None] = ContextVar("trace", default=None)


def tracing(trace: Trace | None) -> AbstractContextManager[None]:
    return modes.holding(_active, trace)


def active() -> Trace | None:
    """Stored source never gets a program's graph, which holds the user's own objects."""
    trace, is_outside = _active.get(), supervisor.current().for_program
    if trace is None:
        return Trace.default() if is_outside and Trace.default else None
    return trace if is_outside or not trace.is_program else None


def current() -> Trace:
    if (trace := active()) is None:
        supervisor.unsupported(
            "variables, scopes, random numbers or heavy work outside a build function"
        )
    return trace


def in_program() -> bool:
    return (trace := active()) is not None and trace.is_program


def keeps_exact_values() -> bool:
    return (trace := _active.get()) is not None and trace.store.float_type == torch.float64


def has_array_inputs() -> bool:
    return (trace := _active.get()) is not None and trace.has_array_inputs


def emit(
    op: str,
    function: Callable[..., Any],
    *args: Any,
    shape: Shape,
    dtype: DType,
    name: str | None = None,
    role: Role = "compute",
) -> Tensor:
    """`function(*args)` as a tensor. Small results of constants are worked out at once.

    `op` is TensorFlow's default name for the operation, and `name` is the source's choice.
    """
    if wide := widening_for(emit, CONTEXT, function, args, [dtype]):
        args = (wide.kernel, *TUPLES.map(wide.operand, args))
        y = emit("widened", *args, shape=shape, dtype=wide.dtype(dtype), role="plumbing")
        return wide.result(op, y, dtype, name)
    trace, count, value = active(), shapes.element_count(shape), None
    small = trace is None or (count is not None and count <= _FOLDING_LIMIT and not trace.after)
    if small and all(map(_is_constant, TUPLES.leaves(args))) and _may_fold(function, args):
        supervisor.spend(supervisor.ARRAY_BYTES, (count or 0) * dtype.size)
        with torch.autocast("cpu", enabled=False), torch.inference_mode(False):
            value = _folded(function, args)
            exact = _folded_exactly(function, args, value) if keeps_exact_values() else None
        if trace is None or not trace.is_program:
            return Tensor(tuple(value.shape), dtype, f"{name or op}:0", constant=value, exact=exact)
    trace = current()
    path = trace.unique_path(name or op)
    node = trace.call(function, *args, path=path)
    op_type = kernel_of(function).op or type_for(op)
    node.meta.update(shape=shape, dtype=dtype, observable=True, op=op_type)
    result = trace.tensor(path, shape, dtype, node)
    if trace.is_program:
        result.known = value
    elif trace.name_scope or name:
        trace.log.append((path, result, role if trace.name_scope else "landmark"))
    return result


def as_operation_result(x: Tensor, name: str | None = None) -> Tensor:
    """In a program, gives a constant a node, so that it can be fed, found and differentiated by."""
    if x.constant is None or not in_program():
        return x
    args = (value_kernels.constant, CONTEXT, Constant(x.constant, x.dtype.torch))
    result = emit("Const", *args, shape=x.static_shape, dtype=x.dtype, name=name)
    result.known = x.constant
    return result


def static_value(x: Tensor) -> torch.Tensor | None:
    """Its value, if that is known now. What a program's constant comes from can then not be fed."""
    if x.known is None or x.node is None:
        return x.constant
    for node in needed_for([x.node], with_controls=False):
        node.meta["is_fixed"] = True
    return x.known


def emit_like(op: str, function: Callable[..., Any], x: Tensor, *args: Any, **given: Any) -> Tensor:
    """`emit` for `function(x, *args)`, by default with the shape and the type of `x`."""
    return emit(op, function, x, *args, **{"shape": x.static_shape, "dtype": x.dtype, **given})


def emit_results(
    op: str, node: fx.Node, results: Sequence[tuple[Shape, DType]], name: str | None = None
) -> list[Tensor]:
    """The tensors in the tuple that `node` yields."""
    trace: Any = current()
    with trace.hidden() if trace.is_program else nullcontext():
        found = [emit_result(op, node, index, *kind, name) for index, kind in enumerate(results)]
    if trace.is_program and found:
        trace.name_results(found, trace.unique_path(name or op), type_for(op))
    return found


def emit_result(
    op: str, node: fx.Node, index: int, shape: Shape, dtype: DType, name: str | None
) -> Tensor:
    args = (operator.getitem, node, index)
    return emit(op, *args, shape=shape, dtype=dtype, name=name, role="plumbing")


def emit_many(
    op: str,
    function: Callable[..., Any],
    *args: Any,
    results: Sequence[tuple[Shape, DType]],
    name: str | None = None,
) -> list[Tensor]:
    """Like `emit`, for a function that returns a tuple of tensors."""
    if wide := widening_for(emit, CONTEXT, function, args, [dtype for _, dtype in results]):
        kinds = [(shape, wide.dtype(dtype)) for shape, dtype in results]
        found = emit_many("widened", wide.kernel, *TUPLES.map(wide.operand, args), results=kinds)
        return [wide.result(op, y, kind[1], name) for y, kind in zip(found, results, strict=True)]
    return as_one_op(emit_results(op, current().call(function, *args), results, name))


def as_one_op(results: list[Tensor]) -> list[Tensor]:
    """Notes that TensorFlow has one op for them all, so that `tf.gradients` stops them together."""
    nodes = [y.node for y in results if y.node is not None]
    for node in nodes:
        node.meta["siblings"] = nodes
    return results


@contextmanager
def bounded(dtype: DType, sizes: Sequence[Size], copies_of: Tensor | None = None) -> Iterator[None]:
    """Operations in the block first check, at run time, that the product of `sizes` is not absurd.

    It is for sizes that come from the data, so that no trace can know them.
    """
    if not any(map(is_from_data, sizes)) or supervisor.current().trusted:
        yield
        return
    trace = current()
    check = trace.call(control_kernels.require_room, dtype.size, sizes, copies_of)
    with trace.changed(after=(*trace.after, check)):
        yield


def _folded(function: Callable[..., Any], args: Sequence[Any]) -> torch.Tensor:
    try:
        return function(*TUPLES.map(_constant_value, args))
    except NotImplementedError:  # a wrong call of ours, though it is a RuntimeError
        raise
    except (RuntimeError, IndexError) as error:  # torch has checked the constants
        raise ValueError(str(error)) from None


def _folded_exactly(function: Any, args: Sequence[Any], value: Any) -> torch.Tensor | None:
    """`value` in float64, unless that differs by more than rounding, as a floor may."""

    def widened(x: Any) -> Any:
        if isinstance(x, Tensor) and x.dtype.is_floating:
            return _constant_value(x).double() if x.exact is None else x.exact
        return torch.float64 if isinstance(x, torch.dtype) and x.is_floating_point else x

    is_real = torch.is_tensor(value) and value.is_floating_point()
    if not is_real or function is array_kernels.bitcast:
        return None
    exact = _folded(function, TUPLES.map(widened, args)).double()
    scale = value.nan_to_num(0, 0, 0).abs().max().item() if value.numel() else 0
    return exact if exact.allclose(value.double(), 0, 1e-5 * scale, equal_nan=True) else None


def _is_constant(value: Any) -> bool:
    if isinstance(value, slice):
        return all(map(_is_constant, (value.start, value.stop, value.step)))
    if isinstance(value, Tensor):
        return value.constant is not None or value.known is not None
    return value is CONTEXT or type(value) in _LITERALS


def _may_fold(function: Callable[..., Any], args: Sequence[Any]) -> bool:
    """Nothing can interrupt a kernel, so only quick ones run while untrusted source is traced."""
    record = kernel_of(function)
    is_small = record.cost == Cost.STEEP and _elements(args) <= _STEEP_LIMIT
    is_quick = record.cost <= Cost.LINEAR or is_small
    return record.effect is Effect.NONE and (is_quick or supervisor.current().trusted)


def _elements(args: Sequence[Any]) -> int:
    values = map(_constant_value, TUPLES.leaves(args))
    return sum(each.numel() for each in values if isinstance(each, torch.Tensor))


def _constant_value(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.known if value.constant is None else value.constant
    return _FOLDING_CONTEXT if value is CONTEXT else value
