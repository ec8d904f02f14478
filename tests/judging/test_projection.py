"""`project`, as a function and as a command."""

import numpy as np
import pytest
import torch
from drawn_networks import plain_module, styled_module
from graph_support import FORMS, unpack
from judge_support import metric_pickle, plain_maps
from PIL import Image
from support import FIXTURES, assert_close, assert_same_variables
from torch import nn

import torchtfutil as tfutil
from torchtfutil.judging import projection
from torchtfutil.judging.projection_losses import PictureLoss, noise_structure, restore_variance

pytestmark = pytest.mark.filterwarnings("ignore:.*without --class its label is all zeros")


def project(net, picture, steps=100, perceptual="none", **options):
    return tfutil.project(net, picture, steps=steps, perceptual=perceptual, **options)


def psnr(a, b):
    error = np.mean((np.asarray(a, float) - np.asarray(b, float)) ** 2)
    return 20 * np.log10(255) - 10 * np.log10(error) if error else np.inf


def redrawn(net, latents):
    return np.asarray(tfutil.generate(net, latents)[0])


class Grainy(nn.Module):
    """No mapping network. Its noise can paint any grey picture, and its latent hardly any."""

    def __init__(self, is_stored=True):
        super().__init__()
        self.paint, self.is_stored = nn.Linear(3, 32 * 32), is_stored
        self.register_buffer("noise" if is_stored else "like", torch.randn(1, 1, 32, 32))

    def forward(self, z):
        noise = self.noise if self.is_stored else torch.randn_like(self.like)
        return 0.2 * self.paint(z).view(-1, 1, 32, 32) + 0.2 * noise


def grainy(**kwargs):
    return tfutil.Network("Grainy", Grainy, input_shapes=[[None, 3]], **kwargs)


def test_the_w_of_a_picture_is_found_and_the_network_is_left_alone():
    net = styled_module()
    true = tfutil.map_seeds(net, 5, classes=2, noise="stored")
    before, state = net.clone(), torch.get_rng_state()
    with torch.inference_mode():
        found = project(net, tfutil.generate(net, true)[0], 300)
    assert found.space == "w+"
    assert found.psnr == found.psnr_of_point > 45
    assert_close(found.latents.w, true.w, 0.02)
    assert_same_variables(net, before)
    assert torch.equal(state, torch.get_rng_state())
    assert all(x.requires_grad and x.grad is None for x in net.parameters())
    assert not any(x.requires_grad for x in net.buffers())


@pytest.mark.parametrize(("name", "space"), [("styled", "w"), ("styled", "z"), ("growing", None)])
def test_a_pickle_s_own_picture_comes_back(name, space, request):
    net = request.getfixturevalue(name)
    options = {"classes": 1, "noise": "stored"} if name == "styled" else {}
    (picture,) = tfutil.generate(net, 3, **options)
    found = project(net, picture, 150, space=space, noise="stored")
    assert found.psnr == pytest.approx(psnr(redrawn(net, found.latents), picture))
    assert found.psnr > 35
    assert not found.latents.noise
    if space == "w":
        assert (found.latents.w == found.latents.w[:, :1]).all()
    else:
        assert found.latents.w is None


def test_the_class_is_found_where_it_is_no_part_of_w():
    net = styled_module(tinted=True)
    (picture,) = tfutil.generate(net, 1, classes=2, noise="stored")
    assert project(net, picture).latents.classes.tolist() == [2]
    assert project(net, picture, 5, class_index=0).latents.classes.tolist() == [0]


def test_a_seed_s_latent_and_noise_are_told_apart():
    net, z = grainy(), np.float32([[1, -1, 0.5]])
    noise = np.random.RandomState(0).randn(1, 1, 1, 32, 32)
    found = project(net, tfutil.generate(net, tfutil.Latents(z=z, noise={"noise": noise}))[0], 300)
    assert found.psnr > 35 > 20 > found.psnr_of_point
    assert_close(found.latents.z, z, 0.3)
    assert np.corrcoef(found.latents.noise["noise"].ravel(), noise.ravel())[0, 1] > 0.95


