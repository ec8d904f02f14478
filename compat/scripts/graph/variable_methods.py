"""The ways in which a program updates a variable or a part of it."""

import operator
from collections.abc import Callable
from typing import Any

import torch

from torchtfutil.compat.ops import types
from torchtfutil.compat.ops.neural import updates
from torchtfutil.compat.ops.registry import member
from torchtfutil.compat.scripts.graph import tensor_methods  # noqa: F401 (whose members come first)
from torchtfutil.compat.scripts.graph.entry_points import entry_point
from torchtfutil.compat.scripts.graph.host_calls import host_tensors
from torchtfutil.compat.scripts.graph.session_state import SessionState
from torchtfutil.compat.scripts.graph.tf_errors import OutOfRangeError
from torchtfutil.compat.scripts.program_names import program
from torchtfutil.compat.trace import Tensor, Variable, tracer

_identity, _gather = entry_point(types.identity), entry_point(member("gather"))
_assign_part = entry_point(updates.assign_part)


def _assignment(kind: str) -> Callable[..., Tensor]:
    function = entry_point(member(kind))

    def method(
        self: Variable,
        value: Any = None,
        use_locking: Any = False,
        name: str | None = None,
        read_value: bool = True,
        delta: Any = None,
    ) -> Tensor:
        result = function(self, delta if value is None else value, name=name)
        return result if read_value else result.op

    return method


def _row_update(kind: str) -> Callable[..., Tensor]:
    def method(
        self: Variable, sparse_delta: Any, use_locking: Any = False, name: Any = None
    ) -> Any:
        function = entry_point(member(kind))
        return function(self, sparse_delta.indices, sparse_delta.values, name=name)

    return method


def _part(self: Variable, key: Any) -> Tensor:
    part = Tensor.__getitem__(self, key)
    choose = operator.itemgetter(key)
    vars(part)["assign"] = lambda value, name=None: _assign_part(self, choose, value, name)
    return part


@program("count_up_to")
@entry_point
def count_up_to(ref: Variable, limit: int, name: str | None = None) -> Tensor:
    def count(state: SessionState) -> tuple[torch.Tensor]:
        if (before := state.value_of(ref).clone()) >= limit:
            raise OutOfRangeError.of(f"{ref.name} has reached its limit of {limit}.")
        state.memory_of(ref).add_(1)
        return (before,)

    traits: Any = {"reads": [ref], "writes": [ref], "results": [((), ref.dtype)]}
    (result,) = host_tensors("CountUpTo", count, name=name, **traits)
    return result


def _read(self: Variable) -> Tensor:
    return _identity(self, name="read" if tracer.in_program() else None)


_MEMBERS: dict[str, Any] = {
    **{kind: _assignment(kind) for kind in ("assign", "assign_add", "assign_sub")},
    **{f"scatter_{x}": _row_update(f"scatter_{x}") for x in ("update", "add", "sub")},
    **{f"scatter_nd_{x}": entry_point(member(f"scatter_nd_{x}")) for x in ("update", "add", "sub")},
    "__getitem__": _part,
    "count_up_to": count_up_to,
    "sparse_read": lambda self, indices, name=None: _gather(self, indices, name=name),
    **dict.fromkeys(("read_value", "value"), _read),
}
for _name, _member in _MEMBERS.items():
    setattr(Variable, _name, _member)
