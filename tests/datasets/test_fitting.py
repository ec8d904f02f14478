"""Images of any size and colour mode are fitted to the network, once."""

import os
import shutil
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from support import finish, start

import torchtfutil as tfutil
from torchtfutil.datasets import data, image_cache, image_sets
from torchtfutil.datasets.fitting import Fit, fit_picture
from torchtfutil.datasets.image_files import ImageFiles

SHAPE = (3, 8, 8)
LANCZOS = Image.Resampling.LANCZOS


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "torchtfutil" / "images"


@pytest.fixture
def decoded(monkeypatch):
    """The rows that this process has decoded."""
    rows, picture = [], ImageFiles.picture

    def counting(self, row, **options):
        rows.append(row)
        return picture(self, row, **options)

    monkeypatch.setattr(ImageFiles, "picture", counting)
    return rows


def noise(*shape, seed=0):
    return np.random.RandomState(seed).randint(256, size=shape).astype(np.uint8)


def photos(folder, sizes=((16, 24), (32, 16), (4, 4), (8, 8))):
    folder.mkdir(parents=True, exist_ok=True)
    for index, size in enumerate(sizes):
        Image.fromarray(noise(*size, 3, seed=index)).save(folder / f"{index:02}.bmp")
    return folder


def contents(path, *options, shape=SHAPE):
    images = data.open_images(path, shape, *options)
    return images.take(range(len(images)))


def expected(folder, fit="crop"):
    return np.stack([fit_picture(path, SHAPE, fit) for path in sorted(folder.iterdir())])


def entries(cache):
    return [path for path in cache.iterdir() if not path.suffix]


def test_each_fit_against_pillow():
    wide = noise(16, 32, 3)

    def scaled(pixels, *size):
        return np.asarray(Image.fromarray(pixels).resize(size, LANCZOS)).transpose(2, 0, 1)

    wanted = {
        "crop": scaled(wide[:, 8:24], 8, 8),
        "pad": np.pad(scaled(wide, 8, 4), [(0, 0), (2, 2), (0, 0)]),
        "stretch": scaled(wide, 8, 8),
    }
    for fit, pixels in wanted.items():
        for picture in (Image.fromarray(wide), wide.transpose(2, 0, 1)):
            np.testing.assert_array_equal(fit_picture(picture, SHAPE, fit), pixels, strict=True)
    sharp = fit_picture(Image.fromarray(wide[:8, :9]), SHAPE)
    np.testing.assert_array_equal(sharp, wide[:8, :8].transpose(2, 0, 1))
    with pytest.raises(tfutil.Error, match="one of crop, pad, stretch"):
        fit_picture(wide, SHAPE, "zoom")


SIDES, CHANNELS = st.integers(1, 70), st.sampled_from([1, 3, 4])


@settings(max_examples=200)
@given(st.tuples(CHANNELS, SIDES, SIDES), st.tuples(CHANNELS, SIDES, SIDES), st.sampled_from(Fit))
def test_any_picture_fits_any_network_and_keeps_its_level(stored, shape, fit):
    picture = np.full(stored, 90, np.uint8)
    picture[3:] = 255
    pixels = fit_picture(picture, shape, fit)
    assert (pixels.shape, pixels.dtype) == (shape, np.uint8)
    assert {*np.unique(pixels[:3])} - ({0} if fit == Fit.PAD else set()) == {90}


def test_colour_modes_are_converted_and_counted(tmp_path):
    (folder := tmp_path / "set").mkdir()
    turned = Image.Exif()
    turned[0x0112] = 6
    Image.new("RGB", (16, 8), (200, 100, 5)).save(folder / "a.png", exif=turned)
    Image.new("L", (2, 2), 50).save(folder / "b.png")
    Image.new("RGBA", (8, 8), (0, 0, 0, 0)).save(folder / "c.png")
    assert contents(folder, shape=(1, 8, 8))[:, 0, 4, 4].tolist() == [119, 50, 255]
    padded = contents(folder, "pad", shape=(4, 8, 8))
    assert padded[0, :, 0, 3].tolist() == [200, 100, 5, 255]  # upright, it is tall
    assert padded[0, :, 3, 0].tolist() == [0, 0, 0, 0]
    assert data.open_images(folder, SHAPE).description() == (
        "Fitted to 8x8 RGB: 1 cropped at the centre, 1 scaled up (b.png), 1 turned upright, "
        "1 taken from grey, 1 put over white."
    )


