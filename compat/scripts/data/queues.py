"""`tf.FIFOQueue` and its kin. A queue's contents belong to a session."""

import itertools
import math
import threading
import zlib
from collections.abc import Callable, Sequence
from typing import Any

from torchtfutil.base.known_values import known
from torchtfutil.base.process_group import get_rank, get_world_size
from torchtfutil.compat.ir import dtypes as types
from torchtfutil.compat.ir.shapes import TensorShape, as_shape
from torchtfutil.compat.ops.gradients import listed
from torchtfutil.compat.ops.types import get_static_value
from torchtfutil.compat.scripts.data import elements
from torchtfutil.compat.scripts.data.buffers import Buffer
from torchtfutil.compat.scripts.data.dataset_nodes import Operand, seed_of
from torchtfutil.compat.scripts.data.elements import Element, Spec
from torchtfutil.compat.scripts.data.sparse_tensors import refuse_sparse
from torchtfutil.compat.scripts.data.stages import common_entropy
from torchtfutil.compat.scripts.graph.array_values import from_array
from torchtfutil.compat.scripts.graph.host_calls import host_operation, host_tensors
from torchtfutil.compat.scripts.graph.session_state import SessionState
from torchtfutil.compat.scripts.graph.tf_errors import InvalidArgumentError, OutOfRangeError
from torchtfutil.compat.scripts.program_names import program
from torchtfutil.compat.trace import Operation, Tensor, convert, tracer
from torchtfutil.compat.trace.conversion import as_int

Take = Callable[[int, int], list[Any]]  # as `Buffer.take`


class Dealer:
    """Every rank takes the same items, and keeps one of each round.

    Which one depends only on the round's number, so that two queues in one order stay aligned.
    """

    def __init__(self) -> None:
        self._rounds, self._lock = itertools.count(), threading.Lock()

    def take(self, take: Take, count: int, least: int) -> list[Any]:
        ranks = get_world_size()
        with self._lock:
            items = take(count * ranks, least * ranks)
            starts = range(0, len(items) - ranks + 1, ranks)
            turns = [get_rank() + zlib.crc32(b"%d" % next(self._rounds)) for _ in starts]
        return [items[start + turn % ranks] for start, turn in zip(starts, turns, strict=True)]


class Contents(Buffer):
    #: The error of a runner that has no coordinator to report it to.
    failure: BaseException | None = None

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.dealer = Dealer()


