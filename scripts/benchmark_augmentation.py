"""What adaptive augmentation gains on 500 digits: a small convolutional GAN with it, and without.

    python scripts/benchmark_augmentation.py mnist.npz --out runs [--kimg 100] [--seeds 0 1]

docs/training-gans.md makes mnist.npz. Every tenth digit is trained on. The Fréchet distance is to
the others, in the features of a small classifier that learns from them.
"""

import argparse
import itertools
from pathlib import Path

import numpy as np
import torch
from torch import nn

import torchtfutil as tfutil

WIDTHS = [1, 32, 64, 128]  # from 32 pixels down to 4


class Generator(nn.Sequential):
    def __init__(self, latent_size):
        super().__init__(nn.Linear(latent_size, 2048), nn.Unflatten(1, (128, 4, 4)))
        for pair in itertools.pairwise(WIDTHS[::-1]):
            self.extend([nn.LeakyReLU(0.2), nn.ConvTranspose2d(*pair, 4, 2, 1)])
        self.append(nn.Tanh())


class Discriminator(nn.Sequential):
    def __init__(self):
        super().__init__()
        for pair in itertools.pairwise(WIDTHS):
            self.extend([nn.Conv2d(*pair, 4, 2, 1), nn.LeakyReLU(0.2)])
        self.extend([nn.Flatten(), nn.Linear(2048, 1)])


def digit_features(images, labels):
    """A classifier without its last layer. It takes RGB from 0 to 1."""
    torch.manual_seed(0)
    pairs = [(3, 16), (16, 32), (32, 64)]
    blocks = [nn.Sequential(nn.Conv2d(*x, 3, 1, 1), nn.ReLU(), nn.MaxPool2d(2)) for x in pairs]
    features = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(1024, 128), nn.ReLU())
    classifier = nn.Sequential(features, nn.Linear(128, 10))
    optimizer = torch.optim.Adam(classifier.parameters())
    x, y = torch.tensor(images)[:, None].expand(-1, 3, -1, -1) / 255, torch.tensor(labels)
    for rows in torch.randint(len(x), [600, 64]):
        optimizer.zero_grad()
        nn.functional.cross_entropy(classifier(x[rows]), y[rows]).backward()
        optimizer.step()
    return tfutil.Network("digit_features", features, input_shapes=[[None, 3, 32, 32]])


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("digits")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--kimg", type=float, default=100)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    args = parser.parse_args()

    with np.load(args.digits) as arrays:
        images, labels = arrays["images"], arrays["labels"]
    is_few = np.arange(len(images)) % 10 == 0
    few, others = args.out / "few.npz", args.out / "others.npz"
    args.out.mkdir(parents=True, exist_ok=True)
    np.savez(few, images=images[is_few])
    np.savez(others, images=images[~is_few])
    features = digit_features(images[~is_few], labels[~is_few])
    judge = tfutil.Judge(others, features=features, feature_range=(0, 1), num_images=10_000)

    def distance(judged):
        return f"{judge.scores(judged, warns=False)['fid'].value:.1f}"

    lines = [f"The training digits themselves: {distance(few)}"]
    players = {"generator": Generator, "discriminator": Discriminator}
    options = {"latent_size": 32, "learning_rate": 0.001, "data": few, "kimg": args.kimg}
    for seed, augment in itertools.product(args.seeds, ("none", "ada")):
        out = args.out / f"{augment}-{seed}"
        tfutil.train(out, **players, **options, augment=augment, seed=seed)
        snapshots = [tfutil.load(each, trust=True) for each in sorted(out.glob("snapshot-*"))]
        figures = ", ".join(distance(each["Gs"]) for each in snapshots)
        lines.append(f"Seed {seed}, --augment {augment}, at each snapshot: {figures}")
    print("\n".join(lines))


if __name__ == "__main__":
    main()
