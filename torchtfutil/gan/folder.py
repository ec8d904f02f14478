"""A run's folder. One run uses it at a time, and a run replaces only its own files."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import filelock

from torchtfutil.base import process_group
from torchtfutil.base.addresses import without_secrets
from torchtfutil.base.errors import Error
from torchtfutil.base.files import atomic_write
from torchtfutil.compat.formats.file_kinds import Kind, identify
from torchtfutil.gan import snapshots
from torchtfutil.gan.snapshots import Snapshot

_LOCK_NAME, _COMMAND_NAME = ".train.lock", ".train.json"
OPTIONS_NAME = "training_options.json"


class RunFolder:
    """Every rank must call the methods. Rank 0 holds the lock, which ends with its process."""

    def __init__(self, path: Path, command: dict[str, Any]) -> None:
        """`command` is the options, which torchrun repeats when it restarts the ranks."""
        self.path, self._command = path, options_as_json(command).encode()
        self._lock = filelock.FileLock(path / _LOCK_NAME, timeout=0)

    def is_restarted(self) -> bool:
        """Whether torchrun has started this command again, and it has a snapshot to go on from."""
        # torchrun counts restarts on each machine separately, so take the largest count.
        count = max(process_group.gather(int(os.environ.get("TORCHELASTIC_RESTART_COUNT", -1))))

        def find() -> bool:
            if (self.path / _LOCK_NAME).exists():  # a refused command must leave no lock file
                self._take_lock()
            with suppress(OSError):
                if (self.path / _COMMAND_NAME).read_bytes() == self._command:
                    # An earlier launch wrote it. A restart of this one must not resume that run.
                    if count == 0:
                        (self.path / _COMMAND_NAME).unlink()
                    return count > 0 and bool(snapshots.in_folder(self.path))
            return False

        return process_group.from_rank_0(find)

    def check(self, snapshot: Snapshot | None) -> None:
        """Raises unless a run from `snapshot`, or a new run, may write here."""
        process_group.from_rank_0(lambda: self._check(snapshot))

    def take(self, snapshot: Snapshot | None) -> None:
        """Lock the folder, clear what a kill has left, and record the command for a restart."""

        def take() -> None:
            if not self._lock.is_locked:
                self._take_lock()
                self._check(snapshot)  # another run may have come and gone meanwhile
            with suppress(OSError):
                for path in temporary_files(self.path):
                    path.unlink()
            with atomic_write(self.path / _COMMAND_NAME) as temporary:
                temporary.write_bytes(self._command)

        process_group.from_rank_0(take)

    def close(self) -> None:
        self._lock.release()

    def _take_lock(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except filelock.Timeout:
            raise Error(
                f"Another run is training in {self.path}. Stop it, or choose another --out."
            ) from None
        except (OSError, NotImplementedError) as error:
            reason = getattr(error, "strerror", None) or error
            raise Error(f"Cannot lock {self.path}: {reason}. Choose another --out.") from error

    def _check(self, snapshot: Snapshot | None) -> None:
        found, final = snapshots.in_folder(self.path), self.path / snapshots.FINAL_NAME
        if snapshot is not None and snapshot.path.resolve().parent == self.path.resolve():
            is_taken = max(found, default=0) > snapshot.state["progress"]["images"]
        else:
            is_taken = bool(found)
        if is_taken:
            raise Error(
                f"{self.path} holds another run, or later snapshots of this one. Go on with that "
                f"by --resume {self.path}, or choose another --out."
            )
        if final.exists() and not snapshots.is_copy_of_one(final, list(found.values())):
            raise Error(
                f"The run would replace {final}, whose networks are in no snapshot beside it. "
                "Rename that file, or choose another --out."
            )
        with suppress(OSError):  # stylegan2-ada-pytorch has a file of this name too
            if b'"snapshot_kimg"' not in (self.path / OPTIONS_NAME).read_bytes():
                raise Error(
                    f"The run would replace {self.path / OPTIONS_NAME}, which another program "
                    "wrote. Choose another --out."
                )


def options_as_json(options: dict[str, Any]) -> str:
    def named(value: Any) -> str:
        is_builder = hasattr(value, "__qualname__")  # its text would have its address in memory
        return f"{value.__module__}.{value.__qualname__}" if is_builder else str(value)

    return without_secrets(json.dumps(options, default=named, sort_keys=True, indent=2)) + "\n"


def temporary_files(folder: Path) -> list[Path]:
    """The temporary files that `atomic_write` and safetensors leave behind when killed."""
    files = [each for each in folder.iterdir() if each.is_file()]
    ours = [each for each in files if re.fullmatch(r"\.[0-9a-f]{16}\.tmp", each.name)]
    for path in files if ours else ():
        if re.fullmatch(r"\.tmp[0-9A-Za-z]{6}", path.name):  # other programs use such names too
            with path.open("rb") as file:
                head = file.read(64)
            if identify(head).kind in (Kind.EMPTY, Kind.ZEROS) or b'"torchtfutil.' in head:
                ours = [path, *ours]
    return ours
