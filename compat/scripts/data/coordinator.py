"""`tf.train.Coordinator`, which stops a program's threads together and reports the first error."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any

from torchtfutil.compat.scripts.data.buffers import end_at_exit
from torchtfutil.compat.scripts.graph.tf_errors import OutOfRangeError
from torchtfutil.compat.scripts.program_names import program

_POLL_SECONDS = 0.05


@program("train.Coordinator")
class Coordinator:
    def __init__(self, clean_stop_exception_types: Any = None) -> None:
        given = clean_stop_exception_types
        self._clean_kinds = (OutOfRangeError,) if given is None else tuple(given)
        self._stop, self._lock = threading.Event(), threading.Lock()
        self._threads: set[threading.Thread] = set()
        self._error: BaseException | None = None
        self.joined = False

    def request_stop(self, ex: Any = None) -> None:
        """`ex` is an exception, or the result of `sys.exc_info()`. Only the first call's counts."""
        error = ex[1] if isinstance(ex, tuple) else ex
        if isinstance(error, self._clean_kinds):
            error = None
        elif error is not None and not isinstance(error, BaseException):
            error = sys.exc_info()[1] or ValueError(f"{ex!r} is no exception.")
        with self._lock:
            if self.joined and error is not None:  # nobody else would hear of it
                raise error
            if not (self.joined or self._stop.is_set()):
                self._error = error
                self._stop.set()

    def clear_stop(self) -> None:
        with self._lock:
            self.joined, self._error = False, None
            self._stop.clear()

    def should_stop(self) -> bool:
        return self._stop.is_set()

    def wait_for_stop(self, timeout: float | None = None) -> bool:
        return self._stop.wait(timeout)

    @contextlib.contextmanager
    def stop_on_exception(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.request_stop(error)

    def register_thread(self, thread: threading.Thread) -> None:
        with self._lock:
            self._threads.add(thread)

    def join(
        self,
        threads: Iterable[threading.Thread] | None = None,
        stop_grace_period_secs: float = 120,
        ignore_live_threads: bool = False,
    ) -> None:
        with self._lock:
            waited = self._threads.union(threads or ())

        def alive() -> list[threading.Thread]:
            return [each for each in waited if each.is_alive()]

        while alive() and not self._stop.wait(_POLL_SECONDS):
            pass
        deadline = time.monotonic() + stop_grace_period_secs
        for thread in alive():
            thread.join(max(deadline - time.monotonic(), 0))
        with self._lock:
            self.joined, self._threads = True, set()
        self.raise_requested_exception()
        if (late := alive()) and not ignore_live_threads:
            names = " ".join(each.name for each in late)
            raise RuntimeError(f"Coordinator stopped with threads still running: {names}")

    def raise_requested_exception(self) -> None:
        if self._error is not None:
            raise self._error


@program("train.LooperThread")
class LooperThread(threading.Thread):
    """Calls `target` again and again, or `run_loop` in a subclass, until the coordinator stops."""

    def __init__(
        self,
        coord: Coordinator,
        timer_interval_secs: float | None,
        target: Any = None,
        args: Any = None,
        kwargs: Any = None,
    ) -> None:
        if not isinstance(coord, Coordinator):
            raise ValueError(f"'coord' must be a Coordinator, not {coord!r}.")
        if target is None and (args or kwargs):
            raise ValueError("'args' and 'kwargs' need a 'target'.")
        super().__init__(daemon=True)
        self._coord, self._interval = coord, timer_interval_secs or 0
        self._call = target, args or (), kwargs or {}
        coord.register_thread(self)
        end_at_exit(self)

    def request_stop(self) -> None:
        self._coord.request_stop()

    @staticmethod
    def loop(*args: Any, **kwargs: Any) -> "LooperThread":
        thread = LooperThread(*args, **kwargs)
        thread.start()
        return thread

    def run(self) -> None:
        with self._coord.stop_on_exception():
            self.start_loop()
            due = time.monotonic()
            while not self._coord.wait_for_stop(due - time.monotonic()):
                due += self._interval
                self.run_loop()
            self.stop_loop()

    def start_loop(self) -> None:
        """For a subclass."""

    def stop_loop(self) -> None:
        """For a subclass."""

    def run_loop(self) -> None:
        target, args, kwargs = self._call
        if target is not None:
            target(*args, **kwargs)
