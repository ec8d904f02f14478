import json

import numpy as np
import pytest
from PIL import Image
from support import FIXTURES, assert_matches, fixture_arrays, legacy_pickle

import torchtfutil as tfutil
from torchtfutil.cli import demo
from torchtfutil.cli.main import main
from torchtfutil.cli.option_values import parse_numbers

STYLED = FIXTURES / "styled.pkl"


def pixels(path):
    with Image.open(path) as image:
        return np.array(image)


def test_inspect(command):
    text = command("inspect", STYLED)
    for part in ("labels_in [None, 2]", "label_size=2", "synthesis (Painter)", "Painter/Block1"):
        assert part in text
    (network,) = json.loads(command("inspect", "--json", STYLED))["networks"]
    assert (network["parameters"], network["static_kwargs"]) == (311, {"label_size": 2})
    assert network["components"]["mapping"]["outputs"][0]["shape"] == [None, 2, 4]


def test_source_is_printed_exactly_even_if_it_cannot_run(command, tmp_path):
    source = "# café [bold]\r\nbroken(\n"
    (tmp_path / "net").write_bytes(legacy_pickle(source).getvalue())
    assert command("inspect", "--source", tmp_path / "net") == source


def test_source_is_printed_with_all_the_modules_that_would_run(command, tmp_path):
    modules = {"helpers": "GAIN = 2\n"}
    stored = legacy_pickle("import helpers\n", sibling_sources=modules)
    (tmp_path / "net").write_bytes(stored.getvalue())
    text = command("inspect", "--source", tmp_path / "net")
    assert "= N =====\nimport helpers\n" in text and "= module helpers =====\nGAIN = 2\n" in text
    sources = json.loads(command("inspect", "--source", "--json", STYLED))["sources"]
    assert sorted(name for each in sources for name in each["used_by"]) == [
        "Mapper",
        "N",
        "Painter",
    ]


def test_convert(command, tmp_path):
    command("convert", STYLED, tmp_path / "net.safetensors")
    assert_matches(tfutil.load(tmp_path / "net.safetensors"), fixture_arrays("styled"))
    command("convert", tmp_path / "net.safetensors", tmp_path / "a.pkl", error="comes first")


@pytest.mark.parametrize(
    ("options", "kwargs", "label"),
    [(["--class", 1], {}, [0, 1]), (["--class", 0, "--trunc", -1], {"truncation_psi": -1}, [1, 0])],
)
def test_a_seed_draws_the_latent_and_then_each_noise_map(
    command, styled, tmp_path, options, kwargs, label
):
    command("generate", STYLED, "--seeds", "3-4,85", "--out", tmp_path, "--grid", *options)
    grid = pixels(tmp_path / "grid.png")
    assert grid.shape == (16, 24, 3)
    for seed, cell in ((3, grid[:8, :12]), (4, grid[:8, 12:]), (85, grid[8:, :12])):
        draws = np.random.RandomState(seed).randn(5 + 24 + 96)
        styled.set_var("Painter/noise0", draws[5:29].reshape(1, 1, 4, 6))
        styled.set_var("Painter/noise1", draws[29:].reshape(1, 1, 8, 12))
        image = styled.run([draws[:5]], [label], randomize_noise=False, **kwargs)[0]
        expected = np.floor(image * 127.5 + 128).clip(0, 255).transpose(1, 2, 0)
        np.testing.assert_array_equal(pixels(tmp_path / f"seed{seed:04d}.png"), expected)
        np.testing.assert_array_equal(cell, expected)


def test_noise_options(command, tmp_path):
    def draw(noise):
        command("generate", STYLED, "--seeds", 1, "--class", 0, "--out", tmp_path, "--noise", noise)
        return pixels(tmp_path / "seed0001.png").tobytes()

    assert len({draw(noise) for noise in ("seed", "stored", "random") * 2}) == 4


def test_generate_takes_the_moving_average_of_a_snapshot(command, tmp_path):
    args = ("generate", demo.DATA / "digits.pkl", "--seeds", 0, "--class", 3, "--out", tmp_path)
    assert "from Gs" in command(*args)
    assert "from G " in command(*args, "--network", "G")
    assert pixels(tmp_path / "seed0000.png").shape == (32, 32)


@pytest.mark.parametrize(
    ("file", "options", "error"),
    [
        ("styled", ["--class", 2], "classes 0 to 1"),
        ("growing", ["--class", 0], "no classes"),
        ("growing", ["--trunc", 0.5], "has no truncation_psi"),
        ("growing", ["--network", "Gs"], "It holds 0 (N)"),
        ("growing", ["--seeds", "5-2"], "'5-2'"),
        ("growing", ["--seeds", "4294967296"], "4294967295"),
        ("growing", ["--seeds", "5-"], "'5-'"),
        ("growing", ["--fps", 10], "go with --gif"),
        ("critic", [], "makes pictures from latents"),
        ("absent", [], "No such file"),
    ],
)
def test_generate_refuses_what_would_be_ignored(command, tmp_path, file, options, error):
    args = ("--seeds", 0, "--out", tmp_path, *options)
    command("generate", FIXTURES / f"{file}.pkl", *args, error=error)
    assert not list(tmp_path.iterdir())


def test_number_lists():
    assert parse_numbers(" 7, 1 - 3,9", "--seeds") == [7, 1, 2, 3, 9]
    assert parse_numbers("7-,2", "--resolutions", open_end=9) == [7, 8, 9, 2]


def test_demo(command, tmp_path, monkeypatch):
    assert "difference from TensorFlow" in command("demo", "--out", tmp_path)
    assert pixels(tmp_path / "digits.png").shape == (256, 640)
    assert pixels(tmp_path / "landscapes.png").shape == (384, 640, 3)
    assert len((demo.DATA / "digits.pkl").read_bytes()) < 10**6
    run = tfutil.Network.run
    monkeypatch.setattr(tfutil.Network, "run", lambda *args, **kw: run(*args, **kw) + 1e-3)
    command("demo", "--out", tmp_path, error="more than")


def test_a_traceback_can_be_asked_for():
    with pytest.raises(tfutil.Error):
        main(["inspect", "absent.pkl", "--traceback"])
