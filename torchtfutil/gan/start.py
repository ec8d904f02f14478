"""Setting a run up: from a file of networks, from build functions, or from a snapshot."""

import copy
import random
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torchtfutil.base import process_group
from torchtfutil.base.addresses import without_secrets
from torchtfutil.base.draws import draws_undone, reseed
from torchtfutil.base.errors import Error
from torchtfutil.checkpoints.model_file import ModelFile
from torchtfutil.datasets.data import TrainingSet
from torchtfutil.gan import defaults, log, players, rebuilds, snapshots
from torchtfutil.gan.folder import RunFolder
from torchtfutil.gan.lineup import Lineup
from torchtfutil.gan.loop import Run
from torchtfutil.gan.recipes import Recipe
from torchtfutil.gan.run_scores import RunScores
from torchtfutil.gan.settings import Settings
from torchtfutil.gan.snapshots import Snapshot
from torchtfutil.gan.trainer import Progress, Trainer, devices_that_draw, first_progress
from torchtfutil.network.network import Network
from torchtfutil.state.session import create_session, get_default_session
from torchtfutil.storage import stored_file


@dataclass
class Start:
    """`changes` are the settings that were given; a snapshot or the defaults supply the rest."""

    out: Path
    changes: dict[str, Any]
    network: Any  # the name of a file, or loaded networks
    recipe: Recipe
    resume: Path | None
    device: str | None
    trust: bool
    source_path: Path | None
    graph_options: dict[str, Any]  # inputs, outputs and checkpoint
    dry_run: bool

    def train(self) -> players.Players:
        """Every rank must call this. Nothing is written until the checks have passed."""
        # A session of its own keeps the caller's summaries and device apart from the run's.
        session = create_session({"device": self.device or get_default_session().device})
        process_group.join(session.device)
        folder = RunFolder(self.out, self._origin() | self.changes)
        with (
            session.as_default(),
            _generators_kept(session.device),
            torch.enable_grad(),
            closing(folder),
            log.noting_warnings() as heard,
        ):
            resume = self.out if not self.dry_run and folder.is_restarted() else self.resume
            snapshot = None if resume is None else snapshots.read(resume)
            trainer = self._prepare(snapshot, folder)
            scores = RunScores(trainer, self.out, self.trust)
            if self.dry_run:
                _try_a_pass(trainer)
                if process_group.get_rank() == 0:
                    print(*log.opening(trainer), "A dry run: nothing is trained.", sep="\n")
                return trainer.players
            folder.take(snapshot)
            run = Run(trainer, self.out, snapshot.path if snapshot else None, self._origin())
            run.train(scores, heard)
        return trainer.players

    def _origin(self) -> dict[str, Any]:
        """The given options that are no settings, as `train` names them."""
        options = {"fine_tune": self.network, "resume": self.resume}
        options |= vars(self.recipe) | self.graph_options
        options |= {"trust": self.trust, "source_path": self.source_path}
        given = {name: value for name, value in options.items() if value}
        return given | ({"conditional": False} if self.recipe.conditional is False else {})

    def _prepare(self, snapshot: Snapshot | None, folder: RunFolder) -> Trainer:
        state = None if snapshot is None else snapshot.state
        chosen = defaults.merged(state["settings"] if state else {}, self.changes)
        if "data" not in chosen:
            raise Error("--data is needed: a folder or zip of images, .npy, .npz or TFRecords.")
        settings = Settings(**chosen)
        settings.check()
        seed = settings.seed + process_group.get_rank()
        np.random.seed(seed % 2**32)
        reseed(seed, *devices_that_draw(get_default_session().device))
        process_group.share_seed()
        self._check_place(Path(settings.data), snapshot)
        folder.check(snapshot)

        team, training_set = self._open(settings, snapshot)
        is_new = self.recipe.generator is not None
        settings = defaults.suited(chosen, team, len(training_set.images), is_new)
        if state is None:
            progress = first_progress(team, settings.initial_resolution, is_new)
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
        recorded = snapshot.state["data"] if snapshot else {}
        lineup = Lineup(settings, self.recipe, recorded.get("choice_seed", settings.seed))
        if snapshot is not None:
            return lineup.resumed(snapshot, self.trust, self.source_path)
        if self.recipe.generator is not None:
            return lineup.new()
        if isinstance(self.network, str):
            options = {**self.graph_options, "trust": self.trust, "source_path": self.source_path}
            content = ModelFile(self.network, device=None, **options).load()
            return lineup.fine_tuned(content, without_secrets(self.network))
        content = copy.deepcopy(self.network)
        for _, network in stored_file.find(content, Network):
            network.to(get_default_session().device)
        return lineup.fine_tuned(content, "fine_tune")


@contextmanager
def _generators_kept(device: torch.device) -> Iterator[None]:
    """The run seeds them all, and the caller's next draws must not follow from its seed."""
    with draws_undone(*devices_that_draw(device)), ExitStack() as undo:
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(random.setstate, random.getstate())
        yield


def _try_a_pass(trainer: Trainer) -> None:
    """Shows up a number of rows that the networks cannot take, and changes neither."""
    team, settings = trainer.players, trainer.settings
    rows = settings.batch // process_group.get_world_size() // settings.accumulate
    labels = torch.from_numpy(trainer.data.batch(range(rows))[1]).to(team.G.device)
    fakes = rebuilds.sample(team.G, lambda: team.fakes(labels))
    rebuilds.sample(team.D, lambda: team.judge(fakes, labels)[0])
