"""TensorFlow's functions for scopes, over `state.scopes`, and control dependencies."""

import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from torchtfutil.base.names import is_within, join_path
from torchtfutil.compat.ir import dtypes, supervisor
from torchtfutil.compat.ir.exposed import Exposed, names
from torchtfutil.compat.ops.registry import member, relay, tf
from torchtfutil.compat.trace import Tensor, tracer
from torchtfutil.state.collection_store import GraphKeys
from torchtfutil.state.scopes import AUTO_REUSE, VariableScope

tf("AUTO_REUSE")(AUTO_REUSE)


@dataclass(eq=False)
class ScopeHandle(Exposed):
    """A `tf.VariableScope`: a scope's name and `reuse`, with the defaults of its variables.

    Source may change it while the scope is open, so its `record` is the one that counts.
    """

    EXPOSED = names(
        "name original_name_scope reuse initializer regularizer custom_getter dtype use_resource "
        "partitioner caching_device constraint reuse_variables set_initializer set_regularizer "
        "set_custom_getter set_dtype set_use_resource set_caching_device set_partitioner "
        "get_collection global_variables local_variables trainable_variables"
    )
    use_resource = partitioner = caching_device = None

    network: str
    record: VariableScope = field(repr=False)  # its name leaves out the network's
    initializer: Any = None
    regularizer: Any = None
    custom_getter: Any = None
    dtype: Any = dtypes.float32
    original_name_scope: str = ""
    constraint: Any = None

    @property
    def name(self) -> str:
        return join_path(self.network, self.record.name)

    @property
    def reuse(self) -> Any:
        return self.record.reuse

    def reuse_variables(self) -> None:
        self.record = self.record.nested("", reuse=True)

    def get_collection(self, name: Any) -> list[Any]:
        return member("get_collection")(name, f"{self.name}/")

    def global_variables(self) -> list[Any]:
        return self.get_collection(GraphKeys.GLOBAL_VARIABLES)

    def local_variables(self) -> list[Any]:
        return self.get_collection(GraphKeys.LOCAL_VARIABLES)

    def trainable_variables(self) -> list[Any]:
        return self.get_collection(GraphKeys.TRAINABLE_VARIABLES)

    def set_initializer(self, initializer: Any) -> None:
        self.initializer = initializer

    def set_regularizer(self, regularizer: Any) -> None:
        self.regularizer = regularizer

    def set_custom_getter(self, custom_getter: Any) -> None:
        self.custom_getter = custom_getter

    def set_dtype(self, dtype: Any) -> None:
        self.dtype = dtype

    def set_partitioner(self, partitioner: Any) -> None:
        refuse_partitioner(partitioner)

    def set_use_resource(self, choice: Any) -> None:
        """How and where TensorFlow stores a variable has no bearing on its value."""

    set_caching_device = set_use_resource


def refuse_partitioner(partitioner: Any) -> None:
    if partitioner is not None:
        supervisor.unsupported("partitioned variables")


@tf("get_variable_scope")
def get_variable_scope() -> ScopeHandle:
    trace = tracer.current()
    if (handle := trace.scopes.current._handle) is not None:
        return handle
    if trace.ledger.outermost is None:
        may_create = trace.is_template or trace.is_program
        name, record = trace.store.network_name, VariableScope(reuse=not may_create)
        trace.ledger.outermost = ScopeHandle(name, record, original_name_scope=name and f"{name}/")
    return trace.ledger.outermost


def ledger() -> tracer.Ledger:
    return tracer.current().ledger


def split_name(name: str) -> tuple[str, str]:
    """Split a full name into the name of its network and the rest."""
    own = tracer.current().store.network_name
    network = own if not own or is_within(name, own) else name.partition("/")[0]
    return network, name[len(network) + 1 :] if network else name


@tf("VariableScope")
def absolute_scope(
    reuse: Any,
    name: str = "",
    initializer: Any = None,
    regularizer: Any = None,
    caching_device: Any = None,
    partitioner: Any = None,
    custom_getter: Any = None,
    name_scope: str = "",
    dtype: Any = dtypes.float32,
    use_resource: Any = None,
    constraint: Any = None,
) -> ScopeHandle:
    refuse_partitioner(partitioner)
    network, local_name = split_name(f"{name}")
    options = (initializer, regularizer, custom_getter, dtype, name_scope, constraint)
    return ScopeHandle(network, VariableScope(local_name, reuse), *options)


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
) -> Iterator[ScopeHandle]:
    refuse_partitioner(partitioner)
    stack, book, outer = tracer.current().scopes, ledger(), get_variable_scope()
    if is_reentry := isinstance(name_or_scope, ScopeHandle):
        scope = replace(name_or_scope, record=name_or_scope.record.nested("", reuse))
        label = scope.record.name.rpartition("/")[2]
    else:
        label = _unused(outer, default_name) if name_or_scope is None else name_or_scope
        scope = replace(outer, record=outer.record.nested(label, reuse))
    scope.initializer = scope.initializer if initializer is None else initializer
    scope.regularizer = scope.regularizer if regularizer is None else regularizer
    scope.custom_getter = _chained(custom_getter, scope.custom_getter)
    scope.dtype, scope.constraint = dtype or scope.dtype, constraint or scope.constraint
    book.opened_scopes.add(path := scope.record.name)
    before = set(book.opened_scopes) if is_reentry else None
    with (
        stack.entered(replace(scope.record, name_scope=stack.current.name_scope, _handle=scope)),
        stack.name_scope(label) if auxiliary_name_scope and label else nullcontext(),
    ):
        if not is_reentry:
            scope.original_name_scope = f"{get_name_scope()}/"
        yield scope
    # Default names inside a scope start afresh when it is next entered, as in TensorFlow.
    inner = {name for name in book.opened_scopes if name.startswith(f"{path}/")}
    book.opened_scopes = book.opened_scopes - inner if before is None else before