@pytest.mark.parametrize("channels", [3, 5])
def test_arrays_are_fitted_too(channels, tmp_path):
    pixels = noise(3, 8, 12, channels)
    np.save(tmp_path / "set.npy", pixels)
    got = contents(tmp_path / "set.npy", shape=(channels, 8, 8))
    np.testing.assert_array_equal(got, pixels[:, :, 2:10].transpose(0, 3, 1, 2))


def test_the_cache_spares_decoding_and_is_never_stale(tmp_path, decoded, cache):
    folder = photos(tmp_path / "set")
    np.testing.assert_array_equal(contents(folder), expected(folder))
    np.testing.assert_array_equal(contents(folder), expected(folder))
    assert decoded == [0, 1, 2, 3]
    assert cache.stat().st_mode & 0o077 == 0

    def edit():  # with the same size and modification time
        before = (path := folder / "00.bmp").stat()
        while path.stat().st_ctime_ns == before.st_ctime_ns:
            Image.fromarray(noise(16, 24, 3, seed=9)).save(path)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    prints = {data.open_images(folder, SHAPE).fingerprint()}
    add = partial(shutil.copy, folder / "00.bmp", folder / "09.bmp")
    for change in (edit, add, (folder / "01.bmp").unlink):
        change()
        for fit in ("crop", "pad"):
            np.testing.assert_array_equal(contents(folder, fit), expected(folder, fit))
            prints.add(data.open_images(folder, SHAPE, fit).fingerprint())
    assert len(prints) == 7


def test_damage_to_the_cache_changes_no_pixel(tmp_path, cache):
    folder = photos(tmp_path / "set")
    wanted = contents(folder)
    (path,) = entries(cache)
    whole = path.read_bytes()
    for at in range(0, len(whole), 23):
        for content in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            path.write_bytes(content)
            np.testing.assert_array_equal(contents(folder), wanted)


@pytest.mark.parametrize("fault", ["no folder", "no room", "no memory either"])
def test_a_cache_that_cannot_be_written_loses_nothing(fault, tmp_path, cache, monkeypatch):
    folder = photos(tmp_path / "set")
    if fault == "no folder":
        (tmp_path / "cache").write_text("a file")
    else:
        usage = shutil.disk_usage(tmp_path)._replace(free=500)
        monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    if fault == "no memory either":
        monkeypatch.setattr(image_cache, "MOST_BYTES_IN_MEMORY", 200)
    with pytest.warns(tfutil.NetworkWarning, match="cannot be cached"):
        np.testing.assert_array_equal(contents(folder), expected(folder))
    assert fault == "no folder" or {path.suffix for path in cache.iterdir()} <= {".lock"}


def test_the_entries_used_longest_ago_go_but_an_open_one_still_reads(tmp_path, cache, monkeypatch):
    folder = photos(tmp_path / "set")
    sets = {fit: data.open_images(folder, SHAPE, fit) for fit in Fit}
    for age, fit in enumerate(["crop", "pad"]):
        sets[fit].description()
        os.utime(cache / sets[fit].fingerprint(), (time.time() - 100 + age,) * 2)
    contents(folder, "crop")
    monkeypatch.setattr(image_cache, "MOST_BYTES", 2 * entries(cache)[0].stat().st_size)
    sets["stretch"].description()
    assert {x.name for x in entries(cache)} == {sets[x].fingerprint() for x in ("crop", "stretch")}
    wanted = expected(folder, "pad")
    shutil.rmtree(folder)
    np.testing.assert_array_equal(sets["pad"].take(range(4)), wanted)


