"""The settings of a training run, which its snapshots store."""

import enum
import math
from dataclasses import dataclass, replace
from typing import Self

from torchtfutil.base.errors import Error
from torchtfutil.datasets.fitting import Fit
from torchtfutil.gan.augmenter import ALL_KINDS, transforms_of


class Loss(enum.StrEnum):
    R1 = "r1"
    WGAN_GP = "wgan-gp"


class Augment(enum.StrEnum):
    ADA = "ada"
    FIXED = "fixed"
    NONE = "none"


class Precision(enum.StrEnum):
    FLOAT32 = "float32"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"


@dataclass
class Settings:
    """Durations are in thousands of real images. `defaults.py` makes some values suit the run."""

    data: str
    labels: str | None = None
    fit: str = Fit.CROP.value
    max_images: int | None = None
    resolution: int | None = None
    kimg: float = 1000
    batch: int = 32
    accumulate: int = 1
    loss: str = Loss.R1.value
    penalty: float = 10
    r1_interval: int = 16
    learning_rate: float = 0.002
    ema_kimg: float = 10
    ema_rampup: float = 0
    augment: str = Augment.NONE.value
    augment_strength: float | None = None
    augment_target: float = 0.6
    augment_kimg: float = 500
    augment_kinds: str = ALL_KINDS
    pl_weight: float = 0
    pl_interval: int = 4
    freeze_d: int = 0
    mirror: bool = False
    precision: str = Precision.FLOAT32.value
    initial_resolution: int | None = None
    lod_hold_kimg: float = 600
    lod_fade_kimg: float = 600
    log_kimg: float | None = None
    preview_kimg: float | None = None
    snapshot_kimg: float | None = None
    metrics: str | None = None
    features: str | None = None
    perceptual: str | None = None
    layer: str | None = None
    feature_range: str | None = None
    num_images: int | None = None
    seed: int = 0

    def scheduled(self) -> Self:
        """With the intervals that were not given. They are not stored, since `kimg` may rise."""
        snapshot = self.snapshot_kimg or _interval(self.kimg / 5, 1, 50)
        return replace(
            self,
            log_kimg=self.log_kimg or _interval(self.kimg / 50, 0.1, 1),
            preview_kimg=self.preview_kimg or min(_interval(self.kimg / 20, 0.2, 50), snapshot),
            snapshot_kimg=snapshot,
        )

    def check(self) -> None:
        kinds = {"fit": Fit, "loss": Loss, "augment": Augment, "precision": Precision}
        for name, kind in kinds.items():
            if (value := getattr(self, name)) not in list(kind):
                raise Error(f"--{name} must be one of {', '.join(kind)}, not {value!r}.")
        may_be_zero = {"penalty", "ema_kimg", "ema_rampup", "lod_hold_kimg", "seed"}
        may_be_zero |= {"augment_strength", "pl_weight", "freeze_d"}
        for name, value in vars(self).items():
            if type(value) in (int, float):
                is_large_enough = value >= 0 if name in may_be_zero else value > 0
                if not (is_large_enough and math.isfinite(value) and value < 2**32):
                    least = "0 or more" if name in may_be_zero else "more than 0"
                    option = name.replace("_", "-")
                    raise Error(f"--{option} must be {least} and below 2**32, not {value}.")
        transforms_of(self.augment_kinds)
        if (self.augment_strength or 0) > 1:
            raise Error(f"--augment-strength must be from 0 to 1, not {self.augment_strength}.")
        if self.augment_target >= 1:
            raise Error(f"--augment-target must be below 1, not {self.augment_target}.")
        if self.augment == Augment.FIXED and self.augment_strength is None:
            raise Error("--augment fixed needs --augment-strength, from 0 to 1.")

    def check_batch(self, ranks: int) -> None:
        if self.batch % (ranks * self.accumulate):
            raise Error(
                f"--batch {self.batch} must be a multiple of {ranks * self.accumulate}: the number "
                f"of processes ({ranks}) times --accumulate ({self.accumulate})."
            )


def _interval(wanted: float, least: float, most: float) -> float:
    """The largest round number that is not above `wanted`, within the limits."""
    rounds = (each for each in (0.2, 0.5, 1, 2, 5, 10, 20, 50) if least < each <= min(wanted, most))
    return max(rounds, default=least)
