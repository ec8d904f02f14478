"""Load seeded truncations and byte changes of a file. Each must give an Error or networks."""

import argparse
import io
import random
import sys
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import torchtfutil


def damaged(whole: bytes, count: int, seed: int) -> Iterator[bytes]:
    """One in four is cut off. The others have one to three bytes changed."""
    chance = random.Random(seed)
    for number in range(count):
        if number % 4 == 0:
            yield whole[: chance.randrange(len(whole))]
            continue
        changed = bytearray(whole)
        for _ in range(number % 4):
            changed[chance.randrange(len(whole))] ^= chance.randrange(1, 256)
        yield bytes(changed)


def outcomes(whole: bytes, count: int, seed: int) -> Counter[str]:
    counts: Counter[str] = Counter()
    for data in damaged(whole, count, seed):
        try:
            with warnings.catch_warnings(action="ignore"):
                torchtfutil.load(io.BytesIO(data), device="cpu")
            counts["network"] += 1
        except torchtfutil.Error:
            counts["error"] += 1
        except Exception as error:
            counts[repr(error)] += 1
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    start = time.perf_counter()
    counts = outcomes(args.file.read_bytes(), args.count, args.seed)
    print(f"{dict(counts)} in {time.perf_counter() - start:.0f} s")
    sys.exit(not counts.keys() <= {"network", "error"})


if __name__ == "__main__":
    main()
