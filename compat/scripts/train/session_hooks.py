"""`SessionRunHook`, and the standard hooks of a monitored session."""

import logging
import os
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from torchtfutil.base import process_group
from torchtfutil.compat.ops.neural.collections import get_collection
from torchtfutil.compat.scripts.graph import graph_exports
from torchtfutil.compat.scripts.graph.program_graph import default_graph
from torchtfutil.compat.scripts.program_names import program
from torchtfutil.compat.scripts.train import summary_messages
from torchtfutil.compat.scripts.train.event_files import Event, FileWriterCache
from torchtfutil.compat.scripts.train.global_steps import get_global_step
from torchtfutil.state.collection_store import GraphKeys

_log = logging.getLogger("tensorflow")


def _public(member: Any) -> Any:
    return program(f"train.{member.__name__}", f"estimator.{member.__name__}")(member)


@_public
class SessionRunArgs(NamedTuple):
    fetches: Any
    feed_dict: Any = None
    options: Any = None


@_public
class SessionRunValues(NamedTuple):
    results: Any
    options: Any
    run_metadata: Any


@_public
@dataclass
class SessionRunContext:
    original_args: SessionRunArgs
    session: Any
    stop_requested: bool = False

    def request_stop(self) -> None:
        self.stop_requested = True


@_public
class SessionRunHook:
    def begin(self) -> None:
        """The last moment at which the graph can grow."""

    def after_create_session(self, session: Any, coord: Any) -> None:
        """The variables have their values."""

    def before_run(self, run_context: SessionRunContext) -> SessionRunArgs | None:
        """Returns what to fetch and feed besides."""

    def after_run(self, run_context: SessionRunContext, run_values: SessionRunValues) -> None:
        """Gets the results of those fetches."""

    def end(self, session: Any) -> None:
        """Not called after an error, except the end of the data."""


@_public
class CheckpointSaverListener:
    def begin(self) -> None:
        pass

    def before_save(self, session: Any, global_step_value: int) -> None:
        pass

    def after_save(self, session: Any, global_step_value: int) -> bool | None:
        """Returns whether training should stop."""

    def end(self, session: Any, global_step_value: int) -> None:
        pass


def _require_one(**options: Any) -> None:
    if sum(each is not None for each in options.values()) != 1:
        raise ValueError(f"Pass exactly one of {' and '.join(options)}.")


@_public
class SecondOrStepTimer:
    def __init__(self, every_secs: float | None = None, every_steps: int | None = None) -> None:
        _require_one(every_secs=every_secs, every_steps=every_steps)
        self._secs, self._steps = every_secs, every_steps
        self.reset()

    def reset(self) -> None:
        self._step: Any = None
        self._time = 0.0

    def should_trigger_for_step(self, step: int) -> bool:
        if self._step is None or self._step == step:
            return self._step is None
        if self._secs is None:
            return step >= self._step + self._steps
        return time.perf_counter() >= self._time + self._secs

    def update_last_triggered_step(self, step: int) -> tuple[Any, Any]:
        """Returns the seconds and the steps since the last time."""
        now = time.perf_counter()
        elapsed = (None, None) if self._step is None else (now - self._time, step - self._step)
        self._time, self._step = now, step
        return elapsed

    def last_triggered_step(self) -> int | None:
        return self._step


class _StepHook(SessionRunHook):
    """It reads the global step after a run, which needs no fetch: reading a variable is cheap."""

    def begin(self) -> None:
        self._step = get_global_step()
        if self._step is None:
            raise RuntimeError(
                f"{type(self).__name__} needs a global step. Call "
                "tf.train.get_or_create_global_step() first."
            )


def log_session(writer: Any, step: Any, status: str, **details: Any) -> None:
    writer.add_session_log(Event(session_log={"status": status, **details}).session_log, step)


def log_speed(writer: Any, variable: Any, timer: SecondOrStepTimer, step: int) -> None:
    secs, steps = timer.update_last_triggered_step(step)
    if secs:
        tag = f"{variable.name.removesuffix(':0')}/sec"
        _log.info("%s: %g", tag, steps / secs)
        if writer is not None:
            writer.add_summary(summary_messages.of_scalar(tag, steps / secs), step)


def write_graph_text(graph: Any, folder: Any) -> None:
    if process_group.get_rank() == 0:
        graph_exports.write_graph(graph, folder, "graph.pbtxt")


