"""`export`, `blend`, and the films and grids of `generate`."""

import runpy
import shutil

import numpy as np
import pytest
import torch
from graph_support import FORMS, unpack
from PIL import Image, ImageSequence
from support import FIXTURES, assert_close, legacy_pickle, op_source, randn

import torchtfutil as tfutil

STYLED, GROWING = FIXTURES / "styled.pkl", FIXTURES / "growing.pkl"


def test_export_a_component(command, styled, tmp_path):
    out = tmp_path / "part.py"
    printed = command(
        "export", STYLED, out, "--component", "synthesis", "--set", "randomize_noise=false"
    )
    assert "differs from the source by" in printed and "random" not in printed
    got = runpy.run_path(str(out))["load"]()(torch.tensor(randn(2, 2, 4))).numpy(force=True)
    assert_close(got, styled.components.synthesis.run(randn(2, 2, 4), randomize_noise=False))


def test_export_checks_with_the_users_example(command, tmp_path):
    file, out, example = tmp_path / "log.pkl", tmp_path / "log.py", tmp_path / "x.npz"
    file.write_bytes(legacy_pickle(op_source("tf.log(x - 100)", x=(1, 3))).read())
    command("export", file, out, error="no finite value")
    np.savez(example, x=[[101, 102, 103]])
    assert "0.0e+00" in command("export", file, out, "--example", example)


def test_an_example_leaves_a_pickle_all_its_networks(command, critic, growing, tmp_path):
    file, out, example = tmp_path / "in.safetensors", tmp_path / "out.pkl", tmp_path / "x.npz"
    tfutil.save((critic, growing), file)
    np.savez(example, **{growing.input_names[0]: randn(2, 5)})
    command("export", file, out, "--example", example, error=growing.input_names[0])
    np.savez(example, **{growing.input_names[0]: randn(2, 6)})
    command("export", file, out, "--example", example)
    assert len(tfutil.load(out)) == 2


@pytest.mark.parametrize(
    ("args", "error"),
    [
        (["m.bin"], "does not say which format"),
        (["m.bin", "--format", "onx"], "Did you mean 'onnx'"),
        (["m.py", "--set", "truncaton_psi=1"], "has no argument truncaton_psi"),
        (["m.py", "--expose", "truncation_psi"], "--expose cannot take"),
        (["m.py", "--set", "a=1", "--set", "a=2"], "gives a twice"),
        (["m.py", "--set", "randomize_noise=flase"], "or quoted text"),
        (["m.py", "--expose", "truncation_psi=1"], "write a real one as in 1.0"),
        (["m.py", "--expose", "randomize_noise=false"], "cannot take randomize_noise as inputs"),
        (["m.pkl", "--format", "python"], "End it in .py"),
        (["m.py", "--component", "painter"], "It has: synthesis, mapping"),
        (["m.pkl", "--set", "truncation_psi=1"], "has no use for kwargs= (--set)"),
        (["m.py", "--set", "labels_in=1"], "is an input of"),
        (["styled.pkl"], "is the input itself"),
    ],
)
def test_export_refuses(command, tmp_path, monkeypatch, args, error):
    monkeypatch.chdir(tmp_path)
    command("export", shutil.copy(STYLED, "styled.pkl"), *args, error=error)
    assert [each.name for each in tmp_path.iterdir()] == ["styled.pkl"]


@pytest.mark.parametrize("name", ["out.pkl", "out.safetensors"])
def test_blend_keeps_the_rest_of_the_file(command, growing, critic, tmp_path, name):
    other = growing.clone()
    other.reset_vars()
    files = [tmp_path / each for each in ("a.safetensors", "b.safetensors", name)]
    tfutil.save((critic, growing), files[0])
    tfutil.save(other, files[1])
    assert "Blended 6 variables" in command(
        "blend", *files, "--resolutions", "1,7-", "--amount", 0.5
    )
    _, blended = tfutil.load(files[2])
    for key, share in (("Stage1/Up/weight", 0), ("Stage2/Up/weight", 0.5)):
        expected = (1 - share) * growing.get_var(key) + share * other.get_var(key)
        assert_close(blended.get_var(key), expected)


