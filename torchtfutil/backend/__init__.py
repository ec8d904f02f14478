"""odin's backend helpers: values, the training flag, functions and graph queries."""

from torchtfutil.backend.evaluation import eval
from torchtfutil.backend.function import Function
from torchtfutil.backend.graph_queries import (
    get_all_operations,
    get_operation_footprint,
    get_operationID,
    save_graph,
)
from torchtfutil.backend.operations import Operation
from torchtfutil.backend.session_values import (
    get_value,
    initialize_all_variables,
    is_training,
    set_training,
    set_value,
    tied_session,
)
from torchtfutil.checkpoints.roles import add_roles, get_roles, restore_variables, save_variables
from torchtfutil.towers.specs import TensorSpec

__all__ = [
    "Function",
    "Operation",
    "TensorSpec",
    "add_roles",
    "eval",
    "get_all_operations",
    "get_operationID",
    "get_operation_footprint",
    "get_roles",
    "get_value",
    "initialize_all_variables",
    "is_training",
    "restore_variables",
    "save_graph",
    "save_variables",
    "set_training",
    "set_value",
    "tied_session",
]
