"""The training loop, and what becomes of the run when it stops."""

import math
import signal
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from torchtfutil.base import process_group
from torchtfutil.base.errors import Error, warn
from torchtfutil.gan import snapshots
from torchtfutil.gan.health import Health
from torchtfutil.gan.log import Log
from torchtfutil.gan.run_scores import RunScores
from torchtfutil.gan.trainer import Diverged, Trainer
from torchtfutil.storage.saved_file import save

# Besides SIGTERM and SIGINT: what a lost terminal, a job scheduler or Ctrl-Break sends.
_OTHER_SIGNALS = ("SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGBREAK")


class Run:
    """A run from its first step to its final file.

    `origin` is the snapshot that it resumes from, and `options` are those beside the settings.
    """

    def __init__(
        self, trainer: Trainer, out: Path, origin: Path | None, options: dict[str, Any]
    ) -> None:
        self._trainer, self._out, self._origin, self._options = trainer, out, origin, options
        self._progress, self._total = trainer.progress, math.ceil(trainer.settings.kimg * 1000)
        self._health = Health(trainer)

    def train(self, scores: RunScores, heard: list[str]) -> None:
        """Every rank must call this. Rank 0 writes the files."""
        log = Log(self._trainer, self._out, self._total, heard)
        done = self._progress.images / 1000
        with _noting_signals() as reasons_to_stop, log:
            try:
                if self._progress.images < self._total:
                    log.begin(self._options)
                    self._steps(log, scores, reasons_to_stop)
                else:  # a kill may have come between the last snapshot and the final file
                    self._require_health()
                    if process_group.get_rank() == 0:
                        warn(
                            f"The run has finished, at {done:g} kimg, so there is nothing to "
                            f"train. To go on, raise --kimg above {done:g}: it counts from the "
                            "run's start."
                        )
                if process_group.get_rank() == 0:
                    team, final = self._trainer.players, self._out / snapshots.FINAL_NAME
                    save((team.G, team.D, team.Gs), final)
                    log.say(f"Wrote {final} after {self._progress.images} images.")
            except Diverged as error:
                raise Error(self._diverged(str(error))) from error
            except BaseException as error:
                traceback.clear_frames(error.__traceback__)  # their tensors may fill the device
                with _noting_signals(can_interrupt=False):
                    outcome = self._save_after_stop()
                raise Error(f"{_reason(error)} {outcome}".strip()) from error

    def _steps(self, log: Log, scores: RunScores, reasons_to_stop: list[str]) -> None:
        trainer, progress = self._trainer, self._progress
        settings = trainer.settings.scheduled()
        rank, ranks = process_group.get_rank(), process_group.get_world_size()

        def is_due(kimg: Any) -> bool:
            period = max(round(kimg * 1000), 1)
            return progress.images >= self._total or progress.images % period < settings.batch

        if progress.images == 0:
            scores.report(log, reasons_to_stop)
        with closing(trainer.data.batches(progress.images, settings.batch, rank, ranks)) as batches:
            while progress.images < self._total:
                failure = None
                try:
                    batch = next(batches)
                except Exception as error:
                    failure = error
                    reasons_to_stop.append(_reason(error))
                if process_group.on_any_rank(bool(reasons_to_stop), trainer.players.G.device):
                    reasons = process_group.gather(reasons_to_stop)
                    raise failure or Error(next(each[0] for each in reasons if each))
                trainer.step(batch)
                log.advance()
                if is_due(settings.log_kimg):
                    log.averages()
                if is_due(settings.preview_kimg):
                    log.previews()
                if is_due(settings.log_kimg) or is_due(settings.snapshot_kimg):
                    self._require_health()
                if is_due(settings.snapshot_kimg) and rank == 0:
                    log.say(f"Wrote {snapshots.write(trainer, self._out)}.")
                if is_due(settings.snapshot_kimg):
                    scores.report(log, reasons_to_stop)

    def _require_health(self) -> None:
        fault = self._health.fault()
        if self._progress.images >= self._total:
            fault = fault or self._trainer.stall()
        if fault := next(filter(None, process_group.gather(fault)), None):
            raise Diverged(fault)

    def _save_after_stop(self) -> str:
        """Saves without the other ranks, which may be dead. Each rank has the whole state."""
        if not self._progress.steps:
            return ""
        try:
            if not self._trainer.is_between_steps:
                raise Error("The step could not be undone.")
            if fault := self._health.fault():
                return self._diverged(fault)
            snapshots.write_once(self._trainer, self._out)
        except Exception as error:
            last = self._last_snapshot()
            advice = f" Go on from the last with {self._resume_options(last)}." if last else ""
            return f"No snapshot could be written: {_reason(error)}{advice}"
        return f"The run is saved at {self._progress.images} images; use --resume {self._out}."

    def _diverged(self, fault: str) -> str:
        advice = "There is no good snapshot; start again"
        if last := self._last_snapshot():
            advice = f"The last good snapshot is {last}; use {self._resume_options(last)}"
        is_narrow = self._trainer.settings.precision != "float32"
        return (
            f"The run has diverged by {self._progress.images} images: {fault}. {advice} with a "
            f"lower --learning-rate{', or with --precision float32' if is_narrow else ''}."
        )

    def _last_snapshot(self) -> Path | None:
        found = snapshots.in_folder(self._out)
        return found[max(found)] if found else self._origin

    def _resume_options(self, snapshot: Path) -> str:
        is_here = snapshot.parent == self._out
        return f"--resume {self._out}" if is_here else f"--resume {snapshot} --out {self._out}"


def _reason(error: BaseException) -> str:
    if isinstance(error, Error):
        return str(error)
    if isinstance(error, KeyboardInterrupt):
        return "Stopped by SIGINT."
    first_line = str(error).strip().partition("\n")[0].rstrip(".")
    return f"Stopped by {type(error).__name__}: {first_line}. Add --traceback to see where."


@contextmanager
def _noting_signals(can_interrupt: bool = True) -> Iterator[list[str]]:
    """A stop signal only adds a reason to the yielded list. A second Ctrl-C may interrupt."""
    reasons: list[str] = []
    is_main = threading.current_thread() is threading.main_thread()
    others = [getattr(signal, name) for name in _OTHER_SIGNALS if hasattr(signal, name)]
    # A signal that is ignored already, as under nohup, stays so.
    others = [each for each in others if signal.getsignal(each) == signal.SIG_DFL]
    numbers = [signal.SIGTERM, signal.SIGINT, *others] if is_main else []
    earlier = {each: signal.getsignal(each) for each in numbers}
    first_at = time.monotonic()

    def note(number: int, frame: Any) -> None:
        nonlocal first_at
        # Under torchrun one key press arrives twice: from the terminal and from the launcher.
        is_second = reasons and time.monotonic() > first_at + 1
        if can_interrupt and is_second and number == signal.SIGINT:
            raise KeyboardInterrupt
        first_at = time.monotonic()
        reasons.append(f"Stopped by {signal.Signals(number).name}.")

    for number in earlier:
        signal.signal(number, note)
    try:
        yield reasons
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