@_public
class StopAtStepHook(_StepHook):
    def __init__(self, num_steps: int | None = None, last_step: int | None = None) -> None:
        _require_one(num_steps=num_steps, last_step=last_step)
        self._num_steps, self._last_step = num_steps, last_step

    def after_create_session(self, session: Any, coord: Any) -> None:
        if self._last_step is None:
            self._last_step = session.run(self._step) + self._num_steps

    def after_run(self, run_context: SessionRunContext, run_values: SessionRunValues) -> None:
        if run_context.session.run(self._step) >= self._last_step:
            run_context.request_stop()


@_public
class CheckpointSaverHook(_StepHook):
    def __init__(
        self,
        checkpoint_dir: Any,
        save_secs: float | None = None,
        save_steps: int | None = None,
        saver: Any = None,
        checkpoint_basename: str = "model.ckpt",
        scaffold: Any = None,
        listeners: Any = None,
    ) -> None:
        if saver is not None and scaffold is not None:
            raise ValueError("Pass saver or scaffold, not both.")
        self._folder, self._path = checkpoint_dir, os.path.join(checkpoint_dir, checkpoint_basename)
        self._saver, self._scaffold, self._listeners = saver, scaffold, listeners or []
        self._timer = SecondOrStepTimer(save_secs, save_steps)

    def begin(self) -> None:
        super().begin()
        self._writer = FileWriterCache.get(self._folder)
        for each in self._listeners:
            each.begin()

    def after_create_session(self, session: Any, coord: Any) -> None:
        if self._saver is None:
            savers = [self._scaffold.saver] if self._scaffold else get_collection(GraphKeys.SAVERS)
            if len(savers) != 1:
                raise RuntimeError(f"The graph has {len(savers)} savers. Give the hook one.")
            self._saver = savers[0]
        write_graph_text(session.graph, self._folder)
        self._save(session, session.run(self._step))

    def after_run(self, run_context: SessionRunContext, run_values: SessionRunValues) -> None:
        step = run_context.session.run(self._step)
        if self._timer.should_trigger_for_step(step) and self._save(run_context.session, step):
            run_context.request_stop()

    def end(self, session: Any) -> None:
        if (step := session.run(self._step)) != self._timer.last_triggered_step():
            self._save(session, step)
        for each in self._listeners:
            each.end(session, step)

    def _save(self, session: Any, step: int) -> bool:
        """Returns whether a listener wants to stop."""
        _log.info("Saving checkpoints for %d into %s.", step, self._path)
        self._timer.update_last_triggered_step(step)
        for each in self._listeners:
            each.before_save(session, step)
        self._saver.save(session, self._path, global_step=step)
        log_session(self._writer, step, "CHECKPOINT", checkpoint_path=self._path)
        answers = [each.after_save(session, step) for each in self._listeners]
        return any(answers)


class _WritingHook(_StepHook):
    def __init__(self, secs: Any, steps: Any, folder: Any, writer: Any) -> None:
        self._timer, self._folder, self._writer = SecondOrStepTimer(secs, steps), folder, writer

    def begin(self) -> None:
        super().begin()
        if self._writer is None and self._folder:
            self._writer = FileWriterCache.get(self._folder)


@_public
class StepCounterHook(_WritingHook):
    def __init__(
        self,
        every_n_steps: int | None = 100,
        every_n_secs: float | None = None,
        output_dir: Any = None,
        summary_writer: Any = None,
    ) -> None:
        super().__init__(every_n_secs, every_n_steps, output_dir, summary_writer)

    def after_run(self, run_context: SessionRunContext, run_values: SessionRunValues) -> None:
        if self._timer.should_trigger_for_step(step := run_context.session.run(self._step)):
            log_speed(self._writer, self._step, self._timer, step)


