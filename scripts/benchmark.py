"""Time and memory of loading and running a file's last generator, all in one run.

python scripts/benchmark.py FILE [--device cuda]
"""

import argparse
import resource
import statistics
import sys
import time

import numpy as np

import torchtfutil as tfutil


def timed(function):
    start = time.perf_counter()
    result = function()
    return result, time.perf_counter() - start


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e6 if sys.platform == "darwin" else 1e3
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--minibatches", type=int, default=12)
    args = parser.parse_args()

    before = peak_megabytes()
    content, loading = timed(lambda: tfutil.load(args.file, device=args.device))
    net = content[-1] if isinstance(content, tuple | list) else content
    print(
        f"{net!r}\nload: {loading:.2f} s; peak {before:.0f} MB before, {peak_megabytes():.0f} after"
    )

    def draw(rows, **kwargs):
        latents = np.random.RandomState(0).standard_normal([rows, *net.input_shape[1:]])
        labels = [None] * (net.num_inputs - 1)
        options = {"minibatch_size": 1, "out_mul": 127.5, "out_add": 127.5, "out_dtype": np.uint8}
        return timed(lambda: net.run(latents, *labels, **options, **kwargs))

    first = draw(1)[1]
    one = peak_megabytes()
    images, seconds = draw(args.minibatches)
    each, many = seconds / args.minibatches, peak_megabytes()
    print(f"first image: {first:.2f} s; later ones: {each:.2f} s each")
    print(
        f"peak: {one:.0f} MB for one minibatch, {many:.0f} MB for {args.minibatches} with "
        f"{images.nbytes / 1e6:.0f} MB of output; ratio {many / (one + images.nbytes / 1e6):.2f}"
    )

    if net._body.takes_argument("truncation_psi"):
        # With no rows the call traces but computes nothing, so the trace is timed alone.
        cost = statistics.median(
            draw(0, truncation_psi=psi)[1] for psi in np.linspace(0.1, 0.9, 30)
        )
        print(f"a new truncation_psi: {1000 * cost:.1f} ms, or {cost / each:.2%} of an image")


if __name__ == "__main__":
    main()
