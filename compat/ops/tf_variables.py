"""Creating variables, and assigning to them in the forward pass."""

import functools
import inspect
import zlib
from contextlib import nullcontext
from typing import Any

import torch

from torchtfutil.base.devices import require_types
from torchtfutil.base.draws import seeded
from torchtfutil.base.names import join_path
from torchtfutil.compat.ir import dtypes, shapes, supervisor
from torchtfutil.compat.ir.blocks import Context, GraphStore
from torchtfutil.compat.ir.fx_nodes import arguments, calls, needed_for
from torchtfutil.compat.ir.kernel import kernel_of
from torchtfutil.compat.kernels import value_kernels
from torchtfutil.compat.ops import arithmetic, arrangement, initializers, tf_scopes, types
from torchtfutil.compat.ops.registry import relay, tf
from torchtfutil.compat.trace import CONTEXT, Tensor, Variable, convert, emit, tracer
from torchtfutil.state.collection_store import GraphKeys
from torchtfutil.state.scopes import AUTO_REUSE

GLOBAL, LOCAL = GraphKeys.GLOBAL_VARIABLES, GraphKeys.LOCAL_VARIABLES
TRAINABLE = GraphKeys.TRAINABLE_VARIABLES

for _name in ("AUTO", "NONE", "ON_WRITE", "ON_READ"):
    tf(f"VariableSynchronization.{_name}")(_name)
for _name in ("NONE", "SUM", "MEAN", "ONLY_FIRST_REPLICA", "ONLY_FIRST_TOWER"):
    tf(f"VariableAggregation.{_name}")(_name)


@tf("get_variable")
def get_variable(
    name: str,
    shape: Any = None,
    dtype: Any = None,
    initializer: Any = None,
    regularizer: Any = None,
    trainable: Any = None,
    collections: Any = None,
    caching_device: Any = None,
    partitioner: Any = None,
    validate_shape: bool = True,
    use_resource: Any = None,
    custom_getter: Any = None,
    constraint: Any = None,
    synchronization: Any = "AUTO",
    aggregation: Any = "NONE",
) -> Any:
    scope = tf_scopes.get_variable_scope()
    initializer = scope.initializer if initializer is None else initializer
    is_value = not (initializer is None or callable(initializer))
    initializer = convert(initializer, dtype) if is_value else initializer
    options = {
        "shape": shape,
        "dtype": initializer.dtype if is_value else dtypes.as_dtype(dtype or scope.dtype),
        "initializer": initializer,
        "regularizer": scope.regularizer if regularizer is None else regularizer,
        "reuse": scope.reuse,
        "trainable": synchronization != "ON_READ" if trainable is None else trainable,
        "collections": collections,
        "caching_device": caching_device,
        "partitioner": partitioner,
        "validate_shape": validate_shape,
        "use_resource": use_resource,
        "synchronization": synchronization,
        "aggregation": aggregation,
    }
    name, getter = join_path(scope.name, f"{name}"), custom_getter or scope.custom_getter
    constraint = constraint or scope.constraint
    options |= {} if constraint is None else {"constraint": constraint}
    if getter is None:
        return declare(name, **options)
    return relay(getter, getter=declare, name=name, **options)