def _chained(inner: Any, outer: Any) -> Any:
    """A custom getter gets its variables through that of the enclosing scope."""
    if inner is None or outer is None:
        return outer if inner is None else inner
    return lambda getter, *args, **kwargs: relay(inner, partial(outer, getter), *args, **kwargs)


class OwnScope:
    """The scope of a layer or a template, which is chosen at its first use."""

    def __init__(self, name: Any, default_name: Any, reuse: Any = None, **options: Any) -> None:
        self._first = partial(variable_scope, name, default_name, reuse=reuse, **options)
        self.scope: ScopeHandle | None = None
        self.is_used, self._is_own = False, True

    def choose(self) -> None:
        with self.entered(reuse=False):
            pass

    @contextmanager
    def entered(self, reuse: Any = None, keeps_names: bool = False) -> Iterator[ScopeHandle]:
        """By default the first use makes variables, and later ones share them.

        `keeps_names` puts a program's operations into the name scope of the first use.
        """
        network = tracer.current().store.network_name
        if reuse is None:
            reuse, self.is_used = self.is_used, True
        keeps_names = keeps_names and self.scope is not None and tracer.in_program()
        if self.scope is None:
            opening = self._first()
        else:  # a layer made at import is shared by copies of the network, which have other names
            scope = replace(self.scope, network=network) if self._is_own else self.scope
            opening = variable_scope(scope, reuse=reuse, auxiliary_name_scope=not keeps_names)
        with (
            opening as scope,
            name_scope(scope.original_name_scope) if keeps_names else nullcontext(),
        ):
            if self.scope is None:
                self.scope, self._is_own = replace(scope), scope.network == network
            yield scope


class TemplateFunction(Exposed):
    EXPOSED = names(
        "name func variable_scope variable_scope_name variables global_variables "
        "trainable_variables local_variables"
    )

    def __init__(self, name: str, func: Callable[..., Any], home: OwnScope) -> None:
        self.name, self.func, self._home = name, func, home

    @property
    def variable_scope(self) -> ScopeHandle | None:
        return self._home.scope

    @property
    def variable_scope_name(self) -> str | None:
        return None if self._home.scope is None else f"{self._home.scope.name}/"

    def _collected(self, key: str) -> list[Any]:
        if not self._home.is_used:
            return []
        return member("get_collection")(key, self.variable_scope_name)

    global_variables = property(lambda self: self._collected(GraphKeys.GLOBAL_VARIABLES))
    local_variables = property(lambda self: self._collected(GraphKeys.LOCAL_VARIABLES))
    trainable_variables = property(lambda self: self._collected(GraphKeys.TRAINABLE_VARIABLES))
    variables = property(lambda self: self.global_variables + self.local_variables)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._home.entered():
            return relay(self.func, *args, **kwargs)


@tf("make_template")
def make_template(
    name_: str,
    func_: Callable[..., Any],
    create_scope_now_: bool = False,
    unique_name_: str | None = None,
    custom_getter_: Any = None,
    **kwargs: Any,
) -> TemplateFunction:
    home = OwnScope(unique_name_, name_, custom_getter=custom_getter_)
    if create_scope_now_:
        home.choose()
    return TemplateFunction(name_, partial(func_, **kwargs) if kwargs else func_, home)


def _unused(outer: ScopeHandle, default_name: Any) -> str:
    if not isinstance(default_name, str):
        raise TypeError("variable_scope needs a name or a default_name")
    name, count = default_name, 0
    while join_path(outer.record.name, name) in ledger().opened_scopes:
        supervisor.spend(supervisor.STEPS, count % 16 == 15)
        count += 1
        name = f"{default_name}_{count}"
    return name


@tf("contrib.framework.get_name_scope")
def get_name_scope() -> str:
    trace = tracer.current()
    return join_path(trace.store.network_name, trace.name_scope)


@tf("name_scope", "keras.backend.name_scope")
@contextmanager  # so that a block which is made at import finds its trace when it is entered
def name_scope(name: Any, default_name: str | None = None, values: Any = None) -> Iterator[str]:
    with tracer.current().scopes.name_scope(default_name if name is None else name) as scope:
        yield scope


@tf("control_dependencies")
def control_dependencies(control_inputs: Any) -> AbstractContextManager[None]:
    trace = tracer.current()
    if control_inputs is None:
        return trace.changed(after=())
    inputs = list(control_inputs)
    if not all(isinstance(each, Tensor) for each in inputs):
        raise TypeError("control dependencies must be tensors or operations")
    nodes = [each.node for each in inputs if each.node is not None]
    return trace.changed(after=(*trace.after, *nodes))


@tf("device")
def device(device_name_or_function: Any) -> AbstractContextManager[None]:
    """Only a program's operations have a place. A network runs wholly on its own device."""
    if not tracer.in_program() or callable(name := device_name_or_function):
        return nullcontext()
    name = name.to_string() if hasattr(name, "to_string") else name or ""  # from a `DeviceSpec`
    found = re.search(r"(cpu|gpu)(?::(\d+))?", name, re.IGNORECASE)
    name = f"/device:{found[1].upper()}:{found[2] or 0}" if found else name
    return tracer.current().changed(placement=name)


@tf("colocate_with")
def colocate_with(op: Any, ignore_existing: bool = False) -> AbstractContextManager[None]:
    return nullcontext()


@tf("init_scope")
def init_scope() -> AbstractContextManager[None]:
    trace = tracer.current()
    return trace.outermost() if trace.is_program else control_dependencies(None)
