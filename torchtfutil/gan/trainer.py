"""One training step, and the state that lets a run go on from there."""

import math
import random
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from torchtfutil.base import host_copies, modes, process_group
from torchtfutil.base.devices import counted_from, gpu_count
from torchtfutil.base.draws import reseed
from torchtfutil.base.errors import Error, counted
from torchtfutil.base.pixel_ranges import convert_images_from_uint8
from torchtfutil.base.precision import true_float32
from torchtfutil.base.transfers import Download, upload
from torchtfutil.datasets.data import Batch, TrainingSet
from torchtfutil.gan.augmenter import Augmenter
from torchtfutil.gan.losses import Losses
from torchtfutil.gan.path_lengths import PathLengths
from torchtfutil.gan.players import Players, back_up
from torchtfutil.gan.settings import Augment, Loss, Precision, Settings
from torchtfutil.network.network import Network
from torchtfutil.state.summaries import autosummary
from torchtfutil.training.optimizer import Optimizer
from torchtfutil.training.queued_steps import StepOutcome

_ADAM_BETA2 = 0.99
_MOST_SKIPS, _MOST_SKIPS_AT_THE_END = 50, 10
_INITIAL_LOSS_SCALE_LOG2 = 16
_PATH_LENGTH_MEMORY = 100  # steps of the penalty, over which the mean length is taken


class Diverged(Error):
    """The run has diverged. The message gives the evidence."""


@dataclass
class Progress:
    steps: int = 0
    images: int = 0  # real ones shown so far, which is also the position in the data
    first_lod: float = 0.0
    lod: float = 0.0  # in progressive growing, the number of halvings below the full resolution
    mean_path_length: float = 0.0
    path_length_steps: int = 0


