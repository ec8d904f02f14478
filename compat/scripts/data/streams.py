"""What each transformation of a dataset does to the elements, as a generator."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from torchtfutil.compat.scripts.data import elements
from torchtfutil.compat.scripts.data.buffers import Buffer, new_thread
from torchtfutil.compat.scripts.data.dataset_functions import BoundFunction
from torchtfutil.compat.scripts.data.elements import Element
from torchtfutil.compat.scripts.data.stages import Item, Reading, Seed, Stage, Stream
from torchtfutil.compat.scripts.graph.tf_errors import CancelledError, OutOfRangeError

# Programs ask to prefetch gigabytes of tiny elements, which would only slow the training down.
_MOST_PREFETCHED, _MOST_PREFETCHED_BYTES = 1024, 2**27
_AUTOTUNED = 4
# Threads that do less than this for an element only wait for each other.
_SECONDS_WORTH_A_THREAD, _TIMED_ELEMENTS = 1e-3, 8


def attempt(function: Callable[..., Any], item: Any, *args: Any) -> Any:
    """`function(item, *args)`, or the error that takes its place."""
    if isinstance(item, Exception):
        return item
    try:
        return function(item, *args)
    except Exception as error:
        return error


def guarded(reading: Reading, items: Iterable[Item]) -> Stream:
    """A source's items. An error is its last item, and the end of the lifetime stops it."""
    try:
        for item in items:
            reading.lifetime.check()
            yield item
    except CancelledError:
        raise
    except Exception as error:
        yield error


def single(reading: Reading, element: Element) -> Stream:
    yield element


def slices(reading: Reading, element: Item) -> Stream:
    rows = attempt(elements.rows, element)
    return guarded(reading, [rows] if isinstance(rows, Exception) else rows)


def numbers(reading: Reading, start: int, stop: int, step: int) -> Stream:
    return guarded(reading, ((torch.tensor(each),) for each in range(start, stop, step)))


def unchanged(reading: Reading, source: Stage) -> Stream:
    return source.open(reading)


def mapped(reading: Reading, source: Stage, function: BoundFunction, calls: int) -> Stream:
    items, calls = source.open(reading), _AUTOTUNED if calls < 0 else calls
    results: Stream = (attempt(function, item) for item in items)
    if calls > 1 and not function.is_seeded:
        results = _in_threads_if_slow(reading, items, function, calls)
    # As in TensorFlow, a function ends its dataset by raising OutOfRangeError.
    return itertools.takewhile(lambda item: not isinstance(item, OutOfRangeError), results)


def _in_threads_if_slow(
    reading: Reading, items: Stream, function: BoundFunction, calls: int
) -> Stream:
    quickest = float("inf")
    for item in itertools.islice(items, _TIMED_ELEMENTS):
        start = time.perf_counter()
        result = attempt(function, item)
        quickest = min(quickest, time.perf_counter() - start)
        yield result
    if quickest < _SECONDS_WORTH_A_THREAD or quickest == float("inf"):
        yield from (attempt(function, item) for item in items)
        return
    lanes = [(reading.lifetime.buffer(1), reading.lifetime.buffer(1)) for _ in range(calls)]
    try:
        for tasks, results in lanes:
            work = (attempt(function, item) for item in _drained(reading, tasks))
            new_thread(_fill, results, work).start()
        answers = itertools.cycle([_drained(reading, results) for _, results in lanes])
        count = 0
        for count, item in enumerate(items, 1):
            lanes[(count - 1) % calls][0].put([item])
            if count >= calls:
                yield next(next(answers))
        yield from map(next, itertools.islice(answers, min(count, calls - 1)))
    finally:
        for buffer in itertools.chain(*lanes):
            buffer.close()


def filtered(reading: Reading, source: Stage, predicate: BoundFunction) -> Stream:
    for item in source.open(reading):
        verdict = attempt(predicate, item)
        if isinstance(verdict, Exception):
            yield verdict
        elif verdict[0]:
            yield item


def interleaved(
    reading: Reading, source: Stage, function: BoundFunction, cycle: int, block: int
) -> Stream:
    inputs = enumerate(source.open(reading))
    lanes: list[Stream | None] = [None] * cycle
    has_inputs = True
    for place in itertools.cycle(range(cycle)):
        if lanes[place] is None and (following := next(inputs, None)):
            made = attempt(function, following[1])
            is_error = isinstance(made, Exception)
            lanes[place] = iter([made]) if is_error else made[0].open(reading.in_pass(following[0]))
        elif lanes[place] is None:
            has_inputs = False
        count = 0
        for item in itertools.islice(lanes[place] or (), block):
            count += 1
            yield item
        if count < block:
            lanes[place] = None
        if not (has_inputs or any(lanes)):
            return


