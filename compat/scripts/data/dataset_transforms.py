"""`tf.data.experimental`, which earlier was `tf.contrib.data`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torchtfutil.compat.scripts.data import streams
from torchtfutil.compat.scripts.data.datasets import AUTOTUNE, Dataset
from torchtfutil.compat.scripts.program_names import offer

Transformation = Callable[[Dataset], Dataset]

experimental = partial(offer, "tensorflow.data.experimental tensorflow.contrib.data")
experimental("AUTOTUNE")(AUTOTUNE)


@experimental()
@offer("tensorflow.data.experimental", "map_and_batch_with_legacy_function")
def map_and_batch(
    map_func: Any,
    batch_size: Any,
    num_parallel_batches: Any = None,
    drop_remainder: Any = False,
    num_parallel_calls: Any = None,
) -> Transformation:
    if num_parallel_batches is not None and num_parallel_calls is not None:
        raise ValueError("Give num_parallel_batches or num_parallel_calls, not both.")
    calls = AUTOTUNE if num_parallel_calls is None else num_parallel_calls
    return lambda dataset: dataset.map(map_func, calls).batch(batch_size, drop_remainder)


@experimental()
def shuffle_and_repeat(buffer_size: Any, count: Any = None, seed: Any = None) -> Transformation:
    return lambda dataset: dataset.shuffle(buffer_size, seed).repeat(count)


@experimental()
def prefetch_to_device(device: Any, buffer_size: Any = None) -> Transformation:
    """An element moves to the session's device when it is read."""
    return lambda dataset: dataset.prefetch(buffer_size)


@experimental()
def copy_to_device(target_device: Any, source_device: Any = "/cpu:0") -> Transformation:
    return lambda dataset: dataset


@offer("tensorflow.contrib.data")
def batch_and_drop_remainder(batch_size: Any) -> Transformation:
    return lambda dataset: dataset.batch(batch_size, True)


@experimental()
def unbatch() -> Transformation:
    return Dataset.unbatch


@experimental()
def enumerate_dataset(start: Any = 0) -> Transformation:
    return lambda dataset: dataset.enumerate(start)


@experimental()
def ignore_errors() -> Transformation:
    return lambda dataset: dataset._with_stream("IgnoreErrors", streams.without_errors)


@experimental()
def parallel_interleave(
    map_func: Any,
    cycle_length: Any,
    block_length: Any = 1,
    sloppy: Any = False,
    buffer_output_elements: Any = None,
    prefetch_input_elements: Any = None,
) -> Transformation:
    """The order is always the strict one, which `sloppy` allows too."""
    return lambda dataset: dataset.interleave(map_func, cycle_length, block_length)
