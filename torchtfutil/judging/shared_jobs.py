"""Work that the ranks share, with the results that one process would get."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from torchtfutil.base import process_group
from torchtfutil.base.errors import Error
from torchtfutil.base.progress import with_progress

Result = TypeVar("Result")
#: Is called before each job. What it raises on any rank ends the work on all.
before_job: ContextVar[Callable[[], None] | None] = ContextVar("before_job", default=None)


class _FailedElsewhere(Error):
    pass


@contextmanager
def together() -> Iterator[None]:
    """If the block fails on one rank it fails on all, so none is left waiting for a message.

    Inside it, the ranks may talk only through `exchange`.
    """
    try:
        yield
    except _FailedElsewhere:
        raise
    except Exception as error:
        process_group.gather((None, f"Rank {process_group.get_rank()} failed: {error}"))
        raise
    exchange(None)


def exchange(value: Result) -> list[Result]:
    """Every rank's value, which must be on the CPU."""
    outcomes = process_group.gather((value, ""))
    for _, failure in outcomes:
        if failure:
            raise _FailedElsewhere(failure)
    return [value for value, _ in outcomes]


def shared(
    job: Callable[[range], Result], count: int, size: int, label: str = ""
) -> Iterator[Result]:
    """`job` of each `size` numbers below `count`, in order. Every rank gets all results."""
    rank, ranks, check = process_group.get_rank(), process_group.get_world_size(), before_job.get()
    starts = range(0, count, size * ranks)
    has_bar = label and len(starts) > 1 and rank == 0 and check is None  # a run has its own bar
    for start in with_progress(starts, len(starts), label) if has_bar else starts:
        if check:
            check()
        numbers = range(count)[start + rank * size :][:size]
        for results in exchange([job(numbers)] if numbers else []):
            yield from results
