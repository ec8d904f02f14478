"""One training step, and the state that lets a run go on from there."""

import math
import random
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from torchtfutil.base import process_group
from torchtfutil.base.errors import Error, counted
from torchtfutil.base.pixel_ranges import convert_images_from_uint8
from torchtfutil.datasets.data import Batch, TrainingSet
from torchtfutil.gan.losses import Losses
from torchtfutil.gan.players import Players, back_up
from torchtfutil.gan.settings import Loss, Precision, Settings
from torchtfutil.network.network import Network
from torchtfutil.state.summaries import autosummary
from torchtfutil.training.optimizer import Optimizer

_ADAM_BETA2 = 0.99
_MOST_SKIPS, _MOST_SKIPS_AT_THE_END = 50, 10
_INITIAL_LOSS_SCALE_LOG2 = 16


class Diverged(Error):
    """The run has diverged. The message gives the evidence."""


@dataclass
class Progress:
    steps: int = 0
    images: int = 0  # real ones shown so far, which is also the position in the data
    first_lod: float = 0.0
    lod: float = 0.0  # in progressive growing, the number of halvings below the full resolution


class Trainer:
    def __init__(
        self, players: Players, data: TrainingSet, settings: Settings, progress: Progress
    ) -> None:
        self.players, self.data, self.settings, self.progress = players, data, settings, progress
        self._has_r1 = settings.loss == Loss.R1 and settings.penalty > 0
        # Lazy R1 gives D extra updates, so its rate and beta2 are adjusted (Karras et al., 2020).
        share = settings.r1_interval / (settings.r1_interval + 1) if self._has_r1 else 1
        self.optimizers = {"G": self._optimizer("TrainG", 1), "D": self._optimizer("TrainD", share)}
        self._attempts: Counter[str] = Counter()  # for each loss, the steps that were tried
        self._skips: Counter[str] = Counter()  # and how many of the latest were skipped in a row
        self.is_between_steps = True
        self._losses = Losses(players, settings.loss, settings.penalty, self.optimizers["D"])
        kept = 0.5 ** (settings.batch / (1000 * settings.ema_kimg)) if settings.ema_kimg else 0
        self._update_average = players.Gs.setup_as_moving_average_of(players.G, kept)

    def step(self, batch: Batch) -> None:
        """`batch` is this rank's share. Every rank must call this. If it fails, it is undone."""
        # A failure could otherwise leave D updated but not G.
        put_back, state = back_up(self.players.by_role.values()), self.state()
        try:
            self.is_between_steps = False
            self._step(batch)
            self.is_between_steps = True
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # their tensors may fill the device
            with suppress(Exception):  # the device may be beyond use
                put_back()
                self.load_state(state)
                self.is_between_steps = True
            raise

    def stall(self) -> str | None:
        """At the end of a run, says so if all of a loss's latest steps were skipped."""
        # A loss scale begins by skipping steps until it has fallen far enough.
        excused = _INITIAL_LOSS_SCALE_LOG2 if self.settings.precision == Precision.FLOAT16 else 0
        for name, count in self._skips.items():
            if count > excused and count >= min(self._attempts[name], _MOST_SKIPS_AT_THE_END):
                return self._skipping(name)
        return None

    def _skipping(self, name: str) -> str:
        steps = counted(self._skips[name], "step")
        return f"the gradients of the {name} loss were not finite in {steps} in a row"

    def _step(self, batch: Batch) -> None:
        players, settings, progress = self.players, self.settings, self.progress
        self._seed()
        if players.grows:
            self._grow()
        pixels, labels = (torch.from_numpy(each).to(players.G.device) for each in batch)
        reals = convert_images_from_uint8(pixels)
        if settings.mirror:
            flipped = torch.rand(len(reals), 1, 1, 1, device=reals.device) < 0.5
            reals = torch.where(flipped, reals.flip(3), reals)
        reals = at_lod(reals, progress.lod)

        self._descend("D", players.D, self._losses.discriminator, reals, labels)
        if self._has_r1 and progress.steps % settings.r1_interval == 0:
            self._descend("D", players.D, self._losses.r1, reals, labels, settings.r1_interval)
        self._descend("G", players.G, self._losses.generator, reals, labels)
        self._update_average()
        progress.steps += 1
        progress.images += settings.batch

    def state(self) -> dict[str, Any]:
        return {
            "settings": asdict(self.settings),
            "progress": asdict(self.progress),
            "optimizers": {role: each.state_dict() for role, each in self.optimizers.items()},
        }

    def load_state(self, state: dict[str, Any]) -> None:
        """Takes the optimizers and the progress from `state`. The settings stay."""
        for role, optimizer in self.optimizers.items():
            optimizer.load_state_dict(state["optimizers"][role])
        vars(self.progress).update(state["progress"])

    def _optimizer(self, name: str, share: float) -> Optimizer:
        return Optimizer(
            name,
            learning_rate=self.settings.learning_rate * share,
            use_loss_scaling=self.settings.precision == Precision.FLOAT16,
            loss_scaling_init=_INITIAL_LOSS_SCALE_LOG2,
            beta1=0.0,
            beta2=_ADAM_BETA2**share,
        )

    def _seed(self) -> None:
        """Seeds each step from the counters, so a snapshot need not store random state."""
        key = [self.settings.seed, self.progress.steps, process_group.get_rank()]
        seed = int(np.random.SeedSequence(key).generate_state(1)[0])
        torch.manual_seed(seed)
        np.random.seed(seed)
        random.seed(seed)

    def _grow(self) -> None:
        settings, progress = self.settings, self.progress
        durations = settings.lod_hold_kimg, settings.lod_fade_kimg
        lod = lod_at(progress.images / 1000, progress.first_lod, *durations)
        lod = min(lod, progress.lod)  # a run resumed with longer phases does not shrink again
        if (math.floor(lod), math.ceil(lod)) != (math.floor(progress.lod), math.ceil(progress.lod)):
            for optimizer in self.optimizers.values():  # a new layer's moments are still zero
                optimizer.reset_optimizer_state()
        progress.lod = autosummary("Progress/lod", lod)
        for network in (self.players.G, self.players.D):
            network.set_var("lod", lod)

    def _descend(
        self,
        role: str,
        network: Network,
        loss_of: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
        reals: torch.Tensor,
        labels: torch.Tensor,
        gain: float = 1,
    ) -> None:
        optimizer, rounds = self.optimizers[role], self.settings.accumulate
        dtype = getattr(torch, self.settings.precision)
        for parts in zip(reals.chunk(rounds), labels.chunk(rounds), strict=True):
            with torch.autocast(reals.device.type, dtype, enabled=dtype != torch.float32):
                loss = loss_of(*parts)
            optimizer.register_gradients(loss * gain, network)
        name = loss_of.__name__
        self._skips[name] = 0 if optimizer.apply_updates() else self._skips[name] + 1
        self._attempts[name] += 1
        if self._skips[name] == _MOST_SKIPS:
            raise Diverged(self._skipping(name))


