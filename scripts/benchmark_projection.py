"""Project a generator's own pictures back, and print how close they come, in dB.

    python scripts/benchmark_projection.py network.pkl --seeds 5 --perceptual none

Each seed is drawn with the stored noise and with its own. "Result" is the picture that projection
gives. "Point" is the found point under the target's true noise, which fitted noise cannot raise.
"""

import argparse
from dataclasses import replace

import numpy as np

import torchtfutil as tfutil
from torchtfutil.judging import projection
from torchtfutil.storage.network_choice import choose_generator


def scores(net, seed, noise, **options):
    count = tfutil.Painter(net).num_classes
    (target,) = tfutil.generate(net, seed, classes=seed % count if count else None, noise=noise)
    found = tfutil.project(net, target, **options)
    (point,) = tfutil.generate(net, replace(found.latents, seeds=[seed]), noise=noise)
    return found.psnr, projection.psnr(point, target)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--seeds", type=int, default=5, help="how many, from 1")
    parser.add_argument("--noise", nargs="+", default=["stored", "seed"], help="of the targets")
    parser.add_argument("--perceptual")
    parser.add_argument("--steps", type=int, default=projection.STEPS)
    args = parser.parse_args()
    net = choose_generator(tfutil.load(args.file), None, args.file)
    network = projection.perceptual_network(args.perceptual, net.device) or projection.NO_NETWORK
    for noise in args.noise:
        seeds = range(1, args.seeds + 1)
        rows = [scores(net, x, noise, perceptual=network, steps=args.steps) for x in seeds]
        for name, values in zip(("result", "point"), np.transpose(rows), strict=True):
            summary = f"min {values.min():.1f}, median {np.median(values):.1f}"
            print(f"{noise} noise, {name}: {summary}, all {values.round(1)}", flush=True)


if __name__ == "__main__":
    main()
