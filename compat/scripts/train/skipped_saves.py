"""Under torchrun only rank 0 saves. Another rank waits for that file before it reads one.

No message is sent, because a save that the clock decides may happen on one rank alone. The file is
known by the checksums of the weights, which all ranks share.
"""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from torchtfutil.base import process_group
from torchtfutil.base.errors import Error, warn
from torchtfutil.compat.formats.checkpoints import state_file
from torchtfutil.compat.formats.checkpoints.bundle import BundleReader, raw_bytes
from torchtfutil.compat.formats.wire import masked_crc32c

_PATIENCE = 120  # seconds after the save


@dataclass
class _Save:
    prefix: str
    checksums: dict[str, int]
    state: tuple[Path, str] | None  # the state file, and its name for the checkpoint
    deadline: float

    def is_written(self) -> bool:
        if self.state is not None:
            path, name = self.state
            if not any(name in entry for entry in state_file.read_state(path)):
                return False
        try:
            reader = BundleReader(self.prefix)
        except Error:
            return False
        return all(k in reader and reader.checksum(k) == v for k, v in self.checksums.items())


_latest: list[_Save] = []  # at most one, since rank 0 writes them in order


def note(prefix: str, weights: Mapping[str, np.ndarray], state: tuple[Path, str] | None) -> None:
    checksums = {name: masked_crc32c(raw_bytes(value)) for name, value in weights.items()}
    _latest[:] = [_Save(prefix, checksums, state, time.monotonic() + _PATIENCE)]


def wait() -> None:
    """Returns once rank 0 has written what this rank last skipped."""
    for save in _latest.copy():
        while not save.is_written():
            if time.monotonic() > save.deadline:
                warn(
                    f"Rank {process_group.get_rank()} saved {save.prefix}, but sees no such file "
                    "from rank 0, which alone writes. It goes on with the files that are there."
                )
                break
            time.sleep(0.02)
        _latest.clear()
