"""How many torch calls a file's last network makes on a GPU, which is its cost at a small batch.

    python scripts/benchmark_calls.py FILE ... [--kwargs '{"randomize_noise": false}']

It counts all that reach torch's dispatcher. Without CUDA it uses the tests' simulated GPU.
"""

import argparse
import json
import sys
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import torchtfutil as tfutil


class Calls(TorchDispatchMode):
    total = views = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.total, self.views = self.total + 1, self.views + op.is_view
        return op(*args, **(kwargs or {}))


@torch.no_grad()
def count(net, kwargs):
    x = torch.zeros(1, *net.input_shape[1:], device=net.device)
    inputs = x, *[None] * (net.num_inputs - 1)
    net(*inputs, **kwargs)
    with Calls() as calls:
        net(*inputs, **kwargs)
    return f"{calls.total} calls, {calls.views} of them views"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("files", nargs="+")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "sim")
    parser.add_argument("--kwargs", type=json.loads, default={})
    args = parser.parse_args()
    if args.device == "sim":
        sys.path.append(str(Path(__file__).parents[1] / "tests"))
        import simulated_device

        simulated_device.install()
    for path in args.files:
        loaded = tfutil.load(path, device=args.device)
        net = loaded[-1] if isinstance(loaded, tuple) else loaded
        print(f"{Path(path).name}: {net!r}")
        print(f"  not frozen: {count(net, args.kwargs)}")
        print(f"  frozen: {count(net.freeze(), args.kwargs)}")


if __name__ == "__main__":
    main()
