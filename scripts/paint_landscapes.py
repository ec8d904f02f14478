"""Paint the random landscapes that the second demo network is trained on.

python scripts/paint_landscapes.py landscapes.npy     (the training: docs/development.md)
"""

import argparse
from concurrent.futures import ProcessPoolExecutor

import numpy as np

SIZE, FINE = 64, 128  # painted at twice the size, for smooth edges
Y, X = (np.mgrid[:FINE, :FINE, :1][:2] + 0.5) / FINE
# From night to noon: the top of the sky, its foot, the sun, and the light on the land.
HOURS = np.array(
    [
        [[8, 12, 40], [44, 62, 112], [235, 238, 255], [40, 52, 95]],
        [[38, 30, 96], [214, 96, 128], [255, 205, 175], [95, 70, 125]],
        [[66, 74, 150], [255, 150, 66], [255, 235, 170], [190, 120, 110]],
        [[86, 146, 205], [255, 222, 165], [255, 250, 220], [250, 210, 165]],
        [[44, 122, 222], [192, 228, 250], [255, 255, 245], [255, 255, 255]],
    ]
)
# Desert, autumn, meadow, forest and rock.
GROUNDS = np.array([[205, 150, 85], [165, 80, 35], [105, 150, 50], [25, 95, 65], [85, 100, 130]])


def mixed(a, b, share):
    return a + (b - a) * np.clip(share, 0, 1)


def between(stops, share):
    index, rest = divmod(share * (len(stops) - 1), 1)
    return mixed(stops[int(index)], stops[int(index) + 1], rest)


def ridge(random, roughness):
    """A height for each column: ever finer and lower zigzags, added up."""
    zigzags = (
        np.interp(X[0], np.linspace(0, 1, count), random.uniform(-1, 1, count)) * roughness**octave
        for octave, count in enumerate([4, 7, 13])
    )
    return sum(zigzags)


def landscape(seed):
    random = np.random.default_rng(seed)
    hour, shore, rough = random.random(), random.uniform(0.6, 0.85), random.uniform(0.2, 0.6)
    top, foot, sun, light = between(HOURS, hour)
    ground = between(GROUNDS, random.random()) * light / 255
    y = shore - np.abs(Y - shore)  # the lake mirrors all that is above it

    picture = mixed(top, foot, (y / (shore - 0.15)).clip(0) ** 1.5)
    height = 0.1 + 0.3 * random.uniform(0.3, 1) * (1 - abs(hour - 0.42))
    distance = np.hypot(X - random.uniform(0.12, 0.88), y - height)
    picture = mixed(picture, sun, 0.6 * np.exp(-distance / random.uniform(0.06, 0.16)))
    picture = mixed(picture, sun, (random.uniform(0.045, 0.085) - distance) * FINE)

    tallness = random.uniform(0.16, 0.36)
    for rise, haze in [(1, 0.55), (0.6, 0.3), (0.25, 0.05)]:
        crest = shore - tallness * (rise + (0.15 + 0.25 * rise) * ridge(random, rough))
        land = mixed(ground * (0.6 + haze), mixed(top, foot, 0.6), haze + 0.9 * (y - crest) * rise)
        picture = mixed(picture, land, (y - crest) * FINE)

    picture = np.where(shore < Y, mixed(picture, top * 0.7, 0.25 + (Y - shore)), picture)
    return picture.reshape(SIZE, 2, SIZE, 2, 3).mean((1, 3)).round().astype(np.uint8)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out")
    parser.add_argument("--count", type=int, default=10_000)
    args = parser.parse_args()
    with ProcessPoolExecutor() as pool:
        np.save(args.out, list(pool.map(landscape, range(args.count), chunksize=100)))


if __name__ == "__main__":
    main()
