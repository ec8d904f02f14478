"""The bounded buffer behind every queue and every prefetch, and the threads that fill one."""

import atexit
import random
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from torchtfutil.compat.scripts.graph.tf_errors import CancelledError

_EXIT_SECONDS = 2.0
_buffers = weakref.WeakSet["Buffer"]()
_threads = weakref.WeakSet[threading.Thread]()
_lock = threading.Lock()
exiting = threading.Event()


class Buffer:
    """With `draws` it gives its items at random, and keeps `reserve` of them until it is closed."""

    def __init__(self, capacity: float, reserve: int = 0, draws: random.Random | None = None):
        self.capacity, self._reserve, self._draws = capacity, reserve, draws
        self.is_closed = self.is_cancelled = False
        self._items = deque[Any]()
        self._changed = threading.Condition()
        self._taking = threading.Lock()  # so that one caller's items follow each other
        self._waiting_puts = 0
        with _lock:
            _buffers.add(self)

    def __len__(self) -> int:
        return len(self._items)

    def put(self, items: Iterable[Any]) -> None:
        """Waits for room. A call that began before the buffer was closed goes on to its end."""
        with self._changed:
            if self.is_closed:
                raise CancelledError.of("The queue is closed.")
            self._waiting_puts += 1
            try:
                for item in items:
                    while len(self._items) >= self.capacity and not self.is_cancelled:
                        self._changed.notify_all()
                        self._changed.wait()
                    if self.is_cancelled:
                        raise CancelledError.of("Enqueue operation was cancelled.")
                    self._items.append(item)
            finally:
                self._waiting_puts -= 1
                self._changed.notify_all()

    def take(self, count: int, least: int | None = None) -> list[Any]:
        """Waits for `count` items. At the end it gives the rest, if that is `least` or more."""
        taken: list[Any] = []
        with self._taking, self._changed:
            try:
                while len(taken) < count:
                    has_ended = self.is_closed and not self._waiting_puts
                    if len(self._items) > (0 if self.is_closed else self._reserve):
                        taken.append(self._next())
                    elif has_ended:
                        break
                    else:
                        self._changed.notify_all()
                        self._changed.wait()
                if len(taken) >= (count if least is None else least):
                    taken, result = [], taken
                    return result
                return []
            finally:  # what is not given out, as after Ctrl-C, is kept for the next caller
                self._items.extendleft(reversed(taken))
                self._changed.notify_all()

    def _next(self) -> Any:
        items = self._items
        if self._draws:
            index = self._draws.randrange(len(items))
            items[0], items[index] = items[index], items[0]
        return items.popleft()

    def finish(self, cancel: bool = False) -> None:
        """Nothing more may be put in. `cancel` also ends the calls that wait for room."""
        with self._changed:
            self.is_closed, self.is_cancelled = True, self.is_cancelled or cancel
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._items.clear()
            self.finish(cancel=True)


def new_thread(function: Callable[..., Any], *args: Any) -> threading.Thread:
    """One that is yet to be started, and that never keeps Python from ending."""
    thread = threading.Thread(target=function, args=args, daemon=True, name="torchtfutil-input")
    end_at_exit(thread)
    return thread


def end_at_exit(thread: threading.Thread) -> None:
    """It must end when the buffers close, or have a method `request_stop`."""
    with _lock:
        _threads.add(thread)


@atexit.register
def _end_threads() -> None:
    """Python aborts if it shuts down while a thread is inside torch."""
    exiting.set()
    with _lock:
        buffers, threads = list(_buffers), list(_threads)
    for buffer in buffers:
        buffer.close()
    for thread in threads:
        if hasattr(thread, "request_stop"):
            thread.request_stop()
    deadline = time.monotonic() + _EXIT_SECONDS
    for thread in threads:
        if thread.is_alive():
            thread.join(max(deadline - time.monotonic(), 0))