@program("QueueBase", "queue.QueueBase", "io.QueueBase")
class QueueBase:
    _reserve, _pads = 0, False
    _seed: Operand | None = None
    #: Set by an input producer, whose items are the same on all ranks.
    _is_dealt = False

    def __init__(
        self, capacity: Any, dtypes: Any, shapes: Any, names: Any, shared_name: Any, name: str
    ) -> None:
        self.dtypes = [types.as_dtype(each) for each in listed(dtypes)]
        is_one = isinstance(shapes, TensorShape) or (
            shapes is not None and all(x is None or hasattr(x, "__index__") for x in shapes)
        )
        given = [None] * len(self.dtypes) if shapes is None else [shapes] if is_one else shapes
        self.names = None if names is None else listed(names)
        if {len(given), len(self.names or given)} != {len(self.dtypes)}:
            raise ValueError("A queue needs as many shapes and names as it has dtypes.")
        self._specs = [Spec(as_shape(x), y) for x, y in zip(given, self.dtypes, strict=True)]
        self.shapes = [each.shape for each in self._specs]
        is_known = all(
            x.ndims is not None if self._pads else x.is_fully_defined() for x in self.shapes
        )
        if shapes is not None and not is_known:
            raise ValueError(f"All shapes must be fully defined: {self.shapes}")
        self._capacity = math.inf if capacity < 0 else int(capacity)
        self._trace = tracer.current()
        self.name = self._trace.unique_path(name)
        self._key = ("queue", shared_name or self.name)

    def enqueue(self, vals: Any, name: str | None = None) -> Operation:
        return self._enqueue(vals, name or "enqueue", is_many=False)

    def enqueue_many(self, vals: Any, name: str | None = None) -> Operation:
        return self._enqueue(vals, name or "EnqueueMany", is_many=True)

    def dequeue(self, name: str | None = None) -> Any:
        def take(state: SessionState) -> Element:
            return elements.delivered(self._take(state, 1, 1)[0], self._specs, state.device)

        return self._named(self._tensors("QueueDequeueV2", take, self._specs, name))

    def dequeue_many(self, n: Any, name: str | None = None) -> Any:
        return self._dequeue_batch(n, name, may_be_short=False)

    def dequeue_up_to(self, n: Any, name: str | None = None) -> Any:
        return self._dequeue_batch(n, name, may_be_short=True)

    def close(self, cancel_pending_enqueues: bool = False, name: str | None = None) -> Operation:
        def finish(state: SessionState) -> None:
            self._contents(state).finish(cancel_pending_enqueues)

        with tracer.tracing(self._trace):
            return host_operation("QueueCloseV2", finish, name=name)

    def size(self, name: str | None = None) -> Tensor:
        return self._measure("QueueSizeV2", len, types.int32, name)

    def is_closed(self, name: str | None = None) -> Tensor:
        return self._measure("QueueIsClosedV2", lambda x: x.is_closed, types.bool_, name)

    def _contents(self, state: SessionState) -> Contents:
        def make() -> Contents:
            seed = self._seed and self._seed.value(state, ())
            draws = seed.draws(common_entropy(self.name)) if seed else None
            return Contents(self._capacity, self._reserve, draws)

        return state.resource(self._key, make)

    def _enqueue(self, vals: Any, name: str, is_many: bool) -> Operation:
        refuse_sparse(vals, "a queue")
        if isinstance(vals, dict) != (self.names is not None) or (
            self.names and sorted(vals) != sorted(self.names)
        ):
            raise ValueError(f"This queue takes {self.names or 'a list'}, but was given {vals}.")
        given = [vals[key] for key in self.names] if self.names else listed(vals)

        def put(state: SessionState, values: Any) -> None:
            element = elements.owned(values)
            self._check([each.shape[is_many:] for each in element], InvalidArgumentError.of)
            rows = elements.rows(element) if is_many else [element]
            self._contents(state).put(rows)

        with tracer.tracing(self._trace):
            values = [convert(x, y) for x, y in zip(given, self.dtypes, strict=False)]
            specs = [Spec.of(x).sliced() if is_many else Spec.of(x) for x in values]
            self._check([each.sizes for each in specs], ValueError)
            return host_operation("QueueEnqueueV2", put, values, name=name)

    def _check(self, given: Sequence[Any], error: Callable[[str], Exception]) -> None:
        pairs = zip(self._specs, given, strict=False)
        fitting = (x.sizes == y or x.shape.is_compatible_with(y) for x, y in pairs)
        if len(given) != len(self._specs) or not all(fitting):
            wanted, found = (
                ", ".join(str(TensorShape(x)) for x in y) for y in (self.shapes, given)
            )
            raise error(f"The queue {self.name} takes the shapes {wanted}, but was given {found}.")

    def _take(self, state: SessionState, count: int, least: int, deals: bool = True) -> list[Any]:
        contents = self._contents(state)
        if deals and self._is_dealt:
            rows = contents.dealer.take(contents.take, count, least)
        else:
            rows = contents.take(count, least)
        if not rows:
            raise contents.failure or OutOfRangeError.of(
                f"The queue {self.name} is closed and has insufficient elements (requested "
                f"{count}, current size {len(contents)})."
            )
        return rows

    def _dequeue_batch(self, n: Any, name: str | None, may_be_short: bool) -> Any:
        sizes = [each.sizes for each in self._specs]

        def take(state: SessionState, count: Any) -> Element:
            if None in sizes or (count := int(known(count))) < 1:
                raise InvalidArgumentError.of("To take many, a queue needs shapes, and n >= 1.")
            rows = self._take(state, count, 1 if may_be_short else count)
            if self._pads:  # a size that the queue fixes is the largest already
                fills = [x.new_zeros(()) for x in rows[0]]
                batch = elements.padded(rows, [[-1] * x.ndim for x in rows[0]], fills)
            else:
                batch = elements.stacked(rows)
            return elements.delivered(batch, self._specs, state.device)

        count = None if may_be_short else get_static_value(n)
        specs = [each.batched(None if count is None else int(count)) for each in self._specs]
        return self._named(self._tensors("QueueDequeueManyV2", take, specs, name, convert(n)))

    def _measure(self, op: str, function: Any, dtype: types.DType, name: str | None) -> Tensor:
        def look(state: SessionState) -> Element:
            return (from_array(function(self._contents(state)), dtype, state.device),)

        return self._tensors(op, look, [Spec((), dtype)], name)[0]

    def _tensors(
        self, op: str, function: Any, specs: list[Spec], name: str | None, *args: Any
    ) -> list[Tensor]:
        with tracer.tracing(self._trace):
            kinds = [(each.sizes, each.dtype) for each in specs]
            return host_tensors(op, function, *args, results=kinds, name=name)

    def _named(self, values: list[Tensor]) -> Any:
        if self.names:
            return dict(zip(self.names, values, strict=True))
        return values[0] if len(values) == 1 else values


@program("FIFOQueue", "queue.FIFOQueue")
class FIFOQueue(QueueBase):
    def __init__(
        self,
        capacity: Any,
        dtypes: Any,
        shapes: Any = None,
        names: Any = None,
        shared_name: Any = None,
        name: str = "fifo_queue",
    ) -> None:
        super().__init__(capacity, dtypes, shapes, names, shared_name, name or "fifo_queue")


@program("PaddingFIFOQueue", "queue.PaddingFIFOQueue", "io.PaddingFIFOQueue")
class PaddingFIFOQueue(FIFOQueue):
    _pads = True


@program("RandomShuffleQueue", "queue.RandomShuffleQueue", "io.RandomShuffleQueue")
class RandomShuffleQueue(QueueBase):
    def __init__(
        self,
        capacity: Any,
        min_after_dequeue: Any,
        dtypes: Any,
        shapes: Any = None,
        names: Any = None,
        seed: Any = None,
        shared_name: Any = None,
        name: str = "random_shuffle_queue",
    ) -> None:
        super().__init__(capacity, dtypes, shapes, names, shared_name, name or "shuffle_queue")
        if not 0 <= min_after_dequeue < self._capacity:
            raise ValueError(f"min_after_dequeue must be from 0 to below the capacity {capacity}.")
        seed = None if seed is None else as_int(seed)
        self._reserve, self._seed = int(min_after_dequeue), seed_of(seed, "RandomShuffleQueue")