def test_the_penalty_keeps_a_photo_out_of_the_noise():
    net, halves = grainy(), np.repeat(np.uint8([102, 153]), 512).reshape(32, 32)

    def likeness(weight):
        noise = project(net, halves, 200, noise_weight=weight).latents.noise["noise"]
        return np.corrcoef(noise.ravel(), halves.ravel())[0, 1]

    assert likeness(0) > 0.8
    assert abs(likeness(1)) < 0.3


def test_noise_structure():
    # Stripes two pixels wide. Along them the correlation is 1, and across them 0, then -1 when
    # halved, where the variance is 4. Standard errors are 1/16 and 1/8, and 2 of them are free.
    stripes = torch.tensor([1.0, 1, -1, -1]).repeat(16, 4)
    expected = 0.1 * ((16 - 2) ** 2 + 2 * (4 * 8 - 2) ** 2 + (3 * 8 / 2**0.5 - 2) ** 2)
    for layout in (stripes[None, None], stripes[None, :, :, None], stripes.T):
        assert noise_structure([layout]) == pytest.approx(expected)
    assert noise_structure([torch.randn(1, 1, 256, 256)]) < 0.5
    restore_variance(loud := 3 * stripes)
    assert_close(loud, stripes * (1 + 2 / 512**0.5))


@pytest.mark.parametrize("noise", ["fit", "none"])
def test_noise_without_a_variable(noise):
    net = grainy(is_stored=False)
    point = tfutil.Latents(z=[[1, -1, 0.5]], noise_mode="none" if noise == "none" else None)
    assert project(net, tfutil.generate(net, point)[0], noise=noise).psnr > 40


def test_gradients_too_small_for_16_bits_are_followed():
    """Each pixel of a large picture has a tiny gradient. Here a last factor makes it as small."""

    class Faint(nn.Linear):
        def forward(self, z):
            return super().forward(z).view(-1, 1, 32, 32).float() * 2**-15

    net = tfutil.Network("Faint", lambda: Faint(3, 32 * 32, False), input_shapes=[[None, 3]])
    net.module.weight.data *= 2**14
    assert project(net.half(), tfutil.generate(net, 1)[0]).psnr > 45


def test_the_loss_adds_pixels_and_features_on_one_scale(tmp_path):
    network = tfutil.FeatureNetwork(metric_pickle(tmp_path / "lpips.pkl", pairs=True))
    target, pictures = torch.randint(1, 255, (1, 3, 6, 6)), torch.rand(3, 3, 6, 6) * 2 - 1
    of_pixels = (pictures - (target / 127.5 - 1)).square().mean((1, 2, 3))
    of_maps = (plain_maps(127.5 * (pictures + 1)) - plain_maps(target)).square().mean((1, 2, 3))
    expected = of_pixels / of_pixels[:2].mean() + of_maps / of_maps[:2].mean()
    assert_close(PictureLoss(target, network, [pictures[:2]])(pictures), expected)
    white = torch.full((1, 1, 2, 2), 255)
    brighter, darker = torch.full((2, 1, 1, 2, 2), 1) + torch.tensor([1, -1]).view(2, 1, 1, 1, 1)
    assert PictureLoss(white, None, [darker])(torch.cat([brighter, darker])).tolist() == [0, 1]


@pytest.mark.parametrize("pairs", [False, True])
def test_a_perceptual_network_steers_the_search(pairs, tmp_path):
    net, path = styled_module(), metric_pickle(tmp_path / "features.pkl", pairs)
    photo = np.random.randint(64, 192, (3, 6, 10), np.uint8)
    distance = tfutil.FeatureNetwork(path).distance_to(photo[None])
    with_it, without = (
        distance(np.array(project(net, photo, 50, x).picture).transpose(2, 0, 1)[None])
        for x in (path, "none")
    )
    assert with_it < without


def test_a_seed_gives_the_same_result_again(styled):
    photo = Image.new("CMYK", (50, 31), (20, 200, 90, 0))
    first, again, other = (project(styled, photo, 3, seed=x).latents.w for x in (4, 4, 5))
    assert np.array_equal(first, again)
    assert not np.allclose(first, other)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"space": "s"}, "one of w\\+, w, z"),
        ({"space": "w"}, "no W. Use --space z"),
        ({"class_index": 1}, "has no classes"),
        ({"steps": 0}, "steps must be"),
        ({"noise": "seed"}, "one of fit, stored, none"),
        ({"noise_weight": float("nan")}, "noise weight"),
        ({"fit": "zoom"}, "crop, pad, stretch"),
        ({"perceptual": "missing.pkl"}, "missing.pkl.*--perceptual none"),
    ],
)
def test_wrong_options(options, message):
    with pytest.raises(tfutil.Error, match=message):
        project(grainy(), Image.new("L", (3, 3)), **options)


