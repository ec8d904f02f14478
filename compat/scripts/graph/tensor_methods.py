"""The members of tensors, operations and variables that only a program may use."""

from collections.abc import Iterable
from typing import Any

import torch

from torchtfutil.compat.ir import dtypes
from torchtfutil.compat.ir.blocks import Context, Path
from torchtfutil.compat.ir.kernel import Effect, kernel
from torchtfutil.compat.ops import branches, tf_variables, types
from torchtfutil.compat.ops.neural.collections import get_collection
from torchtfutil.compat.scripts.graph.entry_points import entry_point
from torchtfutil.compat.scripts.graph.host_calls import host_operation
from torchtfutil.compat.scripts.graph.network_variables import NetworkVariable
from torchtfutil.compat.scripts.graph.program_graph import Graph, default_graph
from torchtfutil.compat.scripts.graph.program_session import chosen_session, for_program
from torchtfutil.compat.scripts.graph.session_state import SessionState
from torchtfutil.compat.scripts.program_names import program
from torchtfutil.compat.trace import CONTEXT, Operation, Tensor, Variable, tracer
from torchtfutil.state import variables
from torchtfutil.state.collection_store import GraphKeys


def _evaluate(self: Tensor, feed_dict: Any = None, session: Any = None) -> Any:
    return chosen_session(session).run(self, feed_dict)


def _graph(self: Tensor) -> Graph:
    return self.home.ledger.graph if self.home else default_graph()


def _load(self: Variable, value: Any, session: Any = None) -> None:
    state = chosen_session(session).state
    value = _evaluate(value, None, session) if isinstance(value, Tensor) else value
    variables.assign([(self.name, state.owner(self).variable(self.local_name), value)])
    state.memory_of(self)


def initializer_of(variable: Variable) -> Operation:
    if variable.start_op is not None:
        return variable.start_op
    assert isinstance(variable, NetworkVariable)

    def reset(state: SessionState) -> None:
        variable.network._reset([variable.local_name])

    with tracer.current().outermost():
        return host_operation("Assign", reset, writes=[variable], initializes=True)


def _initialized_value(self: Variable) -> Tensor:
    if self.start is None or not tracer.in_program():
        return types.identity(self)
    with tracer.current().outermost():
        is_set = is_variable_initialized(self)
        return branches.cond(is_set, lambda: types.identity(self), lambda: self.start)


@kernel(effect=Effect.RANDOM, differentiable=False, uses_variables=True)  # so that it is not kept
def has_value(context: Context, path: Path, name: str) -> torch.Tensor:
    state: Any = context.store
    return torch.full((), bool(path) or name in state._initialized, device=context.device)


@program("is_variable_initialized")
@entry_point
def is_variable_initialized(variable: Variable) -> Tensor:
    place = tracer.current().path_to(variable.store), variable.local_name
    args = (has_value, CONTEXT, *place)
    result: Any = tracer.emit("IsVariableInitialized", *args, shape=(), dtype=dtypes.bool_)
    result.node.meta["reads"] = [place]
    return result


@program("variables_initializer", "initialize_variables", "initializers.variables")
@entry_point
def variables_initializer(var_list: Iterable[Variable], name: str = "init") -> Operation:
    return branches.group([initializer_of(each) for each in var_list], name=name)


@program("global_variables_initializer", "initialize_all_variables")
@program("initializers.global_variables")
def global_variables_initializer() -> Operation:
    """As in TensorFlow, this wipes the networks that were loaded before it was made."""
    return variables_initializer(get_collection(GraphKeys.GLOBAL_VARIABLES))


@program("local_variables_initializer", "initialize_local_variables")
@program("initializers.local_variables")
def local_variables_initializer() -> Operation:
    return variables_initializer(get_collection(GraphKeys.LOCAL_VARIABLES))


class _VariableClass(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return entry_point(tf_variables.create_variable)(*args, **kwargs)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, Variable)


class _TensorClass(type):
    """In TensorFlow 1, neither a variable nor an operation is a tensor."""

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, Tensor) and not isinstance(instance, Variable | Operation)


# A run in which the order is given gives the same with either kind of variable.
program(
    "Variable",
    "python.ops.variables.VariableV1",
    "python.ops.variables.RefVariable",
    "python.ops.resource_variable_ops.ResourceVariable",
)(_VariableClass("Variable", (), {}))
program("Tensor")(_TensorClass("Tensor", (), {}))
program("Operation")(Operation)

_MEMBERS: dict[type, dict[str, Any]] = {
    Tensor: {
        "eval": _evaluate,
        "graph": property(_graph),
        "session_for": staticmethod(for_program),
    },
    Operation: {"run": _evaluate},
    Variable: {
        "eval": lambda self, session=None: _evaluate(self, None, session),
        "load": _load,
        "initializer": property(entry_point(initializer_of)),
        "initial_value": property(lambda self: self.start),
        "initialized_value": _initialized_value,
    },
}
for _kind, _members in _MEMBERS.items():
    for _name, _member in _members.items():
        setattr(_kind, _name, _member)

# An operator finds its graph as a function does.
for _kind in (Tensor, Variable):
    for _name, _member in list(vars(_kind).items()):
        is_op = getattr(_member, "__module__", "").startswith("torchtfutil.compat.ops.")
        if is_op and _name != "__eq__":
            setattr(_kind, _name, entry_point(_member, _name))
