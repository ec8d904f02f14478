"""Principal components, and walks along them."""

import numpy as np
import pytest
import torch
from drawn_networks import assert_same_picture, plain_module, styled_module, synthesized
from PIL import Image
from support import FIXTURES, assert_close, randn

import torchtfutil as tfutil
from torchtfutil import Directions, Latents
from torchtfutil.cli.models import ModelFile

STYLED, STORED = FIXTURES / "styled.pkl", FIXTURES / "directions_v1.npz"


def signed(vectors):
    return np.array([each * np.sign(each[np.abs(each).argmax()]) for each in vectors])


def test_they_are_the_principal_components_of_untruncated_w(styled):
    found = tfutil.find_directions(styled, 3, samples=1200, seed=4)
    z, labels = np.random.RandomState(4).randn(1200, 5), np.eye(2)[np.arange(1200) % 2]
    w = styled.components.mapping.run(z, labels)[:, 0]
    _, sizes, vectors = np.linalg.svd(w - w.mean(0), full_matrices=False)
    assert_close(found.components, signed(vectors)[:3, None])
    assert_close(found.stdevs, sizes[:3] / np.sqrt(1199))
    assert_close(found.shares, sizes[:3] ** 2 / np.sum(sizes**2))
    with pytest.raises(tfutil.Error, match="vary in 4 directions"):
        tfutil.find_directions(styled, 5, samples=100)


def test_without_a_mapping_they_are_those_of_the_first_layer():
    net = plain_module()
    found = tfutil.find_directions(net, samples=100, classes=2)
    _, sizes, vectors = np.linalg.svd(net.get_var("first.weight")[:, :5])
    assert (found.space, found.stdevs.tolist()) == ("z", [1] * 5)
    assert_close(found.components, signed(vectors))
    assert_close(found.shares, sizes**2 / np.sum(sizes**2))


def test_stored_source_without_a_mapping(growing):
    found = tfutil.find_directions(growing, 2, samples=100)
    moved = tfutil.walk(growing, 3, found, 1, 2.0)
    assert_close(moved.z, tfutil.seed_latents(growing, 3) + 2 * found.components[1])
    with pytest.raises(tfutil.Error, match="Leave out --layers"):
        tfutil.walk(growing, 3, found, 1, layers=[0])


def test_a_walk_with_the_file_of_version_1():
    net, w = styled_module(), randn(1, 3, 4)
    assert_close(Directions.load(STORED).shares, np.array([0.8, 0.2]))
    moved = tfutil.walk(net, Latents(w), STORED, 1, [-1, 4], layers=[0, 2])
    step = 0.5 * np.array([[1], [0], [1]]) * [0, 0.6, 0, 0.8]
    assert_close(moved.w, np.concatenate([w - step, w + 4 * step]))
    sheet = np.asarray(tfutil.contact_sheet(net, STORED, Latents(w), [-1, 4], [0, 2]))
    assert_same_picture(sheet[-42::7, -70::7], synthesized(net, w + 4 * step))


@pytest.mark.parametrize(
    ("options", "error"),
    [
        (["--direction", 0, "--directions", STORED], "W of shape [3, 4]"),
        (["--direction", 0, "--directions", FIXTURES / "latents_v1.npz"], "no file of directions"),
        (["--directions", STORED], "go with --direction"),
        (["--direction", 0, "--amounts", "1-3"], "such as -2,0,1.5"),
    ],
)
def test_a_walk_refuses(command, tmp_path, options, error):
    command(
        "generate", STYLED, "--seeds", 0, "--class", 0, "--out", tmp_path, *options, error=error
    )
    assert not list(tmp_path.iterdir())


def test_the_commands(command, styled, tmp_path):
    path = tmp_path / "directions.npz"
    path.write_text("mine")
    command("directions", STYLED, "--out", tmp_path, error="--force")
    options = ("--count", 2, "--samples", 50, "--amounts", "-1,1", "--force")
    assert "2 directions in W" in command("directions", STYLED, "--out", tmp_path, *options)
    assert Image.open(tmp_path / "directions.png").mode == "RGB"
    args = ("generate", STYLED, "--seeds", 3, "--class", 1, "--out", tmp_path, "--directions", path)
    command(*args, "--direction", 2, error="only 0 to 1")
    walk = ("--direction", 1, "--amounts", "-2,0,2", "--layers", 1)
    command(*args, *walk)
    command(*args, *walk, "--png-frames", "--frames", 1)
    expected = tfutil.generate(styled, tfutil.walk(styled, 3, path, 1, [-2, 0, 2], [1], classes=1))
    assert_same_picture(expected[1], tfutil.generate(styled, 3, classes=1)[0])
    for frame, step in enumerate([1, 2, 1, 0]):
        for name in (f"-step0{step}.png", f"/frame0000{frame}.png"):
            assert_same_picture(Image.open(f"{tmp_path}/seed0003-direction1{name}"), expected[step])


def test_a_walk_takes_the_class_where_their_number_is_not_known(command, tmp_path, monkeypatch):
    net = plain_module()
    net.module.other_table = torch.nn.Embedding(9, 1)
    monkeypatch.setattr(ModelFile, "load", lambda _: net)
    args = ("generate", "any", "--seeds", 0, "--direction", 0, "--amounts", 1, "--out", tmp_path)
    command(*args, error="Give --class")
    assert "Wrote 1 picture" in command(*args, "--class", 2)
