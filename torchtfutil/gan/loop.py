"""The training loop, with its progress bar, summaries, sample grids and snapshots."""

import math
import time
from contextlib import closing
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from rich import progress as bars
from rich.console import Console

from torchtfutil import distributed, pictures
from torchtfutil.errors import Error
from torchtfutil.gan import snapshots
from torchtfutil.gan.data import TrainingSet
from torchtfutil.gan.stopping import noting_signals
from torchtfutil.gan.trainer import Trainer
from torchtfutil.images import convert_images_to_uint8
from torchtfutil.storage.safetensors_file import save
from torchtfutil.summaries import autosummary, create_summary_writer, save_summaries

_GRID_SIDE_PIXELS = 4096
_GRID_COLUMNS, _GRID_ROWS = 10, 6


def train(trainer: Trainer, training_set: TrainingSet, out: Path) -> None:
    """Every rank must call this. Rank 0 writes the files."""
    settings, progress, rank = trainer.settings, trainer.progress, distributed.get_rank()
    total, ranks = math.ceil(settings.kimg * 1000), distributed.get_world_size()
    grid = _Grid(trainer, training_set, out)
    if rank == 0 and progress.images == 0:
        grid.write_reals()
        grid.write_fakes(None)
    # purge_step hides what a killed run logged after its last snapshot.
    writer = create_summary_writer(out, purge_step=progress.images + 1)
    console = Console(quiet=rank != 0, markup=False, highlight=False, soft_wrap=True)
    bar = bars.Progress(*bars.Progress.get_default_columns(), console=console, transient=True)
    task = bar.add_task("", total=total, completed=progress.images)
    logged_at, logged_images = time.perf_counter(), progress.images

    def is_due(kimg: float) -> bool:
        period = max(round(kimg * 1000), 1)
        return progress.images >= total or progress.images % period < settings.batch

    stream = closing(training_set.batches(progress.images, settings.batch, rank, ranks))
    with bar, stream as batches, noting_signals() as reasons_to_stop:
        try:
            while progress.images < total:
                try:
                    batch = next(batches)
                except Error as error:
                    reasons_to_stop.append(str(error))
                if distributed.on_any_rank(bool(reasons_to_stop), trainer.players.G.device):
                    _stop(trainer, training_set, out, reasons_to_stop)
                trainer.step(batch)
                bar.update(task, completed=progress.images)
                if is_due(settings.log_kimg):
                    now, shown = time.perf_counter(), progress.images - logged_images
                    autosummary("Timing/sec_per_kimg", 1000 * (now - logged_at) / shown)
                    logged_at, logged_images = now, progress.images
                    console.print(_status(progress.images, save_summaries(writer, progress.images)))
                if is_due(settings.snapshot_kimg) and rank == 0:
                    console.print(f"Wrote {snapshots.write(trainer, training_set, out)}.")
                    grid.write_fakes(writer)
        finally:
            if writer is not None:
                writer.close()
    if rank == 0:
        team, final = trainer.players, out / snapshots.FINAL_NAME
        save((team.G, team.D, team.Gs), final)
        console.print(f"Wrote {final} after {progress.images} images.")


def _stop(trainer: Trainer, training_set: TrainingSet, out: Path, reasons: list[str]) -> NoReturn:
    saved = ""
    if trainer.progress.steps:
        saved = f" The run is saved at {trainer.progress.images} images; use --resume {out}."
        if distributed.get_rank() == 0:
            snapshots.write(trainer, training_set, out)
    # This also makes the others wait for the snapshot: once one exits, torchrun ends them all.
    raise Error(next(each[0] for each in distributed.gather(reasons) if each) + saved)


def _status(images: int, averages: dict[str, float]) -> str:
    labels = {
        "Loss/G": "G loss",
        "Loss/D": "D loss",
        "Progress/lod": "lod",
        "Timing/sec_per_kimg": "s/kimg",
    }
    parts = [f"{label} {averages[tag]:.2f}" for tag, label in labels.items() if tag in averages]
    if skipped := max(averages.get(f"Train{role}/overflow_frequency", 0) for role in "GD"):
        parts.append(f"skipped {skipped:.0%}")
    return "  ".join([f"kimg {images / 1000:.1f}", *parts])


class _Grid:
    """The same latents and labels throughout a run; the columns go through the classes."""

    def __init__(self, trainer: Trainer, training_set: TrainingSet, out: Path) -> None:
        self._trainer, self._set, self._out = trainer, training_set, out
        channels, height, width = trainer.players.image_shape
        self._shown_channels = channels if channels in pictures.CHANNEL_COUNTS else 1
        self._columns = min(max(_GRID_SIDE_PIXELS // width, 1), _GRID_COLUMNS)
        self._count = self._columns * min(max(_GRID_SIDE_PIXELS // height, 1), _GRID_ROWS)

    def write_reals(self) -> None:
        self._write(self._set.batch(range(self._count))[0].transpose(0, 2, 3, 1), "reals.png")

    def write_fakes(self, writer: Any) -> None:
        trainer, Gs = self._trainer, self._trainer.players.Gs
        random = np.random.RandomState(trainer.settings.seed)
        latents = random.standard_normal([self._count, *Gs.input_shape[1:]])  # type: ignore[list-item]
        labels = None
        if self._set.labels is not None:
            kinds = np.unique(self._set.labels, axis=0)
            labels = self._set.encoded(kinds[np.arange(self._count) % len(kinds)])
        quiet: Any = (
            {"randomize_noise": False} if Gs._body.takes_argument("randomize_noise") else {}
        )
        inputs = [latents, labels][: Gs.num_inputs]
        images = Gs.run(*inputs, return_as_list=True, minibatch_size=2, is_validation=True, **quiet)
        pixels = convert_images_to_uint8(images[0], nchw_to_nhwc=True).numpy()
        grid = self._write(pixels, f"fakes-{trainer.progress.images:09d}.png")
        if writer is not None:
            writer.add_image("Samples", grid, trainer.progress.images, dataformats="HWC")

    def _write(self, pixels: np.ndarray, name: str) -> np.ndarray:
        grid = pictures.tiled(pixels[..., : self._shown_channels], self._columns)
        pictures.save_png(grid, self._out / name)
        return grid
