"""The seed of a program's graph. `ops.random_draws` gives each random op its share of it."""

from typing import Any

import torch

from torchtfutil.base.process_group import get_rank
from torchtfutil.compat.scripts.graph.program_graph import default_graph
from torchtfutil.compat.scripts.program_names import program


@program("set_random_seed", "random.set_random_seed")
def set_random_seed(seed: Any) -> None:
    default_graph().seed = seed
    if seed is not None:  # networks draw from the global generator
        torch.manual_seed(int(seed) + get_rank())
