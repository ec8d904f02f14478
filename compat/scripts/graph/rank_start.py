"""Making a program one rank among those that torchrun has started."""

import functools
import multiprocessing
import random
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from torchtfutil.base import process_group
from torchtfutil.compat.scripts.graph import rank_files
from torchtfutil.state.session import checked_device, get_default_session


@functools.cache
def join() -> None:
    """`torchtfutil run` calls it at once, and otherwise the first session does."""
    if not process_group.is_one_of_several() or multiprocessing.parent_process():
        return
    process_group.join(get_default_session().device)
    process_group.require_group()
    process_group.share_seed()
    if process_group.can_meet():
        rank_files.share()
    if rank := process_group.get_rank():
        _draw_apart(rank)


def message_device(device: torch.device) -> torch.device:
    """NCCL takes no tensor on the host, so a session on the CPU sends through the rank's GPU."""
    kinds = [each.partition(":")[0] for each in dist.get_backend_config().split(",")]
    return device if device.type in kinds else checked_device(kinds[0])


def _draw_apart(rank: int) -> None:
    """A seed gives rank 0 the numbers of a lone process, and each other rank its own."""
    numpy_seed, python_seed = np.random.seed, random.seed

    def seed_numpy(seed: Any = None) -> None:
        numpy_seed(seed)
        numpy_seed([np.random.randint(2**31), rank])

    def seed_python(a: Any = None, version: int = 2) -> None:
        python_seed(a, version)
        python_seed(f"{random.random()} {rank}")

    np.random.seed, random.seed = seed_numpy, seed_python
    seed_numpy(np.random.randint(2**31))  # the program may have set a seed already
    seed_python(random.random())
    torch.manual_seed(int(torch.randint(2**62, ())) + rank)
