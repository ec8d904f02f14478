"""Sessions that start themselves, and call hooks around each run."""

from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any, Self

from torchtfutil.compat.scripts.data.coordinator import Coordinator
from torchtfutil.compat.scripts.data.queue_runners import start_queue_runners
from torchtfutil.compat.scripts.graph.program_graph import default_graph
from torchtfutil.compat.scripts.graph.tf_errors import OutOfRangeError
from torchtfutil.compat.scripts.program_names import program
from torchtfutil.compat.scripts.train import session_hooks as hooking
from torchtfutil.compat.scripts.train.session_starts import (
    ChiefSessionCreator,
    Scaffold,
    refuse_cluster,
)

_UNSET: Any = object()


@program("train.MonitoredSession")
class MonitoredSession:
    def __init__(
        self, session_creator: Any = None, hooks: Any = None, stop_grace_period_secs: float = 120
    ) -> None:
        self.graph, self._hooks = default_graph(), list(hooks or ())
        self._was_finalized, self._grace = self.graph.finalized, stop_grace_period_secs
        self._is_stopped = self._is_closed = False
        for hook in self._hooks:
            hook.begin()
        self._session = (session_creator or ChiefSessionCreator()).create_session()
        self._coord = Coordinator(clean_stop_exception_types=[])
        start_queue_runners(self._session, self._coord)
        for hook in self._hooks:
            hook.after_create_session(self._session, self._coord)

    def _tf_sess(self) -> Any:
        return self._session

    @property
    def _sess(self) -> Any:
        """`Saver.save` needs the plain session, which programs dig out of TensorFlow's wrappers."""
        inner = self._session
        for _ in range(2 if isinstance(self, SingularMonitoredSession) else 3):
            inner = SimpleNamespace(_sess=inner, run=self.run, graph=self.graph)
        return inner

    def run(
        self, fetches: Any, feed_dict: Any = None, options: Any = None, run_metadata: Any = None
    ) -> Any:
        if self._is_stopped or self._is_closed:
            raise RuntimeError("Run called even after should_stop requested.")
        given = hooking.SessionRunArgs(fetches, feed_dict)
        context = hooking.SessionRunContext(given, self._session)
        feeds, wanted = dict(feed_dict or {}), {}
        for index, hook in enumerate(self._hooks):
            if (request := hook.before_run(context)) is None:
                continue
            if twice := feeds.keys() & (request.feed_dict or {}).keys():
                raise RuntimeError(f"A hook feeds {twice.pop()!r}, which is fed already.")
            feeds.update(request.feed_dict or {})
            options = options or request.options
            if request.fetches is not None:
                wanted[index] = request.fetches
        result, found = self._session.run([fetches, wanted], feeds, options, run_metadata)
        for index, hook in enumerate(self._hooks):
            values = hooking.SessionRunValues(found.get(index), options, run_metadata)
            hook.after_run(context, values)
        self._is_stopped = context.stop_requested
        return result

    def should_stop(self) -> bool:
        """The error of a thread that has stopped comes out on closing."""
        return self._is_stopped or self._is_closed or self._coord.should_stop()

    def close(self) -> None:
        self._close(ends_hooks=True)

    def _close(self, ends_hooks: bool) -> None:
        if self._is_closed:
            raise RuntimeError("Session is already closed.")
        self._is_closed = True
        with ExitStack() as last:  # each step is taken even if the one before has failed
            last.callback(setattr, self.graph, "finalized", self._was_finalized)
            last.callback(self._session.close)
            last.callback(self._coord.join, None, self._grace, ignore_live_threads=True)
            last.callback(self._coord.request_stop)
            for hook in self._hooks if ends_hooks else ():
                hook.end(self._session)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> bool:
        """The end of the data is the normal end of training."""
        is_normal = error is None or isinstance(error, OutOfRangeError | StopIteration)
        self._close(ends_hooks=is_normal)
        return is_normal


@program("train.SingularMonitoredSession")
class SingularMonitoredSession(MonitoredSession):
    def __init__(
        self,
        hooks: Any = None,
        scaffold: Scaffold | None = None,
        master: str = "",
        config: Any = None,
        checkpoint_dir: Any = None,
        stop_grace_period_secs: float = 120,
        checkpoint_filename_with_path: Any = None,
    ) -> None:
        sources = (checkpoint_dir, checkpoint_filename_with_path)
        creator = ChiefSessionCreator(scaffold, master, config, *sources)
        super().__init__(creator, hooks, stop_grace_period_secs)

    raw_session = MonitoredSession._tf_sess


def _interval(secs: Any, steps: Any, default: tuple[Any, Any]) -> tuple[Any, Any] | None:
    """In seconds and in steps. `None` for never."""
    if secs is _UNSET and steps is _UNSET:
        return default
    secs, steps = (None if each is _UNSET else each for each in (secs, steps))
    return (secs, steps) if (secs or 0) > 0 or (steps or 0) > 0 else None


@program("train.MonitoredTrainingSession")
def monitored_training_session(
    master: str = "",
    is_chief: bool = True,
    checkpoint_dir: Any = None,
    scaffold: Scaffold | None = None,
    hooks: Any = None,
    chief_only_hooks: Any = None,
    save_checkpoint_secs: Any = _UNSET,
    save_summaries_steps: Any = _UNSET,
    save_summaries_secs: Any = _UNSET,
    config: Any = None,
    stop_grace_period_secs: float = 120,
    log_step_count_steps: int | None = 100,
    max_wait_secs: float = 7200,
    save_checkpoint_steps: Any = _UNSET,
    summary_dir: Any = None,
) -> MonitoredSession:
    if not is_chief:
        refuse_cluster()
    scaffold, logs = scaffold or Scaffold(), summary_dir or checkpoint_dir
    own: list[hooking.SessionRunHook] = []
    if logs and (log_step_count_steps or 0) > 0:
        own.append(hooking.StepCounterHook(log_step_count_steps, output_dir=logs))
    if logs and (every := _interval(save_summaries_secs, save_summaries_steps, (None, 100))):
        own.append(hooking.SummarySaverHook(every[1], every[0], logs, scaffold=scaffold))
    every = _interval(save_checkpoint_secs, save_checkpoint_steps, (600, None))
    if checkpoint_dir and every:
        own.append(hooking.CheckpointSaverHook(checkpoint_dir, *every, scaffold=scaffold))
    creator = ChiefSessionCreator(scaffold, master, config, checkpoint_dir)
    all_hooks = [*(chief_only_hooks or ()), *own, *(hooks or ())]
    return MonitoredSession(creator, all_hooks, stop_grace_period_secs)
