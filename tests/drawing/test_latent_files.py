"""Saving and reading W, and classes."""

import numpy as np
import pytest
import torch
from drawn_networks import assert_same_picture, plain_module, styled_module, synthesized
from PIL import Image
from support import FIXTURES, assert_close, randn

import torchtfutil as tfutil
from torchtfutil import Latents

STYLED = FIXTURES / "styled.pkl"
W = randn(2, 3, 4)


def test_a_saved_w_draws_the_same_pictures_in_each_class(command, tmp_path):
    options = ("--seeds", "4,9", "--class", "0-1", "--trunc", 0.3, "--save-w", "--grid")
    command("generate", STYLED, *options, "--out", tmp_path)
    command("generate", STYLED, "--w", tmp_path / "w.npz", "--out", tmp_path)
    names = [f"seed000{seed}-class{index}.png" for seed in (4, 9) for index in (0, 1)]
    pictures = [np.asarray(Image.open(tmp_path / name)) for name in names]
    assert len({each.tobytes() for each in pictures}) == 4
    for row, picture in enumerate(pictures):
        assert_same_picture(Image.open(tmp_path / f"w000{row}.png"), picture)
    np.testing.assert_array_equal(
        np.asarray(Image.open(tmp_path / "grid.png"))[8:, :12], pictures[2]
    )
    w = np.load(tmp_path / "w.npz")["w"]  # all that stylegan2-ada-pytorch does
    assert (w.shape, w.dtype) == ((4, 2, 4), np.float32)


def test_a_saved_z_keeps_its_class_truncation_and_random_numbers(tmp_path):
    net, options = plain_module(chance="normal"), {"classes": [1, 3], "truncation_psi": 0.5}
    tfutil.map_seeds(net, 7, **options).save(tmp_path / "z.npz")
    pictures = tfutil.generate(net, tmp_path / "z.npz"), tfutil.generate(net, 7, **options)
    for got, expected in zip(*pictures, strict=True):
        assert_same_picture(got, expected)


@pytest.mark.parametrize(
    ("key", "array", "meant"),
    [
        ("w", W, W),
        ("dlatents", W.astype(np.float64), W),
        ("arr_0", W[:, :1], W[:, [0, 0, 0]]),
        (None, W, W),
        (None, W[0], W[:1]),
        (None, W[0, 0], W[:1, [0, 0, 0]]),
    ],
)
def test_other_peoples_files_are_drawn_without_truncation(tmp_path, key, array, meant):
    net, path = styled_module(), tmp_path / ("w.npz" if key else "w.npy")
    np.savez(path, **{key: array}) if key else np.save(path, array)
    for got, w in zip(tfutil.generate(net, path), meant, strict=True):
        assert_same_picture(got, synthesized(net, w[None]))


@pytest.mark.parametrize(("cutoff", "layers"), [(None, 2), (1, 1)])
def test_a_w_is_truncated_as_the_network_truncates(cutoff, layers):
    net, w = styled_module(), W[:1].copy()
    (got,) = tfutil.generate(net, Latents(w), truncation_psi=0.25, truncation_cutoff=cutoff)
    w[:, :layers] = 0.75 * net.get_var("centre") + 0.25 * w[:, :layers]
    assert_same_picture(got, synthesized(net, w))


def test_the_file_of_version_1_has_the_class_and_noise_of_a_projection():
    net, path = styled_module(tinted=True), FIXTURES / "latents_v1.npz"
    got, latents = tfutil.generate(net, path), Latents.load(path)
    assert_close(latents.w, W)
    assert_close(latents.z, randn(2, 5))
    assert (latents.seeds.tolist(), latents.noise_mode) == ([7, 8], "stored")
    assert (latents.truncation_psi, latents.truncation_cutoff) == (0.5, 2)
    for row, index in enumerate([2, 0]):
        net.set_var("second.noise0", randn(2, 1, 1, 6, 10)[row])
        tint = 0.3 * torch.eye(3)[index, :, None, None]
        assert_same_picture(got[row], synthesized(net, W[row : row + 1], tint))


def test_a_class_that_is_in_w_cannot_be_changed():
    with pytest.raises(tfutil.Error, match="class is part of a W"):
        tfutil.generate(styled_module(), Latents(W), classes=[0, 1])
    with pytest.warns(tfutil.NetworkWarning, match="without --class"):
        tfutil.generate(styled_module(tinted=True), Latents(W))


@pytest.mark.parametrize(
    ("arrays", "error"),
    [
        ({"w": randn(1, 18, 4)}, r"shape \[18, 4\], but S takes \[3, 4\]"),
        ({"w": randn(5, 4)}, "separate Ws"),
        ({"z": randn(1, 4)}, r"S takes \[5\]"),
        ({"w": W * np.nan}, "not finite"),
        ({"w": W[:0]}, "rows of numbers"),
        ({"w": np.array([{}])}, "not a whole"),
        ({"a": W, "b": W}, "no array named w"),
        ({"torchtfutil_latents": 2, "w": W}, "Upgrade"),
        ({"torchtfutil_latents": 1, "w": W, "classes": [1]}, "2 rows"),
        ({"torchtfutil_latents": 1, "w": W, "noise/second.noise0": W}, "another network"),
    ],
)
def test_a_file_that_does_not_fit(tmp_path, arrays, error):
    np.savez(tmp_path / "w.npz", **arrays)
    with pytest.raises(tfutil.Error, match=error):
        tfutil.generate(styled_module(), tmp_path / "w.npz")


def test_a_w_is_no_z():
    with pytest.raises(tfutil.Error, match="has no mapping network"):
        tfutil.generate(plain_module(), Latents(randn(18, 5)), classes=0)


def test_only_our_own_file_of_w_is_replaced(command, tmp_path):
    np.savez(path := tmp_path / "w.npz", w=randn(1, 2, 4))
    args = ("generate", STYLED, "--save-w", "--out", tmp_path)
    command(*args, "--seeds", 1, "--class", 0, error="--force")
    command(*args, "--w", path, "--force", error="is the input itself")
    assert [each.name for each in tmp_path.iterdir()] == ["w.npz"]
    command(*args, "--seeds", 1, "--class", 0, "--force")
    command(*args, "--seeds", "1-3", "--class", 0)
    assert len(Latents.load(path)) == 3
