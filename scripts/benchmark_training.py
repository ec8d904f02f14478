"""The share of a training step that augmentation takes, and the share spent waiting for data.

    python scripts/benchmark_training.py [FILE ...] [--resolution 256] [--device cuda]

FILE holds (G, D, Gs). Without one it makes full-size networks of its own. The data are large
JPEGs that it makes, and the settings are those that `train` would choose.
"""

import argparse
import os
import tempfile
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import PIL.Image
import torch
from benchmark import own_network, timed

import torchtfutil as tfutil
from torchtfutil.gan.loop import Run


def make_photos(folder, count, width):
    """Smooth colours under grain, so that they decode as slowly as a camera's."""
    random, size = np.random.RandomState(0), (width, width * 3 // 4)
    grain = random.randint(24, size=[*size[::-1], 3], dtype=np.uint8)
    folder.mkdir()
    for index in range(count):
        colours = PIL.Image.fromarray(random.randint(232, size=[6, 8, 3], dtype=np.uint8))
        pixels = np.asarray(colours.resize(size, PIL.Image.Resampling.BILINEAR)) + grain
        PIL.Image.fromarray(pixels).save(folder / f"{index:04d}.jpg", quality=92)


def own_networks(resolution, width):
    return [own_network(builder, resolution, width) for builder in ("modulated", "discriminator")]


def set_up(networks, folder, args):
    """The trainer that `train` makes, before its first step."""
    G, options = networks[0], {"batch": args.batch, "precision": args.precision}
    if G.num_inputs > 1 and 0 not in G.input_shapes[1]:
        classes = (G.input_shapes[1][1:] or [1])[0]
        np.save(folder / "labels.npy", np.arange(args.photos) % classes)
        options["labels"] = folder / "labels.npy"
    with mock.patch.object(Run, "train", autospec=True) as run:
        tfutil.train(folder / "run", fine_tune=networks, data=folder / "photos", **options)
    return run.call_args.args[0]._trainer


def measure(trainer, args):
    """Each step is made with and without augmentation in turn, so both have the same penalties."""
    adaptive, progress = replace(trainer.settings, augment="ada"), trainer.progress
    seconds = {"with": 0.0, "without": 0.0, "data": 0.0}
    with closing(trainer.data.batches(0, adaptive.batch, 0, 1)) as batches:
        for step in [0, *range(args.steps)]:
            is_warm = progress.steps > 0
            for name in ("with", "without")[:: 1 if step % 2 else -1]:
                trainer.settings = adaptive if name == "with" else replace(adaptive, augment="none")
                trainer.augmenter.strength, progress.steps = args.strength * (name == "with"), step
                start = time.perf_counter()
                batch = next(batches)
                seconds["data"] += is_warm * (time.perf_counter() - start) / 2
                seconds[name] += is_warm * timed(lambda x=batch: trainer.step(x), args.device)
    whole, augmentation = seconds["with"] + seconds["data"], seconds["with"] - seconds["without"]
    print(f"  a step of {adaptive.batch} images: {1000 * whole / args.steps:.1f} ms")
    print(f"  augmentation at strength {args.strength}: {augmentation / whole:.1%}")
    print(f"  waiting for data: {seconds['data'] / whole:.2%}", flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("files", nargs="*")
    parser.add_argument("--device", type=torch.device, default=torch.device(default))
    parser.add_argument("--resolution", type=int, nargs="+", default=[256])
    parser.add_argument("--width", type=int, default=512, help="the most channels of a layer")
    parser.add_argument("--batch", type=int)
    parser.add_argument("--precision")
    parser.add_argument("--strength", type=float, default=0.5)
    parser.add_argument("--steps", type=int, default=32, help="R1 comes once in 16")
    parser.add_argument("--photos", type=int, default=64)
    parser.add_argument("--photo-width", type=int, default=4000)
    args = parser.parse_args()
    print(f"torch {torch.__version__}, {args.device}, {torch.get_num_threads()} threads")
    with (
        tfutil.create_session({"device": args.device}),
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, XDG_CACHE_HOME=folder),  # so that no photo is fitted already
    ):
        make_photos(Path(folder, "photos"), args.photos, args.photo_width)
        for source in args.files or args.resolution:
            networks = tfutil.load(source) if args.files else own_networks(source, args.width)
            start = time.perf_counter()
            trainer = set_up(networks, Path(folder), args)
            print(f"{source}: {trainer.players.G!r}")
            print(f"  setting up, with {args.photos} photos: {time.perf_counter() - start:.1f} s")
            measure(trainer, args)


if __name__ == "__main__":
    main()