def zipped(reading: Reading, *sources: Stage) -> Stream:
    if reading.share:
        reading = replace(reading, share=replace(reading.share, is_aligned=True))
    for items in zip(*(each.open(reading) for each in sources), strict=False):
        errors = [each for each in items if isinstance(each, Exception)]
        yield errors[0] if errors else sum(items, ())


def concatenated(reading: Reading, *sources: Stage) -> Stream:
    for each in sources:
        yield from each.open(reading)


def shuffled(reading: Reading, source: Stage, size: int, seed: Seed, each_pass: bool) -> Stream:
    draws, pool = seed.draws(reading.entropy, reading.passes if each_pass else ()), list[Item]()

    def drawn() -> Item:
        index = draws.randrange(len(pool))
        pool[index], pool[-1] = pool[-1], pool[index]
        return pool.pop()

    for item in source.open(reading):
        if isinstance(item, Exception):
            yield item
            continue
        pool.append(item)
        if len(pool) >= size:
            yield drawn()
    while pool:
        yield drawn()


def repeated(reading: Reading, source: Stage, count: int) -> Stream:
    """A rank's share moves on with each pass, so that in time it sees every element."""
    share, empty_passes = reading.share, 0
    if share and count < 0:
        share = replace(share, length=1, is_endless=True)
    for number in itertools.count() if count < 0 else range(count):
        reading.lifetime.check()
        empty_passes += 1
        own = replace(reading.in_pass(number), share=share and share.moved_on(number))
        for item in source.open(own):
            empty_passes = 0
            yield item
        if count < 0 and empty_passes >= (share.ranks if share else 1):
            return


def sliced(reading: Reading, source: Stage, start: int, stop: int | None, step: int) -> Stream:
    items, index = source.open(reading), 0
    while index != stop and (item := next(items, None)) is not None:
        if isinstance(item, Exception):
            yield item
            continue
        if index >= start and (index - start) % step == 0:
            yield item
        index += 1


def batched(
    reading: Reading,
    source: Stage,
    size: int,
    drops_remainder: bool,
    stack: Callable[[Sequence[Element]], Element] = elements.stacked,
) -> Stream:
    if (share := reading.share) and share.is_endless:  # so that no pass ends in a new short batch
        reading = replace(reading, share=replace(share, length=share.length * size))
    rows: list[Element] = []
    for item in source.open(reading):
        if isinstance(item, Exception):
            rows = []
            yield item
            continue
        rows.append(item)
        if len(rows) == size:
            batch, rows = attempt(stack, rows), []
            yield batch
    if rows and not drops_remainder:
        yield attempt(stack, rows)


def unbatched(reading: Reading, source: Stage) -> Stream:
    for item in source.open(reading):
        yield from slices(reading, item)


def cached(reading: Reading, source: Stage, kept: dict[Any, list[Item]]) -> Stream:
    """Only a pass that has reached the end is kept."""
    if reading.share in kept:
        yield from kept[reading.share]
        return
    items = []
    for item in source.open(reading):
        items.append(item)
        yield item
    kept[reading.share] = items


def without_errors(reading: Reading, source: Stage) -> Stream:
    return (item for item in source.open(reading) if not isinstance(item, Exception))


def prefetched(reading: Reading, source: Stage, size: int) -> Stream:
    if size == 0:
        yield from source.open(reading)
        return
    size = min(_AUTOTUNED if size < 0 else size, _MOST_PREFETCHED)
    buffer = reading.lifetime.buffer(size)

    def measured() -> Stream:
        for item in source.open(reading):
            weight = 0 if isinstance(item, Exception) else sum(x.nbytes for x in item)
            buffer.capacity = min(size, 1 + _MOST_PREFETCHED_BYTES // (weight + 1))
            yield item

    try:
        new_thread(_fill, buffer, measured()).start()
        yield from _drained(reading, buffer)
    finally:
        buffer.close()


@dataclass(frozen=True)
class _Failure:
    """An error that has ended a thread's stream, unlike one that takes an element's place."""

    error: BaseException


def _fill(buffer: Buffer, items: Stream) -> None:
    with contextlib.suppress(CancelledError):  # nobody reads any more
        try:
            for item in items:
                buffer.put([item])
        except BaseException as error:  # such as `sys.exit` in a generator
            buffer.put([_Failure(error)])
    buffer.finish()


def _drained(reading: Reading, buffer: Buffer) -> Stream:
    while taken := buffer.take(1):
        if isinstance(taken[0], _Failure):
            raise taken[0].error
        yield taken[0]
    reading.lifetime.check()