def as_bytes(images):
    return np.floor(images[0] * 127.5 + 128).clip(0, 255).transpose(1, 2, 0)


def styles_of(styled, seed, psi):
    z = np.random.RandomState(seed).randn(1, 5)
    centre = styled.get_var("centre")
    return centre + psi * (styled.components.mapping.run(z, [[0, 1]]) - centre)


def painted(styled, styles):
    styled.set_var("Painter/contrast", styled.get_var("contrast"))
    return as_bytes(styled.components.synthesis.run(styles, randomize_noise=False))


def test_a_style_mixing_grid(command, styled, tmp_path):
    options = ("--seeds", "1,2", "--mix", "3-5", "--styles", 1, "--class", 1, "--trunc", 0.5)
    command("generate", STYLED, *options, "--out", tmp_path)
    cells = np.asarray(Image.open(tmp_path / "mixing.png")).reshape(3, 8, 4, 12, 3)
    row, column = styles_of(styled, 2, 0.5), styles_of(styled, 3, 0.5)
    mixed = np.stack([row[:, 0], column[:, 1]], 1)
    for cell, styles in ((cells[2, :, 0], row), (cells[0, :, 1], column), (cells[2, :, 1], mixed)):
        np.testing.assert_allclose(cell, painted(styled, styles), atol=1)


def frames_of(folder):
    with Image.open(folder / "interpolation.gif") as film:
        assert film.info["duration"] == 100 and film.info["loop"] == 0
        return [np.asarray(frame.convert("RGB")) for frame in ImageSequence.Iterator(film)]


def test_a_film_goes_through_styles_and_back(command, styled, tmp_path):
    options = ("--seeds", "1,2", "--gif", "--frames", 4, "--fps", 10, "--class", 1)
    command("generate", STYLED, *options, "--out", tmp_path)
    first, second = styles_of(styled, 1, 0.6), styles_of(styled, 2, 0.6)
    for frame, share in zip(frames_of(tmp_path), [0, 1, 2, 3, 4, 3, 2, 1], strict=True):
        eased = 3 * (share / 4) ** 2 - 2 * (share / 4) ** 3  # the closed spline through two points
        expected = painted(styled, first + (second - first) * eased)
        np.testing.assert_allclose(frame, expected, atol=1)


@pytest.mark.filterwarnings("ignore:.*without --class")
def test_without_styles_a_film_follows_an_arc(command, growing, tmp_path):
    options = ("--seeds", "1,2", "--out", tmp_path)
    command("generate", GROWING, *options, "--gif", "--frames", 2, "--fps", 10)
    a, b = (np.random.RandomState(seed).randn(6) for seed in (1, 2))
    middle = (a + b) / np.sqrt(2 + 2 * a @ b / np.linalg.norm(a) / np.linalg.norm(b))
    np.testing.assert_allclose(
        frames_of(tmp_path)[1], as_bytes(growing.run([middle], None)), atol=1
    )
    command("generate", GROWING, *options, "--mix", 3, error="has no styles to mix")


def test_no_output_replaces_a_graphs_checkpoint(command, tmp_path):
    graph = unpack(tmp_path, "dcgan")[0] / FORMS["meta"]
    own, weights = tmp_path / "own.ckpt", tmp_path / "g.weights.safetensors"
    for each in (own, weights):
        command("convert", graph.with_suffix(""), each)
    shutil.copy(graph, tmp_path / "own.ckpt.meta")
    before = {path: path.read_bytes() for path in tmp_path.iterdir() if path.is_file()}
    for args in (
        ("convert", tmp_path / "own.ckpt.meta", own),
        ("convert", graph, weights, "--checkpoint", weights),
        ("export", graph, tmp_path / "g.py", "--checkpoint", weights),
    ):
        command(*args, "--output", "fake", error="is the input itself")
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir() if path.is_file()}