def first_progress(players: Players, initial_resolution: int | None, is_new: bool) -> Progress:
    """New networks start small, and loaded ones go on from their stored `lod`."""
    if not players.grows:
        if initial_resolution is not None:
            raise Error("These networks have no lod, so they cannot take --initial-resolution.")
        return Progress()
    lod = float(players.G.get_var("lod"))
    if is_new or initial_resolution is not None:
        side = min(players.image_shape[1:])
        lod = max(math.floor(math.log2(side / max(initial_resolution or 4, 4))), 0)
    return Progress(first_lod=lod, lod=lod)


def lod_at(kimg: float, first_lod: float, hold_kimg: float, fade_kimg: float) -> float:
    """Each level is held, then faded into the next. A fractional start is partway into a fade."""
    top = math.ceil(first_lod)
    if top != first_lod:
        kimg += hold_kimg + (top - first_lod) * fade_kimg
    levels, within = divmod(kimg, hold_kimg + fade_kimg)
    return max(top - levels - max(within - hold_kimg, 0) / fade_kimg, 0.0)


def at_lod(images: torch.Tensor, lod: float) -> torch.Tensor:
    """Real images with just the detail that the generator has at `lod`, at their full size."""

    def blocky(halvings: int) -> torch.Tensor:
        side = 2**halvings
        return F.interpolate(F.avg_pool2d(images, side), scale_factor=side) if halvings else images

    level, share = divmod(lod, 1)
    sharper = blocky(int(level))
    return torch.lerp(sharper, blocky(int(level) + 1), share) if share else sharper
