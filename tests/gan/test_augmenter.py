"""The augmenter, against the mathematics of its transforms."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import assert_close

import torchtfutil as tfutil
from torchtfutil.gan.affine_maps import warp


def maps(*rows):
    return np.array([[*rows, [0, 0, 1]]], float)


def ramps(count, height=24, width=32):
    """Each pixel holds its own x and y, from the centre."""
    y, x = torch.meshgrid(*(torch.arange(n) - (n - 1) / 2 for n in (height, width)), indexing="ij")
    return torch.stack([x, y]).expand(count, -1, -1, -1)


def moves(kinds, strength=1, count=300):
    """The matrix and the offset that each image got, read off the ramps near the centre."""
    got = tfutil.Augmenter(strength, kinds)(ramps(count, 32))[:, :, 14:18, 14:18].flatten(2)
    points = torch.cat([ramps(1, 4, 4)[0].flatten(1), torch.ones(1, 16)])
    fitted = got @ torch.linalg.pinv(points)
    return fitted[..., :2], fitted[..., 2]


@pytest.mark.parametrize("shape", [(3, 20, 37), (1, 4, 4), (5, 1, 2)])
def test_whole_shifts_copy_the_mirrored_image(shape):
    x = torch.randn(1, *shape, dtype=torch.float64)
    padded = np.pad(x.numpy(), [(0, 0), (0, 0), (3, 3), (3, 3)], "reflect")
    for right, down in [(0, 0), (2, -1), (-2, 2)]:
        expected = padded[..., 3 + down :, 3 + right :][..., : shape[1], : shape[2]]
        assert_close(warp(x, maps([1, 0, right], [0, 1, down])), expected, 1e-9)


def test_any_affine_map_moves_a_ramp_as_its_matrix_says():
    sources, x = maps([0.7, -0.4, 1.3], [0.5, 0.9, -0.6]), ramps(1)
    matrix = torch.tensor(sources[0, :2]).float()
    expected = torch.einsum("ij,njhw->nihw", matrix[:, :2], x) + matrix[:, 2, None, None]
    # The filter's centre lies a twentieth of a pixel off its middle tap.
    assert (warp(x, sources) - expected)[..., 9:15, 13:19].abs().max() < 0.05


def test_shrinking_filters_out_what_would_alias():
    stripes = torch.cos(torch.arange(64) * 0.8 * math.pi).expand(1, 1, 8, 64)
    assert warp(stripes, maps([2, 0, 0], [0, 1, 0]))[..., 24:40].abs().max() < 0.3


def test_the_geometric_amounts_are_those_of_the_paper():
    def spread(x):
        return pytest.approx(x.std().item(), rel=0.15)

    zoom, stretch = moves("zoom")[0], moves("stretch")[0]
    assert spread(zoom[:, 0, 0].log2()) == 0.2 == spread(stretch[:, 0, 0].log2())
    assert_close(zoom[:, 0, 0], zoom[:, 1, 1], 1e-2)
    assert_close(stretch.det(), torch.ones(300), 1e-2)
    assert spread(moves("slide")[1] / 32) == 0.125
    assert set(moves("shift")[1].flatten().round(decimals=2).tolist()) == set(range(-4, 5))
    assert len(moves("flip,turn")[0].round().int().unique(dim=0)) == 8
    turned = moves("rotate", 0.5)[0]
    assert_close(turned @ turned.mT, torch.eye(2).expand(300, 2, 2), 1e-2)
    assert (turned[:, 0, 1].abs() > 1e-3).float().mean() == pytest.approx(0.5, abs=0.1)


def test_the_colour_transforms_are_those_of_the_paper():
    x = torch.tensor([0.9, 0.2, -0.5]).view(1, 3, 1, 1).expand(1000, -1, -1, -1)

    def parts(kind, strength=1):
        y = tfutil.Augmenter(strength, kind)(x).flatten(1)
        return y.mean(1), y - y.mean(1, keepdim=True)

    grey, rest = parts("hue", 0)
    assert parts("brightness")[0].std() == pytest.approx(0.2, rel=0.1)
    assert (parts("contrast")[0] / grey).log2().std() == pytest.approx(0.5, rel=0.1)
    assert (parts("saturation")[1] / rest)[:, 0].log2().std() == pytest.approx(1, rel=0.1)
    assert (parts("invert", 0.6)[0] < 0).float().mean() == pytest.approx(0.3, abs=0.05)
    for kind in ("brightness", "invert"):
        assert_close(parts(kind)[1], rest)
    for kind in ("hue", "saturation"):
        assert_close(parts(kind)[0], grey)
    assert_close(parts("hue")[1].norm(dim=1), rest.norm(dim=1))
    assert parts("hue")[1].mean(0).abs().max() < 0.1


@pytest.mark.parametrize(("channels", "colours"), [(1, 1), (2, 1), (3, 3), (4, 3), (6, 6)])
def test_colour_leaves_alpha_alone(channels, colours):
    x = torch.randn(2, channels, 4, 4)
    is_changed = (tfutil.Augmenter(1, "color")(x) != x).flatten(2).any(2).all(0)
    assert is_changed.tolist() == [True] * colours + [False] * (channels - colours)


def test_no_strength_is_the_identity_and_draws_nothing():
    x, before = torch.randn(2, 3, 4, 4), torch.get_rng_state()
    assert tfutil.Augmenter()(x) is x
    assert torch.equal(torch.get_rng_state(), before)


def test_it_has_two_derivatives_even_if_grid_sample_has_one(monkeypatch):
    original = F.grid_sample

    def refuse_a_second(x, *args, **kwargs):
        def check(slopes):
            assert not torch.is_grad_enabled()

        if x.requires_grad:
            x.register_hook(check)
        return original(x, *args, **kwargs)

    def augment(x):
        torch.manual_seed(1)
        return tfutil.Augmenter(1)(x).sin()

    monkeypatch.setattr(F, "grid_sample", refuse_a_second)
    x = torch.randn(2, 3, 4, 5, dtype=torch.float64, requires_grad=True)
    with torch.inference_mode():  # what this caches must serve autograd too
        augment(x)
    assert torch.autograd.gradcheck(augment, x, fast_mode=True)
    assert torch.autograd.gradgradcheck(augment, x, fast_mode=True)


def test_autocast_and_16_bit_images_do_not_blur_the_result():
    def augment(x):
        torch.manual_seed(1)
        return tfutil.Augmenter(1)(x)

    x = torch.randn(2, 3, 8, 8).bfloat16()
    expected = augment(x.float())
    with torch.autocast("cpu"):
        assert torch.equal(augment(x.float()), expected)
        assert torch.equal(augment(x), expected.bfloat16())


def test_the_strength_follows_the_signs_of_real_scores():
    augmenter, sure, unsure = tfutil.Augmenter(kimg=0.2), torch.ones(5), torch.arange(5.0) - 1.5

    def after(steps, scores):
        for _ in range(steps):
            augmenter.adapt(scores)
        return pytest.approx(augmenter.strength)

    assert [after(3, sure), after(1, sure), after(8, sure)] == [0, 0.1, 0.3]
    assert [after(4, unsure), after(40, sure), after(60, unsure)] == [0.2, 0.8, 0]
    assert augmenter.adapt(unsure) == pytest.approx(0.2)
    # A critic's scores count from halfway between the two means, wherever that is.
    assert augmenter.adapt(unsure - 9, unsure - 12) == pytest.approx(0.6)


def test_its_state_goes_on_between_two_adjustments(tmp_path):
    first, second = tfutil.Augmenter(0.5, kimg=1), tfutil.Augmenter(kimg=1)
    for _ in range(3):
        first.adapt(torch.ones(25))
    torch.save(first.state_dict(), tmp_path / "state.pt")
    second.load_state_dict(torch.load(tmp_path / "state.pt"))
    second.adapt(torch.zeros(25))
    assert second.strength == pytest.approx(0.6)


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda: tfutil.Augmenter(1.5), "a strength from 0 to 1"),
        (lambda: tfutil.Augmenter(kinds="blit,cutout"), "no augmentation 'cutout'"),
        (lambda: tfutil.Augmenter()(torch.zeros(1, 3, 4, 4).byte()), "not torch.uint8"),
        (lambda: tfutil.Augmenter()(np.zeros([1, 3, 4, 4])), "not ndarray"),
    ],
)
def test_wrong_arguments(call, error):
    with pytest.raises(tfutil.Error, match=error):
        call()
