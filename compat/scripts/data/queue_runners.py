"""`tf.train.QueueRunner`: threads that fill a queue by running the session."""

import contextlib
import threading
import weakref
from typing import Any

from torchtfutil.compat.ops.neural.collections import add_to_collection
from torchtfutil.compat.scripts.data.buffers import exiting, new_thread
from torchtfutil.compat.scripts.data.coordinator import Coordinator
from torchtfutil.compat.scripts.graph.program_session import chosen_session
from torchtfutil.compat.scripts.graph.tf_errors import CancelledError, OpError, OutOfRangeError
from torchtfutil.compat.scripts.program_names import program
from torchtfutil.state.collection_store import GraphKeys

_POLL_SECONDS = 0.2


@program("train.QueueRunner", "train.queue_runner.QueueRunner")
class QueueRunner:
    def __init__(
        self,
        queue: Any = None,
        enqueue_ops: Any = None,
        close_op: Any = None,
        cancel_op: Any = None,
        queue_closed_exception_types: Any = None,
    ) -> None:
        if queue is None or not enqueue_ops:
            raise ValueError("Must provide queue and enqueue_ops.")
        self.queue, self.enqueue_ops, self.name = queue, enqueue_ops, queue.name
        self.close_op = queue.close() if close_op is None else close_op
        self.cancel_op = queue.close(True) if cancel_op is None else cancel_op
        self.queue_closed_exception_types = queue_closed_exception_types or (OutOfRangeError,)
        if not all(issubclass(each, OpError) for each in self.queue_closed_exception_types):
            raise TypeError("queue_closed_exception_types must be a tuple of tf.errors' classes.")
        self.exceptions_raised: list[Exception] = []
        self._running = weakref.WeakKeyDictionary[Any, int]()  # threads, by session
        self._lock = threading.Lock()

    def create_threads(
        self, sess: Any, coord: Coordinator | None = None, daemon: bool = False, start: bool = False
    ) -> list[threading.Thread]:
        """The threads are always daemons: one that waits for room would keep Python from ending."""
        with self._lock:
            if self._running.get(sess):
                return []
            self._running[sess], self.exceptions_raised = len(self.enqueue_ops), []
        threads = [new_thread(self._fill, sess, x, coord) for x in self.enqueue_ops]
        if coord is not None:
            threads.append(new_thread(self._cancel_at_stop, sess, coord))
        for thread in threads:
            if coord is not None:
                coord.register_thread(thread)
            if start:
                thread.start()
        return threads

    def _fill(self, session: Any, enqueue: Any, coord: Coordinator | None) -> None:
        has_ended = False
        try:
            while not (_is_over(session) or (coord and coord.should_stop())):
                session.run(enqueue)
        except self.queue_closed_exception_types:
            has_ended = True
        except Exception as error:
            if not _is_over(session):
                self._report(error, session, coord)
        with self._lock:
            self._running[session] -= 1
            is_last = not self._running[session]
        if has_ended and is_last:
            _run_if_open(session, self.close_op)

    def _report(self, error: Exception, session: Any, coord: Coordinator | None) -> None:
        if coord is not None:
            coord.request_stop(error)
        elif not isinstance(error, CancelledError):
            # TensorFlow would leave the program waiting for ever.
            self.exceptions_raised.append(error)
            contents = self.queue._contents(session.state)
            contents.failure = error
            contents.finish(cancel=True)

    def _cancel_at_stop(self, session: Any, coord: Coordinator) -> None:
        while not (coord.wait_for_stop(_POLL_SECONDS) or _is_over(session)):
            pass
        _run_if_open(session, self.cancel_op)


def _is_over(session: Any) -> bool:
    return exiting.is_set() or getattr(session, "_closed", False)


def _run_if_open(session: Any, operation: Any) -> None:
    with contextlib.suppress(RuntimeError, CancelledError):  # it may close at any moment
        session.run(operation)


@program("train.add_queue_runner", "train.queue_runner.add_queue_runner")
def add_queue_runner(qr: QueueRunner, collection: str = GraphKeys.QUEUE_RUNNERS) -> None:
    add_to_collection(collection, qr)


@program("train.start_queue_runners", "train.queue_runner.start_queue_runners")
def start_queue_runners(
    sess: Any = None,
    coord: Coordinator | None = None,
    daemon: bool = True,
    start: bool = True,
    collection: str = GraphKeys.QUEUE_RUNNERS,
) -> list[threading.Thread]:
    session = chosen_session(sess)
    if not hasattr(session, "state"):  # a monitored session has started them already
        return []
    runners = session.graph.get_collection(collection)
    return [x for each in runners for x in each.create_threads(session, coord, daemon, start)]
