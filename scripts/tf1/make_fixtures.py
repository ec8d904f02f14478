"""Pickle the tests' networks under TensorFlow 1.15, and record what it computes with them.

python3.7 scripts/tf1/make_fixtures.py     (set-up: docs/development.md)
"""

from pathlib import Path

import numpy as np
from recording import record

TESTS = Path(__file__).resolve().parents[2] / "tests"
QUIET = {"randomize_noise": False}
STYLED_CALLS = [
    {"kwargs": QUIET},
    {"kwargs": {**QUIET, "truncation_psi": -0.3, "grouped": False}, "set": {"contrast": 1.5}},
    {"kwargs": {**QUIET, "is_training": True, "return_styles": True}},
]
LODS = [{"set": {"lod": lod}} for lod in (0, 0.4, 1, 1.5, 2)]

# Name: (module, function, input shapes, static arguments, calls, pickle version)
CASES = {
    "growing": ("growing", "generator", [(3, 6), (3, 0)], {}, LODS, 2),
    "critic": ("growing", "discriminator", [(8, 3, 8, 12)], {}, [{}], 2),
    "styled_v3": ("styled", "generator", [(3, 5), (3, 0)], {}, STYLED_CALLS[:1], 3),
    "styled": ("styled", "generator", [(3, 5), (3, 2)], {"label_size": 2}, STYLED_CALLS, 4),
    "styled_v5": ("styled", "generator", [(1, 5), (1, 0)], {}, STYLED_CALLS[:1], 5),
}


def main():
    for name, (module, *case) in CASES.items():
        pickled, arrays = record((TESTS / "networks" / f"{module}.py").read_text(), *case)
        (TESTS / "fixtures" / f"{name}.pkl").write_bytes(pickled)
        np.savez_compressed(TESTS / "fixtures" / f"{name}.npz", **arrays)


if __name__ == "__main__":
    main()
