"""The TF32 switch, as each convolution finds it. It exists without a GPU too."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

cudnn = torch.backends.cudnn


class Switches(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "convolution" in str(func):
            self.seen.add(cudnn.conv.fp32_precision == "tf32")
        return func(*args, **(kwargs or {}))


def rounds(action):
    with Switches() as switches:
        result = action()
    assert cudnn.allow_tf32
    return switches.seen, result
