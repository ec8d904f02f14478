"""The tutorial's commands in their order, shortened, with a small model as the hub's."""

import json
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
from judge_support import save_hub_model
from manual_support import TUTORIAL, commands

import torchtfutil as tfutil

SHRINKING = {"--kimg": 1 / 1000, "--num-images": 1 / 50, "--steps": 1 / 20}
SHORTER = {"directions": ["--samples", 200], "train": ["--batch", 4]}


def make_photos(folder):
    kinds = [("RGB", "jpg"), ("L", "JPG"), ("CMYK", "jpeg"), ("RGBA", "png"), ("P", "gif")]
    random = np.random.RandomState(0)
    folder.mkdir()
    for index, (mode, suffix) in enumerate([("RGB", "png"), *kinds * 2]):
        colours = PIL.Image.fromarray(random.randint(256, size=[4, 4, 3], dtype=np.uint8))
        photo = colours.resize(random.randint(40, 300, 2).tolist()).convert(mode)
        photo.save(folder / f"{index or 'first'}.{suffix}")


def shortened(words):
    for before, word in zip(["", *words], words, strict=False):
        yield f"{float(word) * SHRINKING[before]:g}" if before in SHRINKING else word
    yield from SHORTER.get(words[0], ["--frames", 2] if "--mp4" in words else [])


def pixels(path):
    with PIL.Image.open(path) as picture:
        return np.asarray(picture)


def test_the_tutorial(command, server, tmp_path, monkeypatch):
    av = pytest.importorskip("av")
    save_hub_model(tmp_path / "hub")
    files = {each.name: each.read_bytes() for each in (tmp_path / "hub").iterdir()}
    server.repositories["facebook/dinov2-small"] = files
    monkeypatch.chdir(tmp_path)
    make_photos(Path("photos"))

    printed = "".join(command(*shortened(words)) for words in commands(TUTORIAL))

    for text in ("11 images", "--augment ada", "time left", "kid", "recall", "dinov2-small", "dB"):
        assert text in printed
    assert json.loads(Path("run/training_options.json").read_text())["kimg"] == 0.008
    for name in ("pictures/grid.png", "pictures/mixing.png", "edits/directions.png"):
        assert pixels(name).std() > 10
    for name, frames in [("film/interpolation.mp4", 8), ("edits/seed0006-direction0.mp4", 8)]:
        with av.open(name) as film:
            assert len(list(film.decode(video=0))) == frames

    # What is handed on is the tuned network, and draws the projection again.
    first, tuned = (tfutil.load(name)[2] for name in ("landscapes.pkl", "tuned.pkl"))
    found = pixels("found/first-projected.png")
    np.testing.assert_array_equal(tfutil.generate(tuned, "found/first-projected.npz")[0], found)
    assert not np.array_equal(tfutil.generate(first, "found/first-projected.npz")[0], found)
