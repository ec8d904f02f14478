"""The operations of a captured graph."""

# mypy: disable-error-code="import-untyped"
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from torchtfutil.base.arrays import dtype_name
from torchtfutil.base.names import UniqueNames, join_path


@dataclass(eq=False, repr=False)
class Operation:
    """One step of a network. `shape` and `dtype` describe its result, if that is one tensor."""

    name: str
    type: str
    device: str
    inputs: list["Operation"]
    shape: list[int | None] | None
    dtype: torch.dtype | None
    #: The network that it belongs to, or the session for a variable outside networks.
    graph: Any
    control_inputs: list["Operation"] = field(default_factory=list)
    _id: int = 0  # its place in `_listed_in`
    _listed_in: Any = None

    @property
    def otype(self) -> str:
        """The same as `type`."""
        return self.type

    @property
    def node_def(self) -> Any:
        """The operation as a `NodeDef` message, with its inputs, shape and data type."""
        from tensorboard.compat.proto import node_def_pb2, types_pb2

        inputs = [x.name for x in self.inputs] + [f"^{x.name}" for x in self.control_inputs]
        node = node_def_pb2.NodeDef(name=self.name, op=self.type, device=self.device, input=inputs)
        if self.shape is not None:
            dims = [{"size": -1 if size is None else size} for size in self.shape]
            node.attr["_output_shapes"].list.shape.add(dim=dims)
        if self.dtype is not None:
            name = dtype_name(self.dtype).upper()
            name = {"FLOAT16": "HALF", "FLOAT32": "FLOAT", "FLOAT64": "DOUBLE"}.get(name, name)
            node.attr["dtype"].type = getattr(types_pb2, f"DT_{name}", types_pb2.DT_INVALID)
        return node

    def __eq__(self, other: object) -> bool:
        """Each query captures the graph anew, and gives equal operations."""
        return isinstance(other, Operation) and (other.graph, other.name) == (self.graph, self.name)

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return f"<Operation {self.name!r} type={self.type}>"


def device_name(device: torch.device) -> str:
    kind = device.type.upper() if device.type in ("cpu", "meta") else "GPU"
    return f"/device:{kind}:{device.index or 0}"


class Recorder:
    """Collects the operations of one network, under names that are unique within its scope."""

    def __init__(self, graph: Any, scope: str) -> None:
        self.operations: list[Operation] = []
        self._graph, self._scope, self._names = graph, scope, UniqueNames()
        self._variables: dict[int, Operation] = {}

    def add(
        self,
        path: str,
        kind: str,
        inputs: Iterable[Operation] = (),
        shape: Iterable[int | None] | None = None,
        dtype: torch.dtype | None = None,
    ) -> Operation:
        # A GraphDef gives colons and carets other meanings.
        name = self._names.take(re.sub(r"[:^]", "_", join_path(self._scope, path)))
        sizes, device = None if shape is None else list(shape), device_name(self._graph.device)
        operation = Operation(name, kind, device, list(inputs), sizes, dtype, self._graph)
        self.operations.append(operation)
        return operation

    def variable(self, path: str, tensor: torch.Tensor) -> Operation:
        """The operation of a variable, which is added the first time that it is asked for."""
        if id(tensor) not in self._variables:
            operation = self.add(path, "VariableV2", (), tensor.shape, tensor.dtype)
            operation.device = device_name(tensor.device)
            self._variables[id(tensor)] = operation
        return self._variables[id(tensor)]