def test_of_a_large_set_only_what_was_resized_is_copied(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(image_sets, "MOST_BYTES_COPIED", 1000)
    folder = photos(tmp_path / "set", [(8, 8)] * 9 + [(9, 9)])
    np.testing.assert_array_equal(contents(folder), expected(folder))
    assert entries(cache)[0].stat().st_size == 192 + 10 * image_cache.NOTE.itemsize + 8


def test_of_several_at_once_one_fits_and_the_others_wait(tmp_path, decoded):
    folder = photos(tmp_path / "set")
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(contents, [folder] * 4))
    np.testing.assert_array_equal(results, [expected(folder)] * 4)
    assert decoded == [0, 1, 2, 3]


@pytest.mark.parametrize("platform", ["linux", "darwin"])
def test_workers_give_the_same_pixels_and_name_damage(platform, tmp_path, decoded, monkeypatch):
    monkeypatch.setattr(image_sets, "LEAST_BYTES_FOR_WORKERS", 0)
    monkeypatch.setattr(image_sets, "sys", type("sys", (), {"platform": platform}))
    folder = photos(tmp_path / "set", [(side, 60) for side in range(40, 80)])
    archive, state = Path(shutil.make_archive(folder, "zip", folder)), torch.get_rng_state()
    np.testing.assert_array_equal(contents(archive), expected(folder))
    assert len(decoded) == (0 if platform == "linux" else 40)
    assert torch.equal(torch.get_rng_state(), state)
    (folder / "17.bmp").write_bytes((folder / "17.bmp").read_bytes()[:-900])
    with pytest.raises(tfutil.Error, match=r"^Cannot read \S+17\.bmp: .*remove it\.$"):
        contents(folder)


SCRIPT = """
import os, pathlib, signal, sys, time
from torchtfutil.datasets import data, image_sets
os.setsid()
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts without it
def picture(*args, **options):
    pathlib.Path(sys.argv[1], "..", f"{os.getpid()}.pid").touch()
    time.sleep(100)
image_sets.LEAST_BYTES_FOR_WORKERS, image_sets.ImageFiles.picture = 0, picture
data.open_images(pathlib.Path(sys.argv[1]), (3, 8, 8)).description()
"""


def test_ctrl_c_ends_the_workers_of_a_script_without_a_main_guard(tmp_path, cache):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    process = start([sys.executable, script, photos(tmp_path / "set")])
    while process.poll() is None and not list(tmp_path.glob("*.pid")):
        time.sleep(0.02)
    os.killpg(process.pid, signal.SIGINT)
    assert "KeyboardInterrupt" in finish(process, succeeds=False)
    workers = [path.stem for path in tmp_path.glob("*.pid")]
    assert workers and str(process.pid) not in workers
    assert not any(Path("/proc", pid).exists() for pid in workers)
    assert {path.suffix for path in cache.iterdir()} <= {".lock"}


def test_a_choice_is_seeded_and_keeps_the_class_numbers(tmp_path):
    for number, name in enumerate("abcdefgh"):
        (tmp_path / "set" / name).mkdir(parents=True)
        for index in range(3):
            Image.new("L", (1, 1), number).save(tmp_path / "set" / name / f"{index}.png")

    def chosen(count, seed):
        images = data.open_images(tmp_path / "set", None, max_images=count, seed=seed)
        pixels = images.take(range(len(images)))
        assert pixels.ravel().tolist() == data.read_labels(images, None).tolist()
        return {images.source.name(row) for row in images.rows}

    first = chosen(5, 0)
    assert len(first) == 5 and first == chosen(5, 0) != chosen(5, 1)
    assert first < chosen(9, 0) and len(chosen(99, 0)) == 24
    Image.new("L", (1, 1), 0).save(tmp_path / "set" / "a" / "!.png")
    assert chosen(5, 0) - {"a/!.png"} <= first