@_public
class SummarySaverHook(_WritingHook):
    def __init__(
        self,
        save_steps: int | None = None,
        save_secs: float | None = None,
        output_dir: Any = None,
        summary_writer: Any = None,
        scaffold: Any = None,
        summary_op: Any = None,
    ) -> None:
        _require_one(scaffold=scaffold, summary_op=summary_op)
        super().__init__(save_secs, save_steps, output_dir, summary_writer)
        self._scaffold, self._summary_op = scaffold, summary_op

    def begin(self) -> None:
        super().begin()
        self._next_step: int | None = None

    def before_run(self, run_context: SessionRunContext) -> SessionRunArgs | None:
        if self._next_step is not None and not self._timer.should_trigger_for_step(self._next_step):
            return None
        ops = self._scaffold.summary_op if self._summary_op is None else self._summary_op
        return SessionRunArgs([] if ops is None else ops if isinstance(ops, list) else [ops])

    def after_run(self, run_context: SessionRunContext, run_values: SessionRunValues) -> None:
        if self._writer is None:
            return
        step = run_context.session.run(self._step)
        if self._next_step is None:
            log_session(self._writer, step, "START")
        if run_values.results is not None:
            self._timer.update_last_triggered_step(step)
            for summary in run_values.results:
                self._writer.add_summary(summary, step)
        self._next_step = step + 1


@_public
class LoggingTensorHook(SessionRunHook):
    def __init__(
        self,
        tensors: Any,
        every_n_iter: int | None = None,
        every_n_secs: float | None = None,
        at_end: bool = False,
        formatter: Any = None,
    ) -> None:
        if every_n_iter is not None and every_n_iter <= 0:
            raise ValueError(f"every_n_iter must be positive, not {every_n_iter}.")
        is_timed = not at_end or (every_n_iter, every_n_secs) != (None, None)
        self._timer = SecondOrStepTimer(every_n_secs, every_n_iter) if is_timed else None
        is_named = isinstance(tensors, dict)
        self._tensors = dict(sorted(tensors.items()) if is_named else ((x, x) for x in tensors))
        self._at_end, self._formatter = at_end, formatter

    def begin(self) -> None:
        def tensor(x: Any) -> Any:
            is_operation = isinstance(x, str) and ":" not in x
            return default_graph().as_graph_element(f"{x}:0" if is_operation else x)

        self._count, self._fetches = 0, list(map(tensor, self._tensors.values()))
        if self._timer:
            self._timer.reset()

    def before_run(self, run_context: SessionRunContext) -> SessionRunArgs | None:
        is_due = self._timer and self._timer.should_trigger_for_step(self._count)
        return SessionRunArgs(self._fetches) if is_due else None

    def after_run(self, run_context: SessionRunContext, run_values: SessionRunValues) -> None:
        if run_values.results is not None:
            self._report(run_values.results)
        self._count += 1

    def end(self, session: Any) -> None:
        if self._at_end:
            self._report(session.run(self._fetches))

    def _report(self, results: list[Any]) -> None:
        values = dict(zip(self._tensors, results, strict=True))
        secs = self._timer and self._timer.update_last_triggered_step(self._count)[0]
        with np.printoptions(suppress=True):
            text = ", ".join(f"{tag} = {value!s}" for tag, value in values.items())
            text += "" if secs is None else f" ({secs:.3f} sec)"
            _log.info("%s", self._formatter(values) if self._formatter else text)


@_public
class NanLossDuringTrainingError(RuntimeError):
    def __str__(self) -> str:
        return "NaN loss during training."


@_public
class NanTensorHook(SessionRunHook):
    def __init__(self, loss_tensor: Any, fail_on_nan_loss: bool = True) -> None:
        self._loss, self._fails = loss_tensor, fail_on_nan_loss

    def before_run(self, run_context: SessionRunContext) -> SessionRunArgs:
        return SessionRunArgs(self._loss)

    def after_run(self, run_context: SessionRunContext, run_values: SessionRunValues) -> None:
        if np.isnan(run_values.results):
            if self._fails:
                raise NanLossDuringTrainingError
            _log.warning("The loss is NaN, so training stops.")
            run_context.request_stop()


@_public
class FinalOpsHook(SessionRunHook):
    def __init__(self, final_ops: Any, final_ops_feed_dict: Any = None) -> None:
        self._fetches, self._feeds, self.final_ops_values = final_ops, final_ops_feed_dict, None

    def end(self, session: Any) -> None:
        if self._fetches is not None:
            self.final_ops_values = session.run(self._fetches, self._feeds)


@_public
class FeedFnHook(SessionRunHook):
    def __init__(self, feed_fn: Any) -> None:
        self.feed_fn = feed_fn

    def before_run(self, run_context: SessionRunContext) -> SessionRunArgs:
        return SessionRunArgs(None, self.feed_fn())
