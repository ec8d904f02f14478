"""Checkpoints: reading against TensorFlow's reader, the memory of `convert`, and scaling.

    python scripts/benchmark_checkpoints.py [--megabytes 1024]

Needs tensorflow-cpu, Linux, and three times that size in the temporary folder.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

import torchtfutil as tfutil
from torchtfutil.checkpoints import open_checkpoint

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
import tensorflow as tf

# A child's ru_maxrss starts from its parent's, so the child reports its own peak.
MEASURED_COMMAND = """
import re, sys
from torchtfutil.cli.main import main
try:
    main(sys.argv[1:])
finally:
    print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def best_times(jobs: dict[str, Callable[[], Any]], rounds: int = 5) -> dict[str, float]:
    """The jobs take turns, after a round that warms the page cache."""
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(rounds + 1):
        for name, job in jobs.items():
            start = time.perf_counter()
            job()
            times[name].append(time.perf_counter() - start)
    return {name: min(each[1:]) for name, each in times.items()}


def write_with_tensorflow(prefix: Path, values: dict[str, np.ndarray]) -> None:
    tf.raw_ops.SaveV2(
        prefix=str(prefix),
        tensor_names=list(values),
        shape_and_slices=[""] * len(values),
        tensors=list(values.values()),
    )


def read_with_tensorflow(prefix: Path) -> dict[str, np.ndarray]:
    reader = tf.train.load_checkpoint(str(prefix))
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


def peak_mib(*arguments: Any) -> float:
    command = [sys.executable, "-c", MEASURED_COMMAND, *map(str, arguments)]
    return int(subprocess.check_output(command).split()[-1]) / 1024


def large(folder: Path, megabytes: int) -> None:
    prefix, random = folder / "large.ckpt", np.random.default_rng(0)
    shares = [16] * 8 + [128] * 48 + [2048] * 256  # a few large tensors, and many small ones
    sizes = [megabytes * 2**18 // share for share in shares]
    write_with_tensorflow(
        prefix, {f"v{i}": random.random(n, np.float32) for i, n in enumerate(sizes)}
    )
    largest = max(each.nbytes for each in open_checkpoint(prefix).tensors.values()) / 2**20
    print(f"{megabytes} MiB in {len(sizes)} tensors; the largest has {largest:.0f} MiB")
    ours, theirs = best_times(
        {
            "ours": lambda: tfutil.load_checkpoint_vars(prefix),
            "theirs": lambda: read_with_tensorflow(prefix),
        }
    ).values()
    print(f"  read: {ours:.2f} s, TensorFlow {theirs:.2f} s: {theirs / ours:.2f} times as fast")
    start_up = peak_mib("--version")
    for name in ("out.safetensors", "out.npz", "out.ckpt"):
        with tempfile.TemporaryDirectory(dir=folder) as out:
            extra = peak_mib("convert", prefix, Path(out, name)) - start_up
        print(
            f"  convert to {name}: {extra:.0f} MiB above the {start_up:.0f} of start-up, "
            f"{extra / largest:.2f} times the largest tensor"
        )


def jobs_for(folder: Path, count: int) -> dict[str, Callable[[], Any]]:
    module = nn.Sequential(*(nn.Linear(16, 16, bias=False) for _ in range(count)))
    values = {f"{i}/kernel": np.full((16, 16), i, np.float32) for i in range(count)}
    prefix = folder / str(count) / "theirs"
    write_with_tensorflow(prefix, values)
    return {
        "read": lambda: tfutil.load_checkpoint_vars(prefix),
        "write": lambda: tfutil.save_checkpoint_vars(values, prefix.with_name("ours")),
        "restore": lambda: tfutil.restore(module, prefix),
    }


def scaling(folder: Path) -> None:
    few, many = jobs_for(folder, 1000), jobs_for(folder, 10_000)
    print("1,000 and 10,000 variables")
    for name in few:
        short, long = best_times({"few": few[name], "many": many[name]}).values()
        print(f"  {name}: {short:.3f} s and {long:.3f} s: {long / short:.1f} times as long")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1024)
    megabytes = parser.parse_args().megabytes
    with tempfile.TemporaryDirectory() as folder:
        large(Path(folder), megabytes)
        scaling(Path(folder))


if __name__ == "__main__":
    main()
