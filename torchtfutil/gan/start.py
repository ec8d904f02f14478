"""Setting a run up: from a file of networks, from build functions, or from a snapshot."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchtfutil import distributed
from torchtfutil.errors import Error
from torchtfutil.gan import data, players, snapshots
from torchtfutil.gan.data import TrainingSet
from torchtfutil.gan.players import ROLES, Recipe
from torchtfutil.gan.settings import Settings
from torchtfutil.gan.trainer import Progress, Trainer, first_progress
from torchtfutil.session import init_tf
from torchtfutil.storage.loading import load, restore


@dataclass
class Start:
    """`changes` are the settings that were given; a snapshot or the defaults supply the rest."""

    out: Path
    changes: dict[str, Any]
    network: str | None
    recipe: Recipe | None
    resume: Path | None
    device: str | None
    trust: bool
    source_path: Path | None

    def prepare(self) -> tuple[Trainer, TrainingSet]:
        """Checks all that can be known up front, and writes nothing."""
        snapshot = None if self.resume is None else snapshots.locate(self.resume)
        state = None if snapshot is None else snapshots.read_state(snapshot)
        chosen = {**(state["settings"] if state else {}), **self.changes}
        if "data" not in chosen:
            raise Error("--data is needed: a folder or zip of images, .npy, .npz or TFRecords.")
        settings = Settings(**chosen)
        settings.check(ranks=1)
        device = {} if self.device is None else {"device": self.device}
        init_tf(
            {"rnd.np_random_seed": settings.seed, "rnd.tf_random_seed": settings.seed, **device}
        )
        settings.check(distributed.get_world_size())
        self._check_place(state["progress"]["images"] if state else 0)

        team, training_set = self._open(settings, snapshot)
        if state is None:
            progress = first_progress(team, settings.initial_resolution, self.recipe is not None)
            return Trainer(team, settings, progress), training_set
        trainer = Trainer(team, settings, Progress(**state["progress"]))
        for role, optimizer in trainer.optimizers.items():
            optimizer.load_state_dict(state["optimizers"][role])
        return trainer, training_set

    def _check_place(self, images: int) -> None:
        if len(set(distributed.gather(images))) > 1:
            raise Error("The ranks found different snapshots. Give every machine the same one.")
        if (latest := max(snapshots.in_folder(self.out), default=-1)) > images:
            raise Error(
                f"{self.out} holds a run that has reached {latest} images. Go on with it by "
                f"--resume {self.out}, or choose another --out."
            )

    def _open(
        self, settings: Settings, snapshot: Path | None
    ) -> tuple[players.Players, TrainingSet]:
        path, label_file = Path(settings.data), settings.labels and Path(settings.labels)
        labels = None
        if self.recipe is not None:
            images = data.open_images(path, None)
            if self.recipe.conditional or label_file:
                labels = data.read_labels(images, label_file or None)
            team = self.recipe.build(
                images.shape, 0 if labels is None else data.label_width(labels)
            )
            if team.image_shape != images.shape:
                images = data.open_images(path, team.image_shape)
            for role in ROLES if snapshot else ():  # the user's own builders need no --trust
                restore(getattr(team, role), snapshot, network=role)  # type: ignore[arg-type]
        else:
            file = str(snapshot or self.network)
            content = load(file, trust=self.trust, source_path=self.source_path)
            team = players.from_content(content, file)
            images = data.open_images(path, team.image_shape)

        if team.label_shape != [0] and labels is None:
            labels = data.read_labels(images, label_file or None)
        elif team.label_shape == [0] and (label_file or labels is not None):
            raise Error(f"{team.G!r} takes no labels. Leave out --labels and --conditional.")
        width = team.label_shape[0] if team.label_shape else None
        return team, TrainingSet(images, labels, width, settings.seed)
