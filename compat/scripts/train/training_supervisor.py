"""`tf.train.Supervisor`: it starts a session, and saves and summarizes it from threads."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torchtfutil.base import process_group
from torchtfutil.compat.ops.neural.collections import get_collection
from torchtfutil.compat.scripts.data.coordinator import Coordinator, LooperThread
from torchtfutil.compat.scripts.graph.program_graph import default_graph
from torchtfutil.compat.scripts.program_names import program
from torchtfutil.compat.scripts.train import session_hooks, session_starts
from torchtfutil.compat.scripts.train.event_files import FileWriter
from torchtfutil.compat.scripts.train.session_hooks import log_session
from torchtfutil.state.collection_store import GraphKeys

USE_DEFAULT = 0
_LONGEST_WAIT = 60  # seconds


def _named_global_step() -> Any:
    found = get_collection(GraphKeys.GLOBAL_VARIABLES, "global_step:0$")
    return next((x for x in found if x.dtype.is_integer), None)


_DEFAULTS = session_starts.DEFAULTS | {"global_step": (GraphKeys.GLOBAL_STEP, _named_global_step)}


def _or_default(name: str, given: Any) -> Any:
    if given is not USE_DEFAULT:
        return given
    return next(iter(session_starts.collected(*_DEFAULTS[name])), None)


class _ServiceLock:
    """Lets a timed save or summary happen only between the runs of the thread that trains.

    A checkpoint then holds one step's values, and no weight changes under a summary's gradient.
    """

    def __init__(self, session: Any) -> None:
        self._run, self._trainer = session.run, threading.current_thread()
        self._queue, self._lock = threading.Lock(), threading.RLock()
        session.run = self.run

    @contextmanager
    def _held(self, timeout: float) -> Iterator[None]:
        with ExitStack() as held:
            with ExitStack() as waiting:  # whoever waits is next, so that neither starves
                if self._queue.acquire(timeout=timeout):
                    waiting.callback(self._queue.release)
                if self._lock.acquire(timeout=timeout):
                    held.callback(self._lock.release)
            yield

    def run(self, *args: Any, **options: Any) -> Any:
        if threading.current_thread() is not self._trainer:
            return self._run(*args, **options)
        # The wait has a limit, since a summary may be waiting for what this run enqueues.
        with self._held(_LONGEST_WAIT):
            return self._run(*args, **options)

    def serve(self, service: Callable[[Any], None], session: Any) -> None:
        with self._held(-1):
            service(session)


@program("train.Supervisor")
class Supervisor:
    USE_DEFAULT = USE_DEFAULT

    def __init__(
        self,
        graph: Any = None,
        ready_op: Any = USE_DEFAULT,
        ready_for_local_init_op: Any = USE_DEFAULT,
        is_chief: bool = True,
        init_op: Any = USE_DEFAULT,
        init_feed_dict: Any = None,
        local_init_op: Any = USE_DEFAULT,
        logdir: Any = None,
        summary_op: Any = USE_DEFAULT,
        saver: Any = USE_DEFAULT,
        global_step: Any = USE_DEFAULT,
        save_summaries_secs: float = 120,
        save_model_secs: float = 600,
        recovery_wait_secs: float = 30,
        stop_grace_secs: float = 120,
        checkpoint_basename: str = "model.ckpt",
        session_manager: Any = None,
        summary_writer: Any = USE_DEFAULT,
        init_fn: Any = None,
        local_init_run_options: Any = None,
    ) -> None:
        if not is_chief:
            session_starts.refuse_cluster()
        self._graph = graph = graph or default_graph()
        with graph.as_default():
            self.ready_op = _or_default("ready_op", ready_op)
            self.init_op = _or_default("init_op", init_op)
            self.ready_for_local_init_op = _or_default(
                "ready_for_local_init_op", ready_for_local_init_op
            )
            local_init_op = _or_default("local_init_op", local_init_op)
            self.saver = _or_default("saver", saver)
            self.summary_op = _or_default("summary_op", summary_op)
            self.global_step = _or_default("global_step", global_step)
        if summary_writer is USE_DEFAULT:
            summary_writer = FileWriter(logdir) if logdir else None
        self.is_chief, self.coord, self.summary_writer = True, Coordinator(), summary_writer
        self.init_feed_dict, self._init_fn, self._grace = init_feed_dict, init_fn, stop_grace_secs
        self.save_summaries_secs, self.save_model_secs = save_summaries_secs, save_model_secs
        self._logdir = logdir
        self.save_path = os.path.join(logdir, checkpoint_basename) if logdir else None
        ops = (local_init_op, self.ready_op, self.ready_for_local_init_op)
        self.session_manager = session_manager or session_starts.SessionManager(
            *ops, graph, recovery_wait_secs, local_init_run_options
        )
        self.request_stop, self.should_stop = self.coord.request_stop, self.coord.should_stop
        self.stop_on_exception = self.coord.stop_on_exception
        self.wait_for_stop = self.coord.wait_for_stop
        graph.finalize()

    def prepare_or_wait_for_session(
        self,
        master: str = "",
        config: Any = None,
        wait_for_checkpoint: bool = False,
        max_wait_secs: float = 7200,
        start_standard_services: bool = True,
    ) -> Any:
        self.coord.clear_stop()
        session = self.session_manager.prepare_session(
            master,
            init_op=self.init_op,
            saver=self.saver,
            checkpoint_dir=self._logdir,
            wait_for_checkpoint=wait_for_checkpoint,
            max_wait_secs=max_wait_secs,
            config=config,
            init_feed_dict=self.init_feed_dict,
            init_fn=self._init_fn,
        )
        if self._logdir:
            session_hooks.write_graph_text(self._graph, self._logdir)
        if self.summary_writer:
            self.summary_writer.reopen()
            self.summary_writer.add_graph(self._graph)
        if start_standard_services:
            self.start_standard_services(session)
            self.start_queue_runners(session)
        return session

    @contextmanager
    def managed_session(
        self,
        master: str = "",
        config: Any = None,
        start_standard_services: bool = True,
        close_summary_writer: bool = True,
    ) -> Iterator[Any]:
        """An error of the block or a thread comes out at the end. The end of the data is none."""
        with ExitStack() as last:
            try:
                session = self.prepare_or_wait_for_session(
                    master, config, start_standard_services=start_standard_services
                )
                last.callback(session.close)
                yield session
            except Exception as error:
                self.request_stop(error)
            finally:
                self.stop(close_summary_writer=close_summary_writer)

    def start_standard_services(self, sess: Any) -> list[threading.Thread]:
        if not self._logdir or process_group.get_rank() != 0:
            return []
        services, timer = [], session_hooks.SecondOrStepTimer(self.save_summaries_secs or 0)

        def count_steps(session: Any) -> None:
            step = session.run(self.global_step)
            session_hooks.log_speed(self.summary_writer, self.global_step, timer, step)

        if self.summary_writer and self.global_step is not None:
            log_session(self.summary_writer, sess.run(self.global_step), "START")
            services.append((self.save_summaries_secs, count_steps))
        if self.summary_writer and self.summary_op is not None:
            services.append((self.save_summaries_secs, self._summarize))
        if self.saver:
            services.append((self.save_model_secs, self._save))
        if not (services := [(secs, service) for secs, service in services if secs]):
            return []
        lock = _ServiceLock(sess)
        return [self.loop(secs, lock.serve, (service, sess)) for secs, service in services]

    def _summarize(self, session: Any) -> None:
        self.summary_computed(session, session.run(self.summary_op))

    def _save(self, session: Any) -> None:
        step = None if self.global_step is None else session.run(self.global_step)
        self.saver.save(session, self.save_path, global_step=step)
        if self.summary_writer and step is not None:
            log_session(self.summary_writer, step, "CHECKPOINT", checkpoint_path=self.save_path)

    def start_queue_runners(self, sess: Any, queue_runners: Any = None) -> list[threading.Thread]:
        if queue_runners is None:
            queue_runners = self._graph.get_collection(GraphKeys.QUEUE_RUNNERS)
        options = {"coord": self.coord, "daemon": True, "start": True}
        return [thread for each in queue_runners for thread in each.create_threads(sess, **options)]

    def loop(
        self, timer_interval_secs: Any, target: Any, args: Any = None, kwargs: Any = None
    ) -> threading.Thread:
        return LooperThread.loop(self.coord, timer_interval_secs, target, args, kwargs)

    def stop(
        self,
        threads: Any = None,
        close_summary_writer: bool = True,
        ignore_live_threads: bool = False,
    ) -> None:
        self.coord.request_stop()
        try:
            self.coord.join(threads, self._grace, ignore_live_threads)
        finally:
            if close_summary_writer and self.summary_writer:
                log_session(self.summary_writer, None, "STOP")
                self.summary_writer.close()

    def summary_computed(self, sess: Any, summary: Any, global_step: Any = None) -> None:
        if not self.summary_writer:
            raise RuntimeError("Writing a summary needs a logdir or a summary_writer.")
        if global_step is None and self.global_step is not None:
            global_step = sess.run(self.global_step)
        self.summary_writer.add_summary(summary, global_step)
