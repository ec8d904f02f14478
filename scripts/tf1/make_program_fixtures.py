"""Record tests/networks/program_cases.py under TensorFlow 1.15.

python3.7 scripts/tf1/make_program_fixtures.py     (set-up: docs/development.md)
"""

import json
import runpy
from pathlib import Path

import numpy as np
import tensorflow as tf

TESTS = Path(__file__).resolve().parents[2] / "tests"


def main():
    """Text, shapes and types go into one JSON string, and a case's arrays lie end to end."""
    abouts, arrays = {}, {}
    for name, program in runpy.run_path(f"{TESTS}/networks/program_cases.py")["CASES"].items():
        with tf.Graph().as_default():
            found = program(tf)
        abouts[name] = {
            key: x if isinstance(x, str) else [x.dtype.name, x.shape] for key, x in found.items()
        }
        parts = [np.ravel(x) for x in found.values() if not isinstance(x, str)]
        arrays[name] = np.float32(np.concatenate([[], *parts]))
    np.savez_compressed(
        TESTS / "fixtures" / "program_cases.npz", about=json.dumps(abouts), **arrays
    )


if __name__ == "__main__":
    main()
