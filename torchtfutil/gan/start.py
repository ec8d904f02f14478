"""Setting a run up: from a file of networks, from build functions, or from a snapshot."""

import copy
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from torchtfutil.base import process_group
from torchtfutil.base.errors import Error
from torchtfutil.checkpoints.restoration import restore_from
from torchtfutil.datasets import data
from torchtfutil.datasets.data import TrainingSet
from torchtfutil.gan import defaults, players, snapshots
from torchtfutil.gan.folder import RunFolder
from torchtfutil.gan.loop import Run
from torchtfutil.gan.players import Recipe
from torchtfutil.gan.run_scores import RunScores
from torchtfutil.gan.settings import Settings
from torchtfutil.gan.snapshots import Snapshot
from torchtfutil.gan.trainer import Progress, Trainer, first_progress
from torchtfutil.state.session import create_session, get_default_session
from torchtfutil.storage.loader import Loader
from torchtfutil.storage.stored_file import read_file


@dataclass
class Start:
    """`changes` are the settings that were given; a snapshot or the defaults supply the rest."""

    out: Path
    changes: dict[str, Any]
    network: Any  # the name of a file, or loaded networks
    recipe: Recipe | None
    resume: Path | None
    device: str | None
    trust: bool
    source_path: Path | None

    def train(self) -> players.Players:
        """Every rank must call this. Nothing is written until the checks have passed."""
        # A session of its own keeps the caller's summaries and device apart from the run's.
        session = create_session({"device": self.device or get_default_session().device})
        process_group.join(session.device)
        folder = RunFolder(self.out, self._origin() | self.changes)
        with session.as_default(), torch.enable_grad(), closing(folder):
            resume = self.out if folder.is_restarted() else self.resume
            snapshot = None if resume is None else snapshots.read(resume)
            trainer = self._prepare(snapshot, folder)
            scores = RunScores(trainer, self.out, self.trust)
            folder.take(snapshot)
            Run(trainer, self.out, snapshot.path if snapshot else None, self._origin()).train(
                scores
            )
        return trainer.players

    def _origin(self) -> dict[str, Any]:
        """The given options that are no settings, as `train` names them."""
        options = {"fine_tune": self.network, "resume": self.resume}
        options |= vars(self.recipe) if self.recipe else {}
        options |= {"trust": self.trust, "source_path": self.source_path}
        return {name: value for name, value in options.items() if value}

    def _prepare(self, snapshot: Snapshot | None, folder: RunFolder) -> Trainer:
        state = None if snapshot is None else snapshot.state
        chosen = defaults.merged(state["settings"] if state else {}, self.changes)
        if "data" not in chosen:
            raise Error("--data is needed: a folder or zip of images, .npy, .npz or TFRecords.")
        settings = Settings(**chosen)
        settings.check()
        create_session({"rnd.np_random_seed": settings.seed, "rnd.tf_random_seed": settings.seed})
        process_group.share_seed()
        self._check_place(Path(settings.data), snapshot)
        folder.check(snapshot)

        team, training_set = self._open(settings, snapshot)
        settings = defaults.suited(chosen, team, len(training_set.images), self.recipe is not None)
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
        elif snapshot is None and not isinstance(self.network, str):
            team = players.from_content(copy.deepcopy(self.network), "fine_tune")
            for network in team.by_role.values():
                network.to(get_default_session().device)
            images = data.open_images(path, team.image_shape)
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
