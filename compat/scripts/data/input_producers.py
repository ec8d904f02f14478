"""`tf.train`'s functions that make a queue and its runner: input producers, and batches."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from torchtfutil.compat.ir import dtypes
from torchtfutil.compat.ir.fx_nodes import needed_for
from torchtfutil.compat.ops import arithmetic, arrangement, creation, gathers, tf_variables, types
from torchtfutil.compat.ops.registry import ending_in
from torchtfutil.compat.ops.tf_scopes import name_scope
from torchtfutil.compat.scripts.data.dataset_functions import has_seeded_draws
from torchtfutil.compat.scripts.data.dataset_nodes import seed_of
from torchtfutil.compat.scripts.data.elements import Spec
from torchtfutil.compat.scripts.data.queue_runners import QueueRunner, add_queue_runner
from torchtfutil.compat.scripts.data.queues import (
    FIFOQueue,
    PaddingFIFOQueue,
    QueueBase,
    RandomShuffleQueue,
)
from torchtfutil.compat.scripts.data.sparse_tensors import refuse_sparse
from torchtfutil.compat.scripts.data.stages import common_entropy
from torchtfutil.compat.scripts.graph.array_values import from_array
from torchtfutil.compat.scripts.graph.host_calls import host_operation, host_tensors
from torchtfutil.compat.scripts.graph.session_state import SessionState
from torchtfutil.compat.scripts.graph.tf_errors import InvalidArgumentError, OutOfRangeError
from torchtfutil.compat.scripts.program_names import program
from torchtfutil.compat.scripts.system.file_system import matching_files
from torchtfutil.compat.scripts.train import summary_ops
from torchtfutil.compat.trace import Tensor, convert
from torchtfutil.state.collection_store import GraphKeys


@program("train.match_filenames_once", "io.match_filenames_once")
def match_filenames_once(pattern: Any, name: str | None = None) -> Tensor:
    """Each session looks once, when it first needs the names."""

    def look(state: SessionState, patterns: Any) -> tuple[Any]:
        paths = state.resource(look, lambda: matching_files(patterns.tolist()))
        return (from_array(paths, dtypes.string, state.device),)

    results, patterns = [((None,), dtypes.string)], convert(pattern, dtypes.string)
    return host_tensors("MatchingFiles", look, patterns, results=results, name=name)[0]


@program("train.limit_epochs")
def limit_epochs(tensor: Any, num_epochs: Any = None, name: str | None = None) -> Any:
    if num_epochs is None:
        return tensor
    if num_epochs <= 0:
        raise ValueError(f"num_epochs must be > 0, not {num_epochs}.")

    def count(state: SessionState) -> None:
        if (value := state.value_of(epochs)) >= num_epochs:
            raise OutOfRangeError.of(f"Reached limit of {num_epochs}")
        value.add_(1)

    with name_scope(name, "limit_epochs"):
        zero, local = convert(0, dtypes.int64), [GraphKeys.LOCAL_VARIABLES]
        epochs = tf_variables.create_variable(zero, False, local, name="epochs")
        counted = host_operation("CountUpTo", count, reads=[epochs], writes=[epochs])
        assert counted.node is not None
        return types.identity_after([counted.node], tensor)


class _Producer(NamedTuple):
    """The parameters that all input producers have."""

    num_epochs: Any = None
    shuffle: bool = True
    seed: Any = None
    capacity: int = 32
    shared_name: Any = None
    name: str | None = None
    cancel_op: Any = None


@program("train.input_producer")
def input_producer(
    input_tensor: Any,
    element_shape: Any = None,
    num_epochs: Any = None,
    shuffle: bool = True,
    seed: Any = None,
    capacity: int = 32,
    shared_name: Any = None,
    summary_name: str | None = None,
    name: str | None = None,
    cancel_op: Any = None,
) -> FIFOQueue:
    with name_scope(name, "input_producer"):
        rows = convert(input_tensor)
        sizes = Spec.of(rows).sliced().shape.merge_with(element_shape)
        queue = FIFOQueue(capacity, [rows.dtype], [sizes], shared_name=shared_name)
        # One pass in order is an evaluation, which every rank reads whole.
        queue._is_dealt = bool(shuffle) or num_epochs != 1
        seeds = seed_of(seed, "RandomShuffle")

        def permuted(state: SessionState, values: Any, *seed: Any) -> tuple[Any]:
            if not len(values):
                raise InvalidArgumentError.of(f"The input producer {queue.name} has no input.")
            if not shuffle:
                return (values,)
            entropy, epochs = state.resource(
                permuted, lambda: (common_entropy(queue.name), itertools.count())
            )
            order = list(range(len(values)))
            seeds.value(state, seed).draws(entropy, (next(epochs),)).shuffle(order)
            return (values[torch.tensor(order)],)

        results = [(rows.static_shape, rows.dtype)]
        (rows,) = host_tensors("RandomShuffle", permuted, rows, *seeds.inputs, results=results)
        enqueue = queue.enqueue_many([limit_epochs(rows, num_epochs)])
        add_queue_runner(QueueRunner(queue, [enqueue], cancel_op=cancel_op))
        if summary_name is not None:
            _summarize(summary_name, queue)
        return queue


def _produced(rows: Tensor, options: _Producer) -> FIFOQueue:
    summary = f"fraction_of_{options.capacity}_full"
    return input_producer(rows, [], summary_name=summary, **options._asdict())


@program("train.string_input_producer")
@ending_in(_Producer)
def string_input_producer(string_tensor: Any, options: _Producer) -> FIFOQueue:
    if not isinstance(string_tensor, Tensor) and not len(string_tensor):
        raise ValueError("string_input_producer requires a non-null input tensor")
    return _produced(convert(string_tensor, dtypes.string), options)


@program("train.range_input_producer")
@ending_in(_Producer)
def range_input_producer(limit: Any, options: _Producer) -> FIFOQueue:
    return _produced(creation.range_(limit), options)


@program("train.slice_input_producer")
@ending_in(_Producer)
def slice_input_producer(tensor_list: Any, options: _Producer) -> list[Tensor]:
    with name_scope(options.name, "input_producer"):
        refuse_sparse(tensor_list, "slice_input_producer")
        if not (given := [convert(each) for each in tensor_list]):
            raise ValueError("Expected at least one tensor in slice_input_producer().")
        places = creation.range_(arrangement.shape_of(given[0])[0])
        index = _produced(places, options._replace(name=None)).dequeue()
        return [gathers.gather(each, index) for each in given]


class _Batching(NamedTuple):
    """The parameters that all batches end with."""

    enqueue_many: bool = False
    shapes: Any = None
    dynamic_pad: bool = False
    allow_smaller_final_batch: bool = False
    shared_name: Any = None
    name: str | None = None


def _shuffled_batching(
    enqueue_many: bool = False,
    shapes: Any = None,
    allow_smaller_final_batch: bool = False,
    shared_name: Any = None,
    name: str | None = None,
) -> _Batching:
    last = (allow_smaller_final_batch, shared_name, name or "shuffle_batch")
    return _Batching(enqueue_many, shapes, False, *last)


@program("train.batch")
@ending_in(_Batching)
def batch(
    tensors: Any, batch_size: Any, num_threads: int = 1, capacity: int = 32, *, options: _Batching
) -> Any:
    return _batch([tensors], batch_size, num_threads, _in_order(capacity, options), options)


@program("train.batch_join")
@ending_in(_Batching)
def batch_join(
    tensors_list: Any, batch_size: Any, capacity: int = 32, *, options: _Batching
) -> Any:
    options = options._replace(name=options.name or "batch_join")
    return _batch(tensors_list, batch_size, 1, _in_order(capacity, options), options)


@program("train.shuffle_batch")
@ending_in(_shuffled_batching)
def shuffle_batch(
    tensors: Any,
    batch_size: Any,
    capacity: int,
    min_after_dequeue: int,
    num_threads: int = 1,
    seed: Any = None,
    *,
    options: _Batching,
) -> Any:
    make = partial(RandomShuffleQueue, capacity, min_after_dequeue, seed=seed)
    return _batch([tensors], batch_size, num_threads, make, options)


@program("train.shuffle_batch_join")
@ending_in(_shuffled_batching)
def shuffle_batch_join(
    tensors_list: Any,
    batch_size: Any,
    capacity: int,
    min_after_dequeue: int,
    seed: Any = None,
    *,
    options: _Batching,
) -> Any:
    make = partial(RandomShuffleQueue, capacity, min_after_dequeue, seed=seed)
    return _batch(tensors_list, batch_size, 1, make, options)


def _in_order(capacity: int, options: _Batching) -> Callable[..., QueueBase]:
    return partial(PaddingFIFOQueue if options.dynamic_pad else FIFOQueue, capacity)


def _batch(
    sources: Sequence[Any],
    size: Any,
    threads: int,
    make_queue: Callable[..., QueueBase],
    options: _Batching,
) -> Any:
    """Each source is a list or a dict of tensors, and gets threads of its own."""
    refuse_sparse(sources, "tf.train.batch or its kin")
    keys = sorted(sources[0]) if sources and isinstance(sources[0], dict) else None
    with name_scope(options.name, "batch"):
        rows = [[convert(x[k]) for k in keys] if keys else list(map(convert, x)) for x in sources]
        if not (rows and rows[0]):
            raise ValueError("Expected at least one tensor in batch().")
        specs = [Spec.of(x).sliced() if options.enqueue_many else Spec.of(x) for x in rows[0]]
        sizes = [each.shape for each in specs] if options.shapes is None else options.shapes
        queue = make_queue([each.dtype for each in specs], sizes, shared_name=options.shared_name)
        enqueue = queue.enqueue_many if options.enqueue_many else queue.enqueue
        enqueues = [enqueue(each) for each in rows]
        if has_seeded_draws(needed_for(each.node for each in enqueues if each.node)):
            threads = 1
        add_queue_runner(QueueRunner(queue, enqueues * threads))
        over = f"over_{queue._reserve}_" if isinstance(queue, RandomShuffleQueue) else ""
        _summarize(f"fraction_{over}of_{queue._capacity - queue._reserve}_full", queue)
        dequeue = queue.dequeue_up_to if options.allow_smaller_final_batch else queue.dequeue_many
        results = dequeue(size)
    if keys is None:
        return results
    return dict(zip(keys, results if len(keys) > 1 else [results], strict=True))


def _summarize(name: str, queue: QueueBase) -> None:
    filled = types.cast(arithmetic.maximum(queue.size() - queue._reserve, 0), dtypes.float32)
    summary_ops.scalar(name, filled / float(queue._capacity - queue._reserve))
