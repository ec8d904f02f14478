"""Made-up inputs, for comparing a network with something else."""

from typing import Any

import numpy as np
import torch

from torchtfutil.network.body import Template


def sample_input(template: Template, batch: int, size: int, random: np.random.RandomState) -> Any:
    """`size` is for free axes. A scalar float is usually a rate such as keep_prob, so it is 1."""
    shape = [(size if axis else batch) if n is None else n for axis, n in enumerate(template.shape)]
    if len(shape) == 3 and template.shape[0] is None and template.shape[2] in (1, 3, 4):
        shape[0] = size if template.shape[1] is None else batch  # one image, or sequences
    if not template.dtype.is_floating_point:
        return random.randint(256, size=shape) * (template.dtype == torch.uint8)
    if not shape:
        return 1.0
    return random.uniform(size=shape) if len(shape) > 2 else random.standard_normal(shape)