@tf("get_local_variable")
def get_local_variable(
    name: str,
    shape: Any = None,
    dtype: Any = None,
    initializer: Any = None,
    regularizer: Any = None,
    trainable: Any = False,
    collections: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    leading = (name, shape, dtype, initializer, regularizer, False, [*(collections or ()), LOCAL])
    return relay(get_variable, *leading, *args, **kwargs)


def declare(
    name: str,
    shape: Any = None,
    dtype: Any = dtypes.float32,
    initializer: Any = None,
    regularizer: Any = None,
    reuse: Any = None,
    trainable: Any = None,
    collections: Any = None,
    partitioner: Any = None,
    constraint: Any = None,
    is_shared: bool = True,
    **storage_options: Any,
) -> Variable:
    """The variable of this full name. It is what a custom getter is given to call.

    One that is not shared has a unique name already, by which `get_variable` does not find it.
    """
    tf_scopes.refuse_partitioner(partitioner)
    trace, ledger, dims = tracer.current(), tf_scopes.ledger(), shapes.as_shape(shape)
    network, local_name = tf_scopes.split_name(f"{name}")
    keys = [GLOBAL] if collections is None else [*collections]
    if dtypes.string == dtype:
        supervisor.unsupported("a variable of strings")
    if trace.is_program:
        key = name if is_shared else f"{name}:0"
        if (found := _reusable(key, dims, dtype, reuse if is_shared else AUTO_REUSE)) is None:
            name = trace.names.take(name) if is_shared else name
            found = ledger.variables[key] = _create(name, dims, dtype, initializer, trainable)
            found.constraint = constraint
            _collect(found, keys, regularizer)
        return found
    if (store := _store_of(network, trace.store)) is None:
        supervisor.unsupported(f"the variable {name} outside the network's scope")
    is_new = name not in ledger.variables
    if is_new and trace.is_template and store is trace.store:
        start, dims, dtype = _start(initializer, dims, dtype)
        trainable = trainable is None or bool(trainable)
        if GLOBAL in keys:
            trace.initializers[local_name] = start
        elif trainable and LOCAL not in keys:
            supervisor.unsupported(f"a weight ({local_name}) in collections that no file stores")
        if trace.device is not None and not store.has_variable(local_name):
            allocate(local_name, dims, dtype, trainable and GLOBAL in keys)
            if GLOBAL not in keys:
                _initialize_now(local_name, start)
    # The source's own `reuse` is not enforced: a network's first trace creates its variables, and
    # every later trace must find them again.
    conflict = store.conflict(local_name, dims, reuse=True)
    if conflict == "missing":
        raise ValueError(
            f"these arguments need a variable {local_name}, which the network does not have"
        )
    if conflict == "shape":
        sizes = tuple(store.variable(local_name).shape)
        raise ValueError(f"variable {local_name} has shape {sizes}, but is needed as {dims}")
    variable = ledger.variables.setdefault(name, Variable(store, local_name))
    if is_new:
        _collect(variable, keys, regularizer)
    if store is trace.store:
        trace.log.append((local_name, variable, "variable"))
    return variable


def _collect(variable: Variable, keys: list[Any], regularizer: Any) -> None:
    ledger = tf_scopes.ledger()
    for key in dict.fromkeys([*keys, *[TRAINABLE] * variable.trainable]):
        ledger.collections.setdefault(key, []).append(variable)
    if regularizer is not None:
        with tf_scopes.init_scope():
            add_penalty(regularizer, variable)


def _reusable(name: str, dims: shapes.Shape, dtype: Any, reuse: Any) -> Variable | None:
    """A program's variable, or `None` if it is to be made."""
    if (found := tf_scopes.ledger().variables.get(name)) is None:
        if reuse and reuse is not AUTO_REUSE:
            raise ValueError(
                f"Variable {name} does not exist, or was not created with tf.get_variable(). Set "
                "reuse=tf.AUTO_REUSE in its scope to create it."
            )
    elif not reuse:
        raise ValueError(
            f"Variable {name} already exists. Set reuse=True or reuse=tf.AUTO_REUSE in its scope "
            "to share it."
        )
    elif not found.shape.is_compatible_with(dims) or found.dtype != (dtype or found.dtype):
        raise ValueError(f"{found!r} cannot be shared with the shape {dims} and the type {dtype}.")
    return found


def _create(name: str, dims: Any, dtype: Any, initializer: Any, trainable: Any) -> Variable:
    """A program's variable. The graph knows its shape and type, and each session has its value."""
    trace = tracer.current()
    with trace.outermost(), tf_scopes.name_scope(f"{name}/"):
        with tf_scopes.name_scope("Initializer"):
            start, dims, dtype = _start(initializer, dims, dtype)
            start = start if isinstance(start, Tensor) else start()
        start = tracer.as_operation_result(start, "initial_value")  # which a program may feed
        if start.node is not None and start.node.graph is not trace.block.graph:
            raise ValueError(
                f"The initial value of {name} is made inside a branch or a loop. Give the variable "
                "a function that makes it."
            )
        allocate(name, dims, dtype, trainable is None or bool(trainable))
        variable = Variable(trace.store, name)
        variable.home, variable.device = trace, trace.placement
        # A scalar from an initializer fills the variable, as it does in a network.
        start = (
            arrangement.broadcast_to(start, dims) if dims and start.static_shape == () else start
        )
        variable.start, variable.start_op = start, assign(variable, start).op
        assert variable.start_op.node is not None
        variable.start_op.node.meta["initializes"] = True
    return variable


def add_penalty(regularizer: Any, x: Tensor) -> None:
    """A network works it out only if its source asks for the regularization losses."""
    ledger = tf_scopes.ledger()
    if not tracer.in_program():
        ledger.pending_losses.append(lambda: _penalty(regularizer, x))
    elif (loss := _penalty(regularizer, x)) is not None:
        ledger.collections.setdefault(GraphKeys.REGULARIZATION_LOSSES, []).append(loss)


def _penalty(regularizer: Any, x: Tensor) -> Tensor | None:
    """The loss for `x`, in `x`'s name scope, because source picks losses by scope."""
    if (loss := relay(regularizer, x)) is None:
        return None
    with tf_scopes.name_scope(f"{x.name.removesuffix(':0')}/Regularizer/"):
        return types.identity(loss)


def _store_of(network: str, store: GraphStore) -> GraphStore | None:
    if store.network_name == network:
        return store
    found = (_store_of(network, child) for child in store.children_by_name().values())
    return next((each for each in found if each is not None), None)


def _start(initializer: Any, dims: shapes.Shape, dtype: Any) -> tuple[Any, Any, dtypes.DType]:
    """A tensor or a function that traces one, with its shape and type."""
    if initializer is None or (callable(initializer) and dims is not None):
        dtype = dtypes.as_dtype(dtype or dtypes.float32)
        return functools.partial(_initial_value, initializer, dims, dtype), dims, dtype
    if callable(initializer) and inspect.signature(initializer).parameters:
        raise ValueError("a new variable needs a shape, or a value as its initializer")
    value = convert(initializer(), dtype) if callable(initializer) else convert(initializer)
    return value, shapes.merge(dims, value.static_shape), value.dtype


def _initial_value(initializer: Any, dims: Any, dtype: dtypes.DType) -> Tensor:
    if initializer is None:
        initializer = initializers.glorot_uniform if dtype.is_floating else initializers.zeros
    initializer = initializers.resolved(initializer)
    parameters = inspect.signature(initializer).parameters
    extra = {"partition_info": None} if "partition_info" in parameters else {}
    return convert(relay(initializer, list(dims), dtype=dtype, **extra), dtype)


def allocate(name: str, dims: Any, dtype: dtypes.DType, trainable: bool) -> None:
    if (count := shapes.element_count(dims)) is None:
        raise ValueError(f"the shape of variable {name} is not fully known: {dims}")
    trace = tracer.current()
    supervisor.spend(supervisor.VARIABLE_BYTES, count * dtype.size)
    if trace.device is not None:
        require_types(trace.device, [dtype.torch], f"the variable {name}")
    with torch.inference_mode(False):
        memory = torch.empty(dims, dtype=dtype.torch, device=trace.device)
        trace.store.add_variable(name, memory, trainable)
    trace.store.declared_dtypes[name] = dtype


def _initialize_now(name: str, start: Any) -> None:
    """No file stores a local variable, so its name seeds it: each load gives the same value."""
    trace = tracer.current()
    if not (isinstance(start, Tensor) and start.node is not None):
        trace = tracer.Trace(trace.store)
    with tracer.tracing(trace):
        result = trace.node_of(start if isinstance(start, Tensor) else start())
    for node in needed_for([result], [trace.block.context]):
        count = shapes.element_count(node.meta.get("shape", ()))
        if node.op == "placeholder" or count is None or kernel_of(node).uses_variables:
            supervisor.unsupported(f"a local variable ({name}) that starts from another value")
        supervisor.spend(supervisor.ARRAY_BYTES, 4 * count)
    block = trace.block.extract([result])
    with seeded(zlib.crc32(name.encode(errors="replace"))), torch.no_grad():
        (value,) = block(Context(None, torch.device("cpu")))
        trace.store.variable(name).copy_(value)


@tf("Variable", "contrib.eager.Variable")
def create_variable(
    initial_value: Any = None,
    trainable: Any = None,
    collections: Any = None,
    validate_shape: bool = True,
    caching_device: Any = None,
    name: str | None = None,
    variable_def: Any = None,
    dtype: Any = None,
    expected_shape: Any = None,
    import_scope: Any = None,
    constraint: Any = None,
    use_resource: Any = None,
    synchronization: Any = "AUTO",
    aggregation: Any = "NONE",
    shape: Any = None,
) -> Variable:
    """`tf.Variable(...)`. Every trace gives it the same name, and so finds the same variable."""
    with tf_scopes.init_scope() if tracer.in_program() else nullcontext():
        value = convert(initial_value() if callable(initial_value) else initial_value, dtype)
    trainable = synchronization != "ON_READ" if trainable is None else trainable
    path = in_name_scope(name or "Variable")
    if not (validate_shape or value.shape.is_fully_defined()):
        supervisor.unsupported(f"a variable ({path}) whose shape is known only when it runs")
    options = {"trainable": trainable, "collections": collections, "constraint": constraint}
    return declare(path, shape, value.dtype, value, is_shared=False, **options)


def in_name_scope(name: str) -> str:
    """A new full name, for the variables that take no notice of variable scopes."""
    return tf_scopes.ledger().variable_names.take(join_path(tf_scopes.get_name_scope(), f"{name}"))


@tf("assign")
def assign(
    ref: Any,
    value: Any,
    validate_shape: Any = None,
    use_locking: Any = None,
    name: str | None = None,
) -> Tensor:
    """As in TensorFlow, it happens only if an output depends on its result."""
    if calls(node := getattr(ref, "node", None), value_kernels.assign_variable):
        trace, (_, path, local_name, _) = tracer.current(), arguments(node)
        with trace.changed(after=(*trace.after, node)):  # its result stands for the variable
            variable = Variable(trace.store.descendant(path), local_name)
            return assign(variable, value, validate_shape, name=name)
    if not isinstance(ref, Variable):
        raise TypeError(f"only a variable can be assigned to, not {ref!r}")
    value, path = convert(value, ref.dtype), tracer.current().path_to(ref.store)
    if validate_shape is False and not ref.shape.is_compatible_with(value.shape):
        supervisor.unsupported(f"an assignment that changes the shape of {ref.name}")
    shapes.merge(ref.dims, value.static_shape)
    if not tracer.in_program():  # whose runs work out for themselves which reads must be copies
        ref.store.assigned_names.add(ref.local_name)
    args = (value_kernels.assign_variable, CONTEXT, path, ref.local_name, value)
    return emit("Assign", *args, shape=ref.dims, dtype=ref.dtype, name=name)


def updated(ref: Any) -> Tensor:
    """The value that an update starts from: in a program, that after the run's earlier ones."""
    if not (isinstance(ref, Variable) and tracer.in_program()):
        return ref
    node = tracer.current().node_of(ref)
    node.meta["updates"] = True
    return Tensor(ref.static_shape, ref.dtype, ref.name, node=node)


@tf("assign_add")
def assign_add(ref: Any, value: Any, use_locking: Any = None, name: str | None = None) -> Tensor:
    return assign(ref, arithmetic.add(updated(ref), value), name=name)


@tf("assign_sub")
def assign_sub(ref: Any, value: Any, use_locking: Any = None, name: str | None = None) -> Tensor:
    return assign(ref, arithmetic.subtract(updated(ref), value), name=name)
