"""What a session holds for its graph: the values of variables, iterators, queues and the like."""

import threading
import zlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch

from torchtfutil.base import host_copies
from torchtfutil.base.devices import home_of
from torchtfutil.base.process_group import get_rank
from torchtfutil.compat.ir.blocks import GraphStore
from torchtfutil.compat.scripts.graph.tf_errors import CancelledError, FailedPreconditionError
from torchtfutil.compat.trace import Variable

Resource = TypeVar("Resource")


def new_generator(seeds: tuple[int, ...], device: torch.device) -> torch.Generator:
    return torch.Generator(device).manual_seed(zlib.crc32(repr((*seeds, get_rank())).encode()))


class Turn:
    """Runs that write variables take turns, so that no thread's update is lost."""

    def __init__(self) -> None:
        self._lock, self._holder = threading.Lock(), 0

    def __enter__(self) -> None:
        self._lock.acquire()
        self._holder = threading.get_ident()

    def __exit__(self, *exception: object) -> None:
        if self._holder == threading.get_ident():  # not if it failed while it had given way
            self._holder = 0
            self._lock.release()

    def given_way(self, function: Callable[..., Any], *args: Any) -> Any:
        """Calls a function that may wait for another thread's run, or start a run itself."""
        if self._holder != threading.get_ident():
            return function(*args)
        self.__exit__()
        result = function(*args)
        self.__enter__()
        return result


class SessionState(GraphStore):
    """`shapes` is the graph's store. Its networks keep their own values."""

    def __init__(self, shapes: GraphStore, device: torch.device) -> None:
        super().__init__("")
        vars(self)["_shapes"] = shapes  # past `nn.Module`, which would take it for a layer
        self.declared_dtypes, self.device = shapes.declared_dtypes, device
        self._values: dict[str, torch.Tensor] = {}
        self._initialized: set[str] = set()
        self._resources: dict[Hashable, Any] = {}
        self._lock, self.turn = threading.RLock(), Turn()
        self._is_closed = False

    def is_trainable(self, name: str) -> bool:
        return vars(self)["_shapes"].is_trainable(name)

    def child(self, name: str) -> Any:
        return vars(self)["_shapes"].child(name)

    def variable(self, name: str) -> torch.Tensor:
        if name not in self._values:
            like = vars(self)["_shapes"].variable(name)
            with torch.inference_mode(False):  # `zeros_like` would spend a second on imports
                home = home_of(like.dtype, self.device)
                memory = torch.zeros(like.shape, dtype=like.dtype, device=home)
            self._values.setdefault(name, memory)
        return self._values[name]

    def readable(self, name: str) -> torch.Tensor:
        # As in TensorFlow, an empty variable needs no initializer.
        if name not in self._initialized and self.variable(name).numel():
            raise FailedPreconditionError.of(
                f"Attempting to use uninitialized value {name}. Run its initializer, such as "
                "tf.global_variables_initializer(), or restore it first."
            )
        return self._values[name]

    def writable(self, name: str) -> torch.Tensor:
        value = self.variable(name)
        self._initialized.add(name)
        return value

    def owner(self, variable: Variable) -> GraphStore:
        return self if variable.store is vars(self)["_shapes"] else variable.store

    def value_of(self, variable: Variable) -> torch.Tensor:
        """The live tensor, which must have been initialized."""
        return self.owner(variable).readable(variable.local_name)

    def fetched(self, variable: Variable) -> torch.Tensor:
        """Its value, on the host if that has a copy."""
        value = self.value_of(variable)
        copy = host_copies.undoubted(value) if self.owner(variable) is self else None
        return value if copy is None else copy

    def numbers_in(self, variables: Sequence[Variable]) -> list[float]:
        """Of scalars, in a run. A GPU is asked only for those that the host has not written."""
        values = [*map(self.value_of, variables)]
        if values and self.device.type != "cpu":
            values = host_copies.values_of(values, is_frozen=False)
        return [each.item() for each in values]

    def set_number(self, variable: Variable, number: float) -> None:
        memory = self.memory_of(variable)
        host_copies.write(memory, torch.tensor(number, dtype=memory.dtype, device="cpu"))

    def memory_of(self, variable: Variable) -> torch.Tensor:
        """The live tensor, which the caller is about to overwrite."""
        return self.owner(variable).writable(variable.local_name)

    def is_initialized(self, variable: Variable) -> bool:
        return self.owner(variable) is not self or variable.local_name in self._initialized

    def resource(self, key: Hashable, make: Callable[[], Resource]) -> Resource:
        """This session's object for `key`. If it has a `close` method, closing calls that."""
        with self._lock:
            if self._is_closed:  # another thread's run would wait for ever on a new queue
                raise CancelledError.of("The session has been closed.")
            if key not in self._resources:
                self._resources[key] = make()
            return self._resources[key]

    def generator(self, seeds: tuple[int, ...], number: int, device: torch.device) -> Any:
        return self.resource((seeds, number, device), lambda: new_generator(seeds, device))

    def close(self) -> None:
        with self._lock:
            resources, self._resources, self._is_closed = self._resources, {}, True
        for each in resources.values():
            if hasattr(each, "close"):
                each.close()
        self._initialized.clear()
        self._values.clear()
