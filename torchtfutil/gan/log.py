"""What a run shows: a progress bar, a log, summaries and previews. None of it may stop the run."""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from time import perf_counter, strftime
from typing import Any, Self

import numpy as np
import torch
from rich import progress as bars
from rich.console import Console

from torchtfutil.base import picture_writer, process_group
from torchtfutil.base.addresses import without_secrets
from torchtfutil.base.errors import counted, printable, warn
from torchtfutil.base.files import atomic_write
from torchtfutil.base.pixel_ranges import convert_images_to_uint8
from torchtfutil.gan.folder import OPTIONS_NAME, options_as_json
from torchtfutil.gan.player_calls import GeneratorCall
from torchtfutil.gan.players import back_up
from torchtfutil.gan.settings import Augment, Loss
from torchtfutil.gan.trainer import Trainer
from torchtfutil.network.network import Network
from torchtfutil.state import summaries

_GRID_SIDE_PIXELS = 4096
_GRID_COLUMNS, _GRID_ROWS = 10, 6
_LOG_NAME = "log.txt"


class Log:
    """Only rank 0 shows anything. `heard` is the list of `noting_warnings`."""

    def __init__(self, trainer: Trainer, out: Path, total: int, heard: list[str]) -> None:
        self._trainer, self._progress, self._out = trainer, trainer.progress, out
        self._total, self._heard = total, heard
        _, height, width = trainer.players.image_shape
        self._columns = min(max(_GRID_SIDE_PIXELS // width, 1), _GRID_COLUMNS)
        self._cells = self._columns * min(max(_GRID_SIDE_PIXELS // height, 1), _GRID_ROWS)
        self._is_shown = process_group.get_rank() == 0
        self._console = Console(
            quiet=not self._is_shown, markup=False, emoji=False, highlight=False, soft_wrap=True
        )
        self._bar = bars.Progress(
            *bars.Progress.get_default_columns(), console=self._console, transient=True
        )
        self._task = self._bar.add_task("", total=total, completed=self._progress.images)
        self._writer: Any = None
        self._failed: set[str] = set()
        self._first_step: tuple[float, int] | None = None  # the time and the images at its end

    def __enter__(self) -> Self:
        return self

    def begin(self, options: dict[str, Any]) -> None:
        """Ahead of the first step. `options` are those beside the settings."""
        text = options_as_json(options | asdict(self._trainer.settings.scheduled()))
        given = "".join(f", {name} {value}" for name, value in options.items())
        now = strftime("%Y-%m-%d %H:%M:%S")
        self._heard.insert(0, f"{now}: at {self._progress.images} images{given}")
        for line in opening(self._trainer):
            self.say(line)
        if self._is_shown:
            with self._attempt(OPTIONS_NAME), atomic_write(self._out / OPTIONS_NAME) as temporary:
                temporary.write_text(text)
        if self._is_shown and self._progress.images == 0:
            with self._attempt("reals.png"):
                self._write_grid(self._trainer.data.batch(range(self._cells))[0], "reals.png")
            self.previews()
        with self._attempt("summaries"):
            # purge_step hides what a killed run logged after its last snapshot.
            self._writer = summaries.create_summary_writer(
                self._out, purge_step=self._progress.images + 1
            )
        self._bar.start()
        self._last_time, self._last_images = perf_counter(), self._progress.images

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._bar.stop()
        if error is not None:
            self._record(f"error: {error}")
        if self._writer is not None:
            with self._attempt("summaries"):
                self._writer.close()

    def say(self, text: str) -> None:
        self._console.print(text)
        self._record(text)

    def _record(self, text: str) -> None:
        lines = "".join(f"{line}\n" for line in (*self._heard, text))
        self._heard.clear()
        if self._is_shown:
            with self._attempt(_LOG_NAME), (self._out / _LOG_NAME).open("ab") as file:
                file.write(printable(without_secrets(lines), keep="\n").encode())

    def advance(self) -> None:
        self._first_step = self._first_step or (perf_counter(), self._progress.images)
        self._bar.update(self._task, completed=self._progress.images)

    def averages(self) -> None:
        """Every rank must call this."""
        now, images = perf_counter(), self._progress.images
        seconds = 1000 * (now - self._last_time) / (images - self._last_images)
        summaries.autosummary("Timing/sec_per_kimg", seconds)
        self._last_time, self._last_images = now, images
        averages = summaries.take_averages()
        # The first step traces the networks, so it says little about the pace of the others.
        if self._first_step and images > self._first_step[1]:
            seconds = 1000 * (now - self._first_step[0]) / (images - self._first_step[1])
        left = seconds * max(self._total - images, 0) / 1000
        self.say(f"{_status(images, averages)}  time left {_duration(left)}")
        with self._attempt("summaries"):
            summaries.write_summaries(self._writer, images, averages)

    def scalar(self, tag: str, value: float) -> None:
        if self._writer is not None:
            with self._attempt("summaries"):
                self._writer.add_scalar(tag, value, self._progress.images)

    @contextmanager
    def paused(self, text: str) -> Iterator[None]:
        """For long work between two steps, which is no part of their speed."""
        start = perf_counter()
        self._console.print(text)
        try:
            yield
        finally:
            self._last_time += perf_counter() - start

    def previews(self) -> None:
        """Gs lags behind G, so it alone would hide a collapse for a while."""
        if not self._is_shown:
            return
        images, players = self._progress.images, self._trainer.players
        for network, prefix, tag in [(players.Gs, "", "Samples"), (players.G, "G-", "Samples/G")]:
            with self._attempt("sample grids"):
                pixels = _fakes(self._trainer, network, self._cells)
                grid = self._write_grid(pixels, f"{prefix}fakes-{images:09d}.png")
                if self._writer is not None:
                    with self._attempt("summaries"):
                        self._writer.add_image(tag, grid, images, dataformats="HWC")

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


@contextmanager
def noting_warnings() -> Iterator[list[str]]:
    """Warnings are shown as ever, and wait in the yielded list for the next line of the log."""
    heard, show = [], warnings.showwarning

    def note(message: Any, *args: Any, **kwargs: Any) -> None:
        heard.append(f"warning: {message}")
        show(message, *args, **kwargs)

    with warnings.catch_warnings():
        warnings.showwarning = note
        yield heard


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


def opening(trainer: Trainer) -> list[str]:
    """Lines on the data, and on the settings in force as the options that would give them."""
    settings, ranks = trainer.settings.scheduled(), process_group.get_world_size()

    def options(*names: str) -> str:
        values = {name.replace("_", "-"): getattr(settings, name) for name in names}
        texts = {k: f"{v:g}" if isinstance(v, float) else v for k, v in values.items()}
        return " ".join(f"--{name} {text}" for name, text in texts.items() if text is not None)

    augmentation = {
        Augment.ADA: ("augment_strength", "augment_target", "augment_kimg", "augment_kinds"),
        Augment.FIXED: ("augment_strength", "augment_kinds"),
        Augment.NONE: (),
    }[Augment(settings.augment)]
    place = f"{counted(ranks, 'rank')} on {trainer.players.G.device.type}"
    penalty = "gamma" if settings.loss == Loss.R1 else "lambda"
    return [
        *map(printable, (*trainer.data.description(), *trainer.players.notes)),
        f"Steps, with {place}: {options('kimg', 'batch', 'accumulate', 'learning_rate')}",
        f"Losses: {options('loss', 'penalty')} ({penalty}) {options('pl_weight', 'freeze_d')}",
        f"Augmentation: {options('augment', *augmentation)}",
        f"Averaging: {options('ema_kimg', 'ema_rampup')}",
        f"Output: {options('log_kimg', 'preview_kimg', 'snapshot_kimg')}",
    ]


def _duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h {minutes:02d}m" if hours else f"{minutes}m {seconds:02d}s"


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


@torch.no_grad()
def _fakes(trainer: Trainer, G: Network, count: int) -> np.ndarray:
    """The same latents and labels throughout a run; the columns go through the classes."""
    data = trainer.data
    random = np.random.RandomState(trainer.settings.seed)
    latents = random.standard_normal([count, *G.input_shape[1:]])  # type: ignore[list-item]
    labels = np.zeros([count, 0])
    if data.labels is not None:
        kinds = np.unique(data.labels, axis=0)
        labels = data.encoded(kinds[np.arange(count) % len(kinds)])
    quiet: Any = {"randomize_noise": False} if G._body.takes_argument("randomize_noise") else {}
    inputs = (
        torch.tensor(x, dtype=torch.float32, device=G.device).split(4) for x in (latents, labels)
    )
    draw = partial(GeneratorCall(G).images, is_training=False, is_validation=True, **quiet)
    put_back = back_up([G])  # a call may change its variables, and then on this rank alone
    try:
        images = [convert_images_to_uint8(x).cpu() for x in map(draw, *inputs)]
    finally:
        put_back()
    return torch.cat(images).numpy()