def test_generators_that_cannot_be_searched():
    with pytest.raises(tfutil.Error, match="no gradient"):
        project(plain_module(), Image.new("L", (3, 3)))
    net = grainy()
    net.module.paint.bias.data[0] = torch.nan
    with pytest.raises(tfutil.Error, match="not finite"):
        project(net, Image.new("L", (3, 3)))


def test_the_command_writes_what_generate_draws_again(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(projection, "PERCEPTUAL", str(metric_pickle(tmp_path / "lpips.pkl", True)))
    model, photo = FIXTURES / "styled.pkl", np.random.randint(0, 256, (8, 20, 3), np.uint8)
    Image.fromarray(photo).save("a.png")
    Image.new("LA", (100, 300), (90, 128)).save("b.tif")
    printed = command("project", model, "a.png", "b.tif", "--steps", 10, "--out", ".")
    assert "features of" in printed
    files = ["--w", "a-projected.npz", "--w", "b-projected.npz"]
    command("generate", model, *files, "--out", "again")
    command("generate", model, *files, "--png-frames", "--frames", 2, "--out", "again")
    for row, name in enumerate("ab"):
        picture = np.array(Image.open(f"{name}-projected.png"))
        assert np.array_equal(Image.open(f"again/w000{row}.png"), picture)
        assert psnr(Image.open(f"again/interpolation/frame0000{2 * row}.png"), picture) > 50
    picture = np.array(Image.open("a-projected.png"))
    assert np.array_equal(Image.open("a-compared.png"), np.hstack([photo[:, 4:16], picture]))
    assert f"a.png: {psnr(picture, photo[:, 4:16]):.1f} dB in W+" in printed


def test_a_graph_is_drawn_projected_and_walked(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    graph = [unpack(tmp_path, "dcgan")[0] / FORMS["meta"], "--output", "fake"]
    command("generate", *graph, "--seeds", 1, "--out", ".")
    options = ["--perceptual", "none", "--steps", 100]
    assert "in Z" in command("project", *graph, "seed0001.png", *options, "--out", ".")
    command("directions", *graph, "--count", 1, "--samples", 100, "--out", ".")
    walk = ["--directions", "directions.npz", "--direction", 0, "--amounts", 0]
    command("generate", *graph, "--w", "seed0001-projected.npz", *walk, "--out", ".")
    assert psnr(Image.open("w0000-direction0-step00.png"), Image.open("seed0001.png")) > 35


def test_class_numbers_of_a_network_without_classes():
    inputs = {"input_shapes": [[None, 3], [None]], "input_dtypes": [torch.float32, torch.int64]}

    def draw(z, _classes, label_size):
        return z[:, :, None, None].expand(-1, -1, 4, 4)

    net = tfutil.Network("N", draw, **inputs, label_size=0)
    assert project(net, Image.new("RGB", (4, 4), "grey"), 2).latents.classes is None


def test_the_command_loses_no_file(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a.png", "a.jpg", "a-compared.png", "b.png"):
        Image.new("RGB", (5, 5)).save(name)
    (tmp_path / "b-projected.npz").write_text("mine")
    before = {x: x.read_bytes() for x in tmp_path.iterdir()}
    start = ["project", FIXTURES / "styled.pkl", "--perceptual", "none", "--out", "."]
    command(*start, "a.png", "a.jpg", error="the same names")
    command(*start, "a.png", "a-compared.png", "--force", error="is the input itself")
    command(*start, "a.png", "b.png", error="add --force")
    command(*start, "a.png", "c.png", error="Cannot read c.png")
    command(*start, ".", error="is a folder")
    assert not command(*start, "a.png", "--out", "b.png/found", error="Cannot write to b.png")
    command(*start, "a.png", "--layer", "Conv", error="go with a network")
    assert {x: x.read_bytes() for x in tmp_path.iterdir()} == before
    for _ in range(2):
        command(*start, "a.png", "--steps", 1)
    command(*start, "a.jpg", error="a.png). Choose another name, or add --force")