class Trainer:
    def __init__(
        self, players: Players, data: TrainingSet, settings: Settings, progress: Progress
    ) -> None:
        self.players, self.data, self.settings, self.progress = players, data, settings, progress
        self._has_r1 = settings.loss == Loss.R1 and settings.penalty > 0
        self._paths = PathLengths(players) if settings.pl_weight else None
        self._frozen = first_layers(players.D, settings.freeze_d)
        self.optimizers = {
            "G": self._optimizer("TrainG", settings.pl_interval if settings.pl_weight else None),
            "D": self._optimizer("TrainD", settings.r1_interval if self._has_r1 else None),
        }
        self.augmenter = Augmenter(
            0 if settings.augment == Augment.NONE else settings.augment_strength or 0,
            settings.augment_kinds,
            target=settings.augment_target,
            kimg=settings.augment_kimg,
        )
        self._attempts: Counter[str] = Counter()  # for each loss, the steps that were tried
        self._skips: Counter[str] = Counter()  # and how many of the latest were skipped in a row
        self._outcomes: dict[str, StepOutcome] = {}  # of the step under way
        self.is_between_steps = True
        self._losses = Losses(
            players, settings.loss, settings.penalty, self.optimizers["D"], self.augmenter
        )
        self._update_average = players.Gs.setup_as_moving_average_of(players.G)
        host_copies.doubt(x for each in players.by_role.values() for x in each.buffers())

    def step(self, batch: Batch) -> None:
        """`batch` is this rank's share. Every rank must call this. If it fails, it is undone."""
        # A failure could otherwise leave D updated but not G.
        put_back, state = back_up(self.players.by_role.values()), self.state()
        try:
            self.is_between_steps = False
            # G's own cover against TF32 misses the path length, a derivative by an inner tensor.
            with modes.holding(host_copies.are_trusted, True), true_float32():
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
        pixels, labels = (upload(torch.from_numpy(each), players.G.device) for each in batch)
        reals = convert_images_from_uint8(pixels)
        if settings.mirror:
            flipped = torch.rand(len(reals), 1, 1, 1, device=reals.device) < 0.5
            reals = torch.where(flipped, reals.flip(3), reals)
        reals = at_lod(reals, progress.lod)

        self._losses.scores.clear()
        self._outcomes.clear()
        with _held_still(self._frozen):
            self._descend("D", players.D, self._losses.discriminator, reals, labels)
            if self._has_r1 and progress.steps % settings.r1_interval == 0:
                self._descend("D", players.D, self._losses.r1, reals, labels, settings.r1_interval)
        self._descend("G", players.G, self._losses.generator, reals, labels)
        lengths = None
        if self._paths and progress.steps % settings.pl_interval == 0:
            lengths = self._even_out_paths(self._paths, reals, labels)
        self._update_average(kept_share(settings, progress.images))

        # The GPU's newest result is read first. Once that has arrived, the others need no wait.
        if settings.augment == Augment.ADA:
            self._adapt()
        if lengths is not None:
            self._note_path_length(lengths.wait()[0].item() / process_group.get_world_size())
        taken = {name: bool(outcome) for name, outcome in reversed(self._outcomes.items())}
        for name in self._outcomes:
            self._skips[name] = 0 if taken[name] else self._skips[name] + 1
            self._attempts[name] += 1
            if self._skips[name] == _MOST_SKIPS:
                raise Diverged(self._skipping(name))
        progress.steps += 1
        progress.images += settings.batch

    def state(self) -> dict[str, Any]:
        return {
            "settings": asdict(self.settings),
            "progress": asdict(self.progress),
            "optimizers": {role: each.state_dict() for role, each in self.optimizers.items()},
            "augmenter": self.augmenter.get_extra_state(),
        }

    def load_state(self, state: dict[str, Any]) -> None:
        """Takes the optimizers and the progress from `state`. The settings stay."""
        for role, optimizer in self.optimizers.items():
            optimizer.load_state_dict(state["optimizers"][role])
        vars(self.progress).update(state["progress"])
        # A new --augment-strength replaces the one that the run has reached.
        has_same_start = state["settings"]["augment_strength"] == self.settings.augment_strength
        was_on = state["settings"]["augment"] != Augment.NONE
        if self.settings.augment == Augment.ADA and was_on and has_same_start:
            self.augmenter.set_extra_state(state["augmenter"])

    def _adapt(self) -> None:
        reals, fakes = map(torch.cat, zip(*self._losses.scores, strict=True))
        is_critic = self.settings.loss == Loss.WGAN_GP
        autosummary("Loss/real_signs", self.augmenter.adapt(reals, fakes if is_critic else None))
        autosummary("Progress/augment", self.augmenter.strength)

    def _even_out_paths(
        self, paths: PathLengths, reals: torch.Tensor, labels: torch.Tensor
    ) -> Download:
        """A step of the path-length penalty, which draws each length towards their running mean.

        Returns the sum of the ranks' mean lengths.
        """
        settings, progress, G = self.settings, self.progress, self.players.G
        news, means = _share_of_new_lengths(progress), []

        def path_length(reals: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
            half = labels[: max(len(labels) // 2, 2)]  # it takes about twice a step's memory
            lengths = paths.of(half, self.optimizers["G"])
            means.append(lengths.detach().mean())
            target = (1 - news) * progress.mean_path_length + news * means[-1]
            return autosummary("Loss/pl_penalty", (lengths - target).square()).mean()

        self._descend("G", G, path_length, reals, labels, settings.pl_weight * settings.pl_interval)
        return Download(process_group.summed([torch.stack(means).mean()], G.device))

    def _note_path_length(self, mean: float) -> None:
        if math.isfinite(mean):
            progress, news = self.progress, _share_of_new_lengths(self.progress)
            progress.mean_path_length += news * (mean - progress.mean_path_length)
            progress.path_length_steps += 1

    def _optimizer(self, name: str, penalty_interval: int | None) -> Optimizer:
        # A lazy penalty adds updates, so the rate and beta2 are adjusted (Karras et al., 2020).
        share = penalty_interval / (penalty_interval + 1) if penalty_interval else 1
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
        reseed(seed, *devices_that_draw(self.players.G.device))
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
        self._outcomes[loss_of.__name__] = optimizer.queue_updates()


def _share_of_new_lengths(progress: Progress) -> float:
    """The mean starts at the first lengths. From zero, it would shrink a trained G's paths."""
    return 1 / min(progress.path_length_steps + 1, _PATH_LENGTH_MEMORY)


def devices_that_draw(device: torch.device) -> list[torch.device]:
    """A lone process may have networks that place some of their layers on further GPUs."""
    count = gpu_count(device) if process_group.get_world_size() == 1 else 1
    return [counted_from(device, number) for number in range(count)]


def kept_share(settings: Settings, images: int) -> float:
    """How much of Gs a step keeps. With a ramp, the half-life is at most that share of the run."""
    half_life = 1000 * settings.ema_kimg
    if settings.ema_rampup:
        half_life = min(half_life, settings.ema_rampup * images)
    return 0.5 ** (settings.batch / half_life) if half_life else 0


def first_layers(D: Network, count: int) -> list[torch.Tensor]:
    """The variables that would be trained in the first `count` layers that have trainables."""
    if not count:
        return []
    found = [(len(output.shape), each) for _, output, each in D.list_layers() if each]
    # An embedding of the label may be listed ahead of the layers that see the image.
    start = next((index for index, (axes, _) in enumerate(found) if axes == 4), 0)
    layers = [variables for _, variables in found[start:]]
    if count >= len(layers):
        raise Error(
            f"{D.name} has {counted(len(layers), 'layer')} with weights, and one must be left to "
            f"train. Use a --freeze-d below {len(layers)}."
        )
    return [each for variables in layers[:count] for each in variables if each.requires_grad]


@contextmanager
def _held_still(variables: list[torch.Tensor]) -> Iterator[None]:
    """Freezes them only for a while, or a snapshot would pass that on to later runs."""
    try:
        for each in variables:
            each.requires_grad_(False)
        yield
    finally:
        for each in variables:
            each.requires_grad_(True)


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
