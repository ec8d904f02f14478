"""`tf.data.Iterator`, and its position in each session."""

import itertools
import operator
import threading
from typing import Any, NoReturn

from torchtfutil.base.process_group import get_rank, get_world_size, on_any_rank
from torchtfutil.compat.ir import dtypes
from torchtfutil.compat.ir.blocks import Context
from torchtfutil.compat.ir.fx_nodes import Unfed
from torchtfutil.compat.ir.kernel import Effect, kernel
from torchtfutil.compat.scripts.data import elements
from torchtfutil.compat.scripts.data.dataset_functions import BoundFunction
from torchtfutil.compat.scripts.data.elements import Element, Structured, flat, packed
from torchtfutil.compat.scripts.data.stages import (
    Mark,
    Reading,
    Share,
    Stage,
    Stream,
    common_entropy,
)
from torchtfutil.compat.scripts.graph import tf_errors
from torchtfutil.compat.scripts.graph.array_values import from_array
from torchtfutil.compat.scripts.graph.host_calls import host_operation, host_tensors
from torchtfutil.compat.scripts.graph.session_state import SessionState
from torchtfutil.compat.scripts.program_names import program
from torchtfutil.compat.trace import CONTEXT, Operation, Tensor, convert, tracer


class Cursor:
    """An iterator in one session. Its threads start at the first read."""

    def __init__(self, iterator: "Iterator", state: SessionState) -> None:
        self.iterator, self._state = iterator, state
        self._lock = threading.RLock()
        self._stage: Stage | None = None
        self._reading: Reading | None = None
        self._items: Stream | None = None
        self._failure: Exception | None = None
        self._number = 0  # of this initialization, among all of the iterator's

    def start(self, stage: Stage) -> None:
        self.close()  # ahead of the lock, which a waiting reader holds
        with self._lock:
            self._stage, self._items, self._failure = stage, None, None
            self._number = next(self.iterator._starts)
            self._reading = Reading(common_entropy(self.iterator._name, self._number))

    def read(self, is_training: bool) -> Element:
        with self._lock:
            if self._failure:
                raise self._failure.with_traceback(None)
            self._items = items = self._items or self._opened(is_training)
            try:
                item = next(items, None)
            except BaseException as error:  # the stream is over, which must not look like its end
                self._failure = tf_errors.AbortedError.of(
                    f"The iterator was stopped by {error!r}. Initialize or make it again."
                )
                raise
            marks = self._stage.marks if self._stage else Mark.NONE
        # Where chance decides the number of elements, the ranks have to agree on the end.
        must_ask = is_training and marks & (Mark.UNEVEN | Mark.ENDLESS) == Mark.UNEVEN
        if (must_ask and on_any_rank(item is None, self._state.device)) or item is None:
            raise tf_errors.OutOfRangeError.of("End of sequence")
        if isinstance(item, Exception):
            raise item
        return item

    def _opened(self, is_training: bool) -> Stream:
        if self._stage is None and self.iterator._one_shot is not None:
            self.start(BoundFunction(self.iterator._one_shot, self._state)(())[0])
        if self._stage is None or (reading := self._reading) is None:
            raise tf_errors.FailedPreconditionError.of(
                f"The iterator {self.iterator._name} has not been initialized. Run its "
                "initializer before asking for the next element."
            )
        if get_world_size() > 1 and self._stage.is_shared(is_training):
            share = Share(get_rank(), get_world_size()).moved_on(self._number)
            reading = Reading(reading.entropy, share, lifetime=reading.lifetime)
        return self._stage.open(reading)

    def close(self) -> None:
        if self._reading is not None:
            self._reading.lifetime.end()


@kernel(effect=Effect.STATE, differentiable=False)
def _takes_gradients(context: Context) -> bool:
    return context.reads.are_recorded


