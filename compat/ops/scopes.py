"""Variable scopes, name scopes and control dependencies."""

import enum
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

from torchtfutil.compat.ops.registry import tf
from torchtfutil.compat.trace import dtypes, graph, supervisor
from torchtfutil.compat.trace.exposed import Exposed, names
from torchtfutil.compat.trace.tensor import Tensor
from torchtfutil.names import join_path


class _Reuse(enum.Enum):
    AUTO_REUSE = enum.auto()


AUTO_REUSE = tf("AUTO_REUSE")(_Reuse.AUTO_REUSE)


@dataclass
class VariableScope(Exposed):
    """`reuse` is kept for the source to read. Only the template's trace creates variables."""

    EXPOSED = names("name reuse initializer dtype reuse_variables")

    network: str
    local_name: str = ""
    reuse: Any = False
    initializer: Any = None
    dtype: Any = dtypes.float32

    @property
    def name(self) -> str:
        return join_path(self.network, self.local_name)

    def reuse_variables(self) -> None:
        self.reuse = True


@tf("get_variable_scope")
def get_variable_scope() -> VariableScope:
    trace = graph.current()
    if trace.variable_scope is None:
        trace.variable_scope = VariableScope(trace.store.network_name, reuse=not trace.is_template)
    return trace.variable_scope


@tf("variable_scope")
@contextmanager
def variable_scope(
    name_or_scope: Any,
    default_name: str | None = None,
    values: Any = None,
    initializer: Any = None,
    regularizer: Any = None,
    caching_device: Any = None,
    partitioner: Any = None,
    custom_getter: Any = None,
    reuse: Any = None,
    dtype: Any = None,
    use_resource: Any = None,
    constraint: Any = None,
    auxiliary_name_scope: bool = True,
) -> Iterator[VariableScope]:
    if partitioner is not None or custom_getter is not None:
        supervisor.unsupported("a variable scope with a partitioner or a custom getter")
    trace, outer = graph.current(), get_variable_scope()
    if isinstance(name_or_scope, VariableScope):
        scope, label = replace(name_or_scope), name_or_scope.local_name.rpartition("/")[2]
    else:
        label = _unused(outer, default_name) if name_or_scope is None else name_or_scope
        scope = replace(outer, local_name=join_path(outer.local_name, label))
    scope.reuse = reuse or scope.reuse
    scope.initializer = scope.initializer if initializer is None else initializer
    scope.dtype = dtype or scope.dtype
    trace.opened_scopes.add(scope.local_name)
    before = set(trace.opened_scopes) if isinstance(name_or_scope, VariableScope) else None
    with (
        trace.changed(variable_scope=scope),
        name_scope(label) if auxiliary_name_scope and label else nullcontext(),
    ):
        yield scope
    # Default names inside a scope start afresh when it is next entered, as in TensorFlow.
    inner = {name for name in trace.opened_scopes if name.startswith(f"{scope.local_name}/")}
    trace.opened_scopes = trace.opened_scopes - inner if before is None else before


def _unused(outer: VariableScope, default_name: Any) -> str:
    if not isinstance(default_name, str):
        raise TypeError("variable_scope needs a name or a default_name")
    name, count = default_name, 0
    while join_path(outer.local_name, name) in graph.current().opened_scopes:
        count += 1
        name = f"{default_name}_{count}"
    return name


@tf("name_scope")
@contextmanager
def name_scope(name: Any, default_name: str | None = None, values: Any = None) -> Iterator[str]:
    trace, name = graph.current(), default_name if name is None else name
    root = f"{trace.store.network_name}/"
    if not name or name.endswith("/"):
        path = (name or "").removeprefix(root).rstrip("/")
    else:
        path = trace.unique_path(name)
    with trace.changed(name_scope=join_path(path)):
        yield f"{root}{path}/" if path else root


@tf("control_dependencies")
def control_dependencies(control_inputs: Any) -> AbstractContextManager[None]:
    trace = graph.current()
    if control_inputs is None:
        return trace.changed(after=())
    inputs = list(control_inputs)
    if not all(isinstance(each, Tensor) for each in inputs):
        raise TypeError("control dependencies must be tensors or operations")
    nodes = [each.node for each in inputs if each.node is not None]
    return trace.changed(after=(*trace.after, *nodes))


@tf("device")
def device(device_name_or_function: Any) -> AbstractContextManager[None]:
    """A network runs wholly on its own device."""
    return nullcontext()
