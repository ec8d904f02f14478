"""A run's snapshots: ordinary saved files, with the training state beside the networks."""

from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import torch

from torchtfutil.base import process_group
from torchtfutil.base.errors import Error
from torchtfutil.compat.formats.pickles.records import StoredNetwork
from torchtfutil.gan.players import ROLES
from torchtfutil.gan.trainer import Trainer
from torchtfutil.storage import stored_file
from torchtfutil.storage.model_sources import FINAL_NAME as FINAL_NAME
from torchtfutil.storage.model_sources import snapshots_in as in_folder
from torchtfutil.storage.saved_file import save

SNAPSHOT_VERSION = 2
_OFF_IN_VERSION_1 = {"augment": "none", "augment_strength": None, "pl_weight": 0, "ema_rampup": 0}


def write(trainer: Trainer, folder: Path) -> Path:
    path = folder / f"snapshot-{trainer.progress.images:09d}.safetensors"
    state = {"version": SNAPSHOT_VERSION, **trainer.state(), "data": trainer.data.identity()}
    save({**trainer.players.by_role, "training": state}, path)
    return path


def write_once(trainer: Trainer, folder: Path) -> None:
    """The first rank to get here writes the snapshot.

    The others wait for that, because torchrun ends all ranks as soon as one exits.
    """
    is_alone = process_group.get_world_size() == 1
    with nullcontext() if is_alone else filelock.FileLock(folder / ".train.stop.lock"):
        if trainer.progress.images not in in_folder(folder):
            write(trainer, folder)


def is_copy_of_one(final: Path, snapshots: list[Path]) -> bool:
    """Whether `final` has the same networks as one of the snapshots, so that none is lost."""
    with suppress(Error, OSError):
        ours = _variables(stored_file.read_file(final, trust=False).content)
        written = final.stat().st_mtime
        for path in sorted(snapshots, key=lambda each: abs(each.stat().st_mtime - written)):
            with suppress(Error):
                theirs = _variables(stored_file.read_file(path, trust=False).content)
                if len(ours) == len(theirs) and all(map(_is_same, ours, theirs)):
                    return True
    return False


def _variables(content: Any) -> list[Any]:
    found = []
    for _, network in stored_file.find(content, StoredNetwork):
        found += [value for _, value in stored_file.state_of(network).get("variables", ())]
        found += _variables(stored_file.components_of(network))
    return found


def _is_same(a: Any, b: Any) -> bool:
    if not (torch.is_tensor(a) and torch.is_tensor(b) and a.shape == b.shape):
        return False
    return bool(((a == b) | (a.isnan() & b.isnan())).all())


@dataclass
class Snapshot:
    """A snapshot that was read without running any code. Its networks are not built yet."""

    path: Path
    file: stored_file.StoredFile
    state: dict[str, Any]

    def network_states(self) -> dict[str, dict[str, Any]]:
        return {role: stored_file.state_of(self.file.content[role]) for role in ROLES}


def read(path: Path) -> Snapshot:
    """A snapshot itself, or the newest in a folder."""
    if path.is_dir():
        if not (found := in_folder(path)):
            raise Error(f"{path} holds no snapshot to resume from. Start again without --resume.")
        path = found[max(found)]
    file = stored_file.read_file(path, trust=False)
    state = file.content.get("training") if isinstance(file.content, dict) else None
    if not isinstance(state, dict):
        raise Error(f"{path} is not a training snapshot. To start from it, use --fine-tune.")
    if state.get("version") == 1:
        settings = state["settings"] | {"preview_kimg": state["settings"]["snapshot_kimg"]}
        state = {**state, "version": 2, "settings": _OFF_IN_VERSION_1 | settings}
    if state.get("version") != SNAPSHOT_VERSION:
        raise Error(f"{path} is a snapshot of version {state.get('version')}. Upgrade torchtfutil.")
    return Snapshot(path, file, state)