@program("data.Iterator")
class Iterator(Structured):
    def __init__(self, specs: Any, shared_name: str | None = None) -> None:
        self.element_spec, self._trace = specs, tracer.current()
        self._name = self._trace.unique_path("IteratorV2")
        self._key = ("iterator", (shared_name or self._name).encode())
        self._starts = itertools.count()
        self._one_shot: Any = None  # the block that makes its dataset
        self._initializer: Operation | None = None
        self._handle: Tensor | None = None  # names the iterator that it stands for

    @staticmethod
    def from_structure(
        output_types: Any,
        output_shapes: Any = None,
        shared_name: str | None = None,
        output_classes: Any = None,
    ) -> "Iterator":
        return Iterator(elements.specs_from(output_types, output_shapes), shared_name)

    @staticmethod
    def from_string_handle(
        string_handle: Any, output_types: Any, output_shapes: Any = None, output_classes: Any = None
    ) -> "Iterator":
        iterator = Iterator.from_structure(output_types, output_shapes)
        iterator._handle = convert(string_handle, dtypes.string)
        return iterator

    @property
    def initializer(self) -> Operation:
        if self._initializer is None:
            raise ValueError("Iterator does not have an initializer. Use make_initializer.")
        return self._initializer

    def make_initializer(self, dataset: Any, name: str | None = None) -> Operation:
        elements.require_alike(self.element_spec, dataset.element_spec)

        def start(state: SessionState, handle: Any, stage: Stage) -> None:
            self._cursor(state, handle).start(stage)

        with tracer.tracing(self._trace):
            return host_operation("MakeIterator", start, self._handle, dataset._handle, name=name)

    def get_next(self, name: str | None = None) -> Any:
        specs = flat(self.element_spec)

        def read(state: SessionState, handle: Any, is_training: bool) -> Element:
            element = self._cursor(state, handle).read(is_training)
            return elements.delivered(element, specs, state.device)

        with tracer.tracing(self._trace):
            args = (self._handle, self._trace.call(_takes_gradients, CONTEXT))
            kinds = [(spec.sizes, spec.dtype) for spec in specs]
            results = host_tensors("IteratorGetNext", read, *args, results=kinds, name=name)
        return packed(self.element_spec, results)

    def string_handle(self, name: str | None = None) -> Tensor:
        def named(state: SessionState, handle: Any) -> Element:
            key = self._cursor(state, handle).iterator._key
            return (from_array(key[1], dtypes.string, state.device),)

        with tracer.tracing(self._trace):
            options: Any = {"results": [((), dtypes.string)], "name": name}
            return host_tensors("IteratorToStringHandle", named, self._handle, **options)[0]

    def _cursor(self, state: SessionState, handle: Any) -> Cursor:
        if handle is None:
            return state.resource(self._key, lambda: Cursor(self, state))

        def missing() -> NoReturn:
            raise tf_errors.InvalidArgumentError.of(
                f"{handle.item()!r:.80} is no iterator's handle in this session. Feed the result "
                "of session.run(iterator.string_handle())."
            )

        cursor: Cursor = state.resource(("iterator", handle.item()), missing)
        try:
            elements.require_alike(self.element_spec, cursor.iterator.element_spec)
        except TypeError as error:
            raise tf_errors.InvalidArgumentError.of(str(error)) from None
        return cursor


@program("data.make_one_shot_iterator")
def make_one_shot_iterator(dataset: Any) -> Iterator:
    with tracer.tracing(trace := dataset._handle.home):
        iterator = Iterator(dataset.element_spec)
    try:
        iterator._one_shot = trace.block.outermost.extract([dataset._handle.node])
    except Unfed as error:
        raise ValueError(
            f"A one-shot iterator cannot be fed, but {error}. Use make_initializable_iterator."
        ) from None
    return iterator


@program("data.make_initializable_iterator")
def make_initializable_iterator(dataset: Any, shared_name: str | None = None) -> Iterator:
    with tracer.tracing(dataset._handle.home):
        iterator = Iterator(dataset.element_spec, shared_name)
    iterator._initializer = iterator.make_initializer(dataset)
    return iterator


for _name in ("output_types", "output_shapes", "output_classes"):
    program(f"data.get_{_name}")(operator.attrgetter(_name))
