"""Setting a run up: from a file of networks, from build functions, or from a snapshot."""

from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from torchtfutil.base import process_group
from torchtfutil.base.errors import Error
from torchtfutil.checkpoints.restoration import restore_from
from torchtfutil.datasets import data
from torchtfutil.datasets.data import TrainingSet
from torchtfutil.gan import players, snapshots
from torchtfutil.gan.folder import RunFolder
from torchtfutil.gan.loop import Run
from torchtfutil.gan.players import Recipe
from torchtfutil.gan.settings import Settings
from torchtfutil.gan.snapshots import Snapshot
from torchtfutil.gan.trainer import Progress, Trainer, first_progress
from torchtfutil.state.session import create_session, init_tf
from torchtfutil.storage.loader import Loader
from torchtfutil.storage.stored_file import read_file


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

    def train(self) -> None:
        """Every rank must call this. Nothing is written until the checks have passed."""
        device = {} if self.device is None else {"device": self.device}
        process_group.join(create_session(device).device)
        with closing(RunFolder(self.out, asdict(self))) as folder:
            resume = self.out if folder.is_restarted() else self.resume
            snapshot = None if resume is None else snapshots.read(resume)
            trainer = self._prepare(snapshot, folder, device)
            folder.take(snapshot)
            Run(trainer, self.out, snapshot.path if snapshot else None).train()

    def _prepare(
        self, snapshot: Snapshot | None, folder: RunFolder, device: dict[str, str]
    ) -> Trainer:
        state = None if snapshot is None else snapshot.state
        chosen = {**(state["settings"] if state else {}), **self.changes}
        if "data" not in chosen:
            raise Error("--data is needed: a folder or zip of images, .npy, .npz or TFRecords.")
        settings = Settings(**chosen)
        settings.check(process_group.get_world_size())
        init_tf(
            {"rnd.np_random_seed": settings.seed, "rnd.tf_random_seed": settings.seed, **device}
        )
        self._check_place(Path(settings.data), snapshot)
        folder.check(snapshot)

        team, training_set = self._open(settings, snapshot)
        if state is None:
            progress = first_progress(team, settings.initial_resolution, self.recipe is not None)
            return Trainer(team, training_set, settings, progress)
        training_set.go_on_from(state["data"], has_label_file=bool(settings.labels))
        trainer = Trainer(team, training_set, settings, Progress())
        trainer.load_state(state)
        return trainer

    def _check_place(self, data_path: Path, snapshot: Snapshot | None) -> None:
        images = 0 if snapshot is None else snapshot.state["progress"]["images"]
        if len(set(process_group.gather(images))) > 1:
            raise Error("The ranks found different snapshots. Give every machine the same one.")
        if self.out.resolve().is_relative_to(data_path.resolve()):
            raise Error(f"--out lies inside {data_path}, where its grids would count as images.")

    def _open(
        self, settings: Settings, snapshot: Snapshot | None
    ) -> tuple[players.Players, TrainingSet]:
        path, label_file = Path(settings.data), Path(settings.labels) if settings.labels else None
        labels = None
        if self.recipe is not None:
            images = data.open_images(path, None)
            if self.recipe.conditional or label_file:
                labels = data.read_labels(images, label_file)
            label_size = 0 if labels is None else data.label_width(labels)
            team = self.recipe.build(images.shape, label_size)
            images = images.fitted_to(team.image_shape)
            if snapshot is not None:  # the user's own builders need no --trust
                _fill_from(snapshot, team)
        else:
            if snapshot is not None and not self.trust and snapshot.needs_trust():
                raise Error(
                    f"The networks in {snapshot.path} are written in torch. Repeat the first run's "
                    "--generator and --discriminator options, or add --trust to import them."
                )
            file = snapshot.file if snapshot else read_file(str(self.network), self.trust)
            content = Loader(file, None, self.trust, self.source_path).load_all()
            team = players.from_content(content, file.title)
            images = data.open_images(path, team.image_shape)

        width = team.label_shape[0] if team.label_shape else None
        if width != 0:
            labels = data.read_labels(images, label_file, width)
        elif label_file or labels is not None:
            raise Error(f"{team.G!r} takes no labels. Leave out --labels and --conditional.")
        images.description()
        return team, TrainingSet(images, labels, width, settings.seed)


def _fill_from(snapshot: Snapshot, team: players.Players) -> None:
    for role, state in snapshot.network_states().items():
        network, stored = getattr(team, role), state["static_kwargs"]
        if network.static_kwargs != stored:
            raise Error(
                f"{role} in {snapshot.path} was built with {stored}, but these options give "
                f"{dict(network.static_kwargs)}. Repeat the first run's options."
            )
        restore_from(network, snapshot.file, strict=True, network=role)
