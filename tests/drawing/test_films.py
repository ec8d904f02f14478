"""The loop, and the files that it is written to."""

import itertools
import sys
import weakref

import av
import numpy as np
import pytest
import torch
from drawn_networks import assert_same_picture, plain_module, styled_module, synthesized
from PIL import Image, ImageSequence
from support import FIXTURES, assert_close, randn

import torchtfutil as tfutil
from torchtfutil import Latents
from torchtfutil.base.picture_writer import tiled

COLOURS = np.uint8([[255, 0, 0], [0, 200, 0], [30, 60, 220], [255, 255, 255], [0, 0, 0]])


def inputs_during(film, module):
    seen = []
    with module.register_forward_hook(lambda _, args, __: seen.append(args[0].numpy(force=True))):
        frames = list(film)
    return np.concatenate(seen).reshape(len(frames), -1).astype(np.float64)


def test_the_loop_meets_its_keys_and_has_no_jerk():
    net, keys = styled_module(), randn(4, 3, 4)
    path = inputs_during(tfutil.interpolate(net, Latents(keys), 12), net.module.second.paint)
    assert_close(path[::12], keys.reshape(4, -1))
    # A cubic's acceleration is a straight line, so it is continuous if the lines meet at the keys.
    bends = np.roll(path, 1, 0) - 2 * path + np.roll(path, -1, 0)
    ahead, behind = (2 * np.roll(bends, n, 0) - np.roll(bends, 2 * n, 0) for n in (1, -1))
    assert_close(ahead[::12], behind[::12], 2e-3)
    assert np.abs(bends[::12]).max() < 1.1 * np.abs(ahead[::12]).max()  # a corner would stand out


def test_a_loop_through_z_keeps_the_length_of_latents():
    net, keys = plain_module(), 2 * np.eye(5)[:3]
    path = inputs_during(tfutil.interpolate(net, Latents(z=keys), 4, classes=0), net.module)
    assert_close(np.linalg.norm(path, axis=1), np.full(12, 2.0))
    assert_close(path[::4], keys)


def test_a_film_across_classes_blends_the_labels():
    net = styled_module(tinted=True)
    frames = list(tfutil.interpolate(net, 5, 2, classes=[0, 2]))
    w = tfutil.map_seeds(net, 5, classes=[0, 2]).w.mean(0, keepdims=True)
    assert_same_picture(
        frames[1], synthesized(net, w, torch.tensor([0.15, 0, 0.15])[:, None, None])
    )
    with pytest.raises(tfutil.Error, match="nothing between two classes"):
        tfutil.interpolate(plain_module(), 5, classes=[0, 1])


def test_a_film_shows_each_projection_with_its_own_noise():
    net, path = styled_module(tinted=True), FIXTURES / "latents_v1.npz"
    frames = list(tfutil.interpolate(net, path, 2))
    for got, expected in zip(frames[::2], tfutil.generate(net, path), strict=True):
        assert_same_picture(got, expected)


def test_no_key_of_a_film_or_a_mixture_gets_the_noise_of_another():
    net = styled_module()
    (name,) = tfutil.Painter(net).noise
    fitted = Latents(randn(3, 4), noise={name: randn(1, 1, 1, 6, 10)})
    silent, stored = Latents(randn(3, 4, seed=1), noise_mode="none"), Latents(randn(3, 4, seed=2))
    for keys in itertools.permutations([fitted, silent, stored], 2):
        grid = np.asarray(tfutil.mix_styles(net, *keys))
        drawn = [*tfutil.interpolate(net, keys, 1), grid[6:, :10], grid[:6, 10:]]
        for got, expected in zip(drawn, 2 * tfutil.generate(net, keys), strict=True):
            assert_same_picture(got, expected)


