"""What a run shows: a progress bar, summaries and sample grids. None of it may stop the run."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any, Self

import numpy as np
from rich import progress as bars
from rich.console import Console

from torchtfutil.base import picture_writer, process_group
from torchtfutil.base.errors import warn
from torchtfutil.base.pixel_ranges import convert_images_to_uint8
from torchtfutil.gan.trainer import Trainer
from torchtfutil.state import summaries

_GRID_SIDE_PIXELS = 4096
_GRID_COLUMNS, _GRID_ROWS = 10, 6


class Log:
    """Only rank 0 shows anything."""

    def __init__(self, trainer: Trainer, out: Path, total: int) -> None:
        self._trainer, self._progress, self._out = trainer, trainer.progress, out
        _, height, width = trainer.players.image_shape
        self._columns = min(max(_GRID_SIDE_PIXELS // width, 1), _GRID_COLUMNS)
        self._cells = self._columns * min(max(_GRID_SIDE_PIXELS // height, 1), _GRID_ROWS)
        self._is_shown = process_group.get_rank() == 0
        self._console = Console(
            quiet=not self._is_shown, markup=False, highlight=False, soft_wrap=True
        )
        self._bar = bars.Progress(
            *bars.Progress.get_default_columns(), console=self._console, transient=True
        )
        self._task = self._bar.add_task("", total=total, completed=self._progress.images)
        self._writer: Any = None
        self._failed: set[str] = set()

    def __enter__(self) -> Self:
        if self._is_shown and self._progress.images == 0:
            with self._attempt("reals.png"):
                self._write_grid(self._trainer.data.batch(range(self._cells))[0], "reals.png")
            self.samples()
        with self._attempt("summaries"):
            # purge_step hides what a killed run logged after its last snapshot.
            self._writer = summaries.create_summary_writer(
                self._out, purge_step=self._progress.images + 1
            )
        self._bar.start()
        self._last_time, self._last_images = time.perf_counter(), self._progress.images
        return self

    def __exit__(self, *exception: object) -> None:
        self._bar.stop()
        if self._writer is not None:
            with self._attempt("summaries"):
                self._writer.close()

    def say(self, text: str) -> None:
        self._console.print(text)

    def advance(self) -> None:
        self._bar.update(self._task, completed=self._progress.images)

    def averages(self) -> None:
        """Every rank must call this."""
        now, images = time.perf_counter(), self._progress.images
        seconds = 1000 * (now - self._last_time) / (images - self._last_images)
        summaries.autosummary("Timing/sec_per_kimg", seconds)
        self._last_time, self._last_images = now, images
        averages = summaries.take_averages()
        self.say(_status(images, averages))
        with self._attempt("summaries"):
            summaries.write_summaries(self._writer, images, averages)

    def samples(self) -> None:
        images = self._progress.images
        with self._attempt("sample grids"):
            grid = self._write_grid(_fakes(self._trainer, self._cells), f"fakes-{images:09d}.png")
            if self._writer is not None:
                with self._attempt("summaries"):
                    self._writer.add_image("Samples", grid, images, dataformats="HWC")

    def _write_grid(self, pixels: np.ndarray, name: str) -> np.ndarray:
        """`pixels` are bytes with channels first. If those fit no picture, the first is shown."""
        shown = pixels if pixels.shape[1] in picture_writer.CHANNEL_COUNTS else pixels[:, :1]
        grid = picture_writer.tiled(shown.transpose(0, 2, 3, 1), self._columns)
        picture_writer.save_png(grid, self._out / name)
        return grid

    @contextmanager
    def _attempt(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if what not in self._failed:
                self._failed.add(what)
                warn(f"Training goes on, but could not write {what}: {error}")


class _Stream:
    """Drops the text that a closed pipe, a lost terminal or a full disk does not take."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with suppress(OSError, ValueError):
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with suppress(OSError, ValueError):
            self._stream.flush()


@contextmanager
def lossy_output() -> Iterator[None]:
    """Keeps a broken stdout or stderr from stopping the run, whoever prints to it."""
    stdout: Any = sys.stdout and _Stream(sys.stdout)
    stderr: Any = sys.stderr and _Stream(sys.stderr)
    try:
        with redirect_stdout(stdout), redirect_stderr(stderr):
            yield
    finally:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            with suppress(ValueError):
                try:
                    stream.flush()
                except OSError:  # Python would try again at exit, and change the exit status
                    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _status(images: int, averages: dict[str, float]) -> str:
    labels = {
        "Loss/G": "G loss",
        "Loss/D": "D loss",
        "Progress/augment": "augment",
        "Progress/lod": "lod",
        "Timing/sec_per_kimg": "s/kimg",
    }
    parts = [f"{label} {averages[tag]:.2f}" for tag, label in labels.items() if tag in averages]
    if skipped := max(averages.get(f"Train{role}/overflow_frequency", 0) for role in "GD"):
        parts.append(f"skipped {skipped:.0%}")
    return "  ".join([f"kimg {images / 1000:.1f}", *parts])


def _fakes(trainer: Trainer, count: int) -> np.ndarray:
    """The same latents and labels throughout a run; the columns go through the classes."""
    Gs, data = trainer.players.Gs, trainer.data
    random = np.random.RandomState(trainer.settings.seed)
    latents = random.standard_normal([count, *Gs.input_shape[1:]])  # type: ignore[list-item]
    labels = None
    if data.labels is not None:
        kinds = np.unique(data.labels, axis=0)
        labels = data.encoded(kinds[np.arange(count) % len(kinds)])
    quiet: Any = {"randomize_noise": False} if Gs._body.takes_argument("randomize_noise") else {}
    inputs = [latents, labels][: Gs.num_inputs]
    images = Gs.run(*inputs, return_as_list=True, minibatch_size=2, is_validation=True, **quiet)
    return convert_images_to_uint8(images[0]).numpy()
