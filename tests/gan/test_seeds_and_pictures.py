"""`seed_latents`, `to_pil`, `image_grid`, and a network in a notebook."""

from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from graph_support import node, placeholder, text_graph
from PIL import Image
from support import FIXTURES, fixture_network
from torch import nn

import torchtfutil as tfutil

PIXELS = np.random.RandomState(0).randint(256, size=[5, 6, 7, 3]).astype(np.uint8)


@pytest.fixture(params=["source", "graph", "module"])
def net(request, tmp_path):
    if request.param == "source":
        return fixture_network("styled")
    if request.param == "graph":
        return tfutil.load_graph(
            text_graph(tmp_path, placeholder("z", None, 5), node("y", "Neg", "z"))
        )
    return tfutil.Network("N", nn.Sequential(nn.Linear(5, 2)), input_shapes=[[None, 5]])


def test_latents_are_those_of_nvidias_scripts(net):
    expected = np.concatenate([np.random.RandomState(seed).randn(1, 5) for seed in (7, 8)])
    for seeds in ([7, 8], range(7, 9), np.array([7, 8]), torch.tensor([7, 8])):
        np.testing.assert_array_equal(tfutil.seed_latents(net, seeds), expected, strict=True)
    np.testing.assert_array_equal(tfutil.seed_latents(net, 8), expected[1:], strict=True)


@pytest.mark.parametrize(
    ("args", "message"), [([-1], "not -1"), ([[0.5]], "not 0.5"), ([[1, 2], True], "one seed")]
)
def test_bad_seeds(styled, args, message):
    with pytest.raises(tfutil.Error, match=message):
        tfutil.seed_latents(styled, *args)


def test_the_helpers_give_the_picture_of_the_command(styled, command, tmp_path):
    command("generate", FIXTURES / "styled.pkl", "--seeds", 3, "--class", 0, "--out", tmp_path)
    z, random = tfutil.seed_latents(styled, 3, set_noise=True), np.random.RandomState(3)
    random.randn(1, 5)
    noise = styled.get_var("Painter/noise0")
    np.testing.assert_array_equal(noise, np.float32(random.randn(*noise.shape)))
    image = tfutil.to_pil(styled.run(z, [[1, 0]], randomize_noise=False))
    with Image.open(tmp_path / "seed0003.png") as written:
        np.testing.assert_array_equal(image, written)


def test_every_layout_and_type_gives_the_same_image():
    pixels = PIXELS[0]
    first = torch.tensor(pixels.transpose(2, 0, 1) / 127.5 - 1, requires_grad=True)
    cmyk = Image.fromarray(pixels).convert("CMYK")
    for given in (pixels, pixels[None], pixels.astype(int), first, first[None].float(), cmyk):
        np.testing.assert_array_equal(tfutil.to_pil(given), pixels, strict=True)
    np.testing.assert_array_equal(tfutil.to_pil(pixels / 255, drange=(0, 1)), pixels)
    np.testing.assert_array_equal(tfutil.to_pil(first[:1]), pixels[..., 0])
    np.testing.assert_array_equal(tfutil.to_pil(first[:, :4, :4]), pixels[:4, :4])
    np.testing.assert_array_equal(tfutil.to_pil(pixels[:4, :4]), pixels[:4, :4])
    np.testing.assert_array_equal(tfutil.to_pil(pixels[:3], channels_first=False), pixels[:3])
    np.testing.assert_array_equal(tfutil.to_pil([[-9.0, 9.0]]), [[0, 255]])


def test_a_grid_is_filled_row_by_row():
    expected = np.vstack([np.hstack(PIXELS[:3]), np.hstack([*PIXELS[3:], 0 * PIXELS[0]])])
    for given in (PIXELS, PIXELS.transpose(0, 3, 1, 2) / 127.5 - 1, map(Image.fromarray, PIXELS)):
        np.testing.assert_array_equal(tfutil.image_grid(given), expected)
    np.testing.assert_array_equal(tfutil.image_grid(PIXELS, columns=1), np.vstack(PIXELS))


@pytest.mark.parametrize(
    ("function", "given", "message"),
    [
        (tfutil.to_pil, PIXELS, "use image_grid"),
        (tfutil.to_pil, np.zeros([5, 5, 5]), "1, 3 or 4 channels"),
        (tfutil.to_pil, [[np.nan]], "not finite"),
        (tfutil.to_pil, [[300]], "300"),
        (lambda x: tfutil.to_pil(x, drange=(1, 1)), [[1.0]], "two different values"),
        (tfutil.image_grid, [], "got none"),
        (tfutil.image_grid, [PIXELS[0], PIXELS[0, 1:]], r"\[6, 7, 3\].*\[5, 7, 3\]"),
    ],
)
def test_what_is_no_picture(function, given, message):
    with pytest.raises(tfutil.Error, match=message):
        function(given)


def test_a_notebook_shows_the_printed_table(net, capsys):
    net = net.clone("<b>&")
    net.print_layers()
    printed = [line.split() for line in capsys.readouterr().out.splitlines() if line.strip(" ─")]
    rows = ElementTree.fromstring(net._repr_html_()).iter("tr")
    assert [" ".join(cell.text or "" for cell in row).split() for row in rows] == printed
    assert printed[0][0] == "<b>&"
    assert printed[-1] == ["Total", str(sum(each.numel() for each in net.parameters()))]