@pytest.mark.parametrize("fps", [30, 24, 12.5, 50])
def test_a_gif_keeps_time(tmp_path, fps):
    frames = np.random.randint(256, size=[61, 5, 7, 3], dtype=np.uint8)
    tfutil.save_film(frames, tmp_path / "a.gif", fps)
    with Image.open(tmp_path / "a.gif") as film:
        read = [
            (x.info["duration"], np.array(x.convert("RGB"))) for x in ImageSequence.Iterator(film)
        ]
    durations, pictures = zip(*read, strict=True)
    np.testing.assert_allclose(np.cumsum(durations), np.arange(1, 62) * 1000 / fps, atol=5.001)
    np.testing.assert_array_equal(pictures, frames)


@pytest.mark.parametrize(
    ("shape", "size"),
    [((131, 151, 3), (132, 152)), ((5, 7, 4), (130, 182)), ((5, 7, 1), (130, 182))],
)
def test_mp4_has_the_colours_that_its_tags_say(tmp_path, shape, size):
    colours = np.concatenate([COLOURS, np.full([5, 1], 153, np.uint8)], 1)[:, : shape[2]]
    tfutil.save_film((np.broadcast_to(x, shape) for x in colours), tmp_path / "a.mp4", 30)
    with av.open(tmp_path / "a.mp4") as film:
        assert film.streams.video[0].average_rate == 30
        frames = list(film.decode(video=0))
    shown = {1: colours[:, [0, 0, 0]], 3: colours, 4: colours[:, :3] * 0.6}[shape[2]]
    for frame, (red, green, blue) in zip(frames, shown / 255, strict=True):
        assert (frame.format.name, frame.colorspace, frame.color_range) == ("yuv420p", 1, 1)
        assert (frame.height, frame.width) == size
        luma = 0.2126 * red + 0.7152 * green + 0.0722 * blue  # BT.709
        cb, cr = (blue - luma) / 1.8556, (red - luma) / 1.5748
        got = [bytes(plane)[0] for plane in frame.planes]
        np.testing.assert_allclose(got, [16 + 219 * luma, 128 + 224 * cb, 128 + 224 * cr], atol=2)


@pytest.mark.parametrize("name", ["a.gif", "a.mp4", "frames"])
def test_a_film_that_fails_leaves_the_earlier_one(tmp_path, name):
    def content():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    tfutil.save_film(np.zeros([3, 5, 7, 3]), tmp_path / name)
    before = content()
    for frames, error in (([np.ones([5, 7, 3]), np.ones([6, 7, 3])], "Frame 1"), ([], "one frame")):
        with pytest.raises(tfutil.Error, match=error):
            tfutil.save_film(frames, tmp_path / name)
    assert content() == before


def test_a_grid_keeps_no_picture():
    def pictures():
        for _ in range(9):
            assert sum(each() is not None for each in made) <= 2
            made.append(weakref.ref(picture := np.ones([2, 3, 1], np.uint8)))
            yield picture

    made = []
    assert tiled(pictures(), None, 9).sum() == 54


def test_films_from_the_command_line(command, tmp_path, monkeypatch):
    args = ("generate", FIXTURES / "growing.pkl", "--seeds", "1,2", "--out", tmp_path)
    command(*args, "--png-frames", "--frames", 3)
    (tmp_path / "interpolation" / "notes.txt").touch()
    command(*args, "--png-frames", "--frames", 1)
    names = sorted(each.name for each in (tmp_path / "interpolation").iterdir())
    assert names == ["frame00000.png", "frame00001.png", "notes.txt"]
    (tmp_path / "interpolation.mp4").write_text("mine")
    command(*args, "--mp4", error="--force")
    command(*args, "--mp4", "--frames", 2, "--force")
    command(*args, "--mp4", "--frames", 3, "--fps", 60)
    with av.open(tmp_path / "interpolation.mp4") as film:
        assert len(list(film.decode(video=0))) == 6
    command(*args, "--gif", "--fps", 60, error="at most 50")
    monkeypatch.setitem(sys.modules, "av", None)
    command(*args, "--mp4", error="pip install av")
