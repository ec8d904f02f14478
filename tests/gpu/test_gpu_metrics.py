"""Metrics and projection on a GPU are those of a CPU."""

import copy

import numpy as np
import pytest
import torch
from drawn_networks import styled_module
from graph_support import constant, node, placeholder, text_graph
from judge_support import metric_pickle, pixels
from support import assert_close, fixture_network
from tf32_support import rounds

import torchtfutil as tfutil
from torchtfutil.judging import hub_features

pytestmark = pytest.mark.filterwarnings("ignore:FID comes out too high")


@pytest.mark.parametrize(("name", "kind"), [("styled", "gpu"), ("growing", "mps")])
def test_every_metric(request, tmp_path, monkeypatch, name, kind):
    net, gpu = fixture_network(name), request.getfixturevalue(kind)
    np.save(tmp_path / "real.npy", pixels(24))
    np.save(tmp_path / "labels.npy", np.arange(24) % 2)

    def values(device, metrics="fid,kid,pr,ppl"):
        scores = tfutil.compute_metrics(
            net,
            tmp_path / "real.npy",
            metrics,
            features=metric_pickle(tmp_path / "features.pkl"),
            perceptual=metric_pickle(tmp_path / "pairs.pkl", pairs=True),
            labels=tmp_path / "labels.npy",
            num_images=24,
            device=device,
        )
        assert "ppl" not in scores or scores["ppl"].caveat is None
        return {name: each.value for name, each in scores.items()}

    state, first = torch.get_device_module(gpu).get_rng_state(), values(gpu, "fid")
    assert values(gpu, "fid") == pytest.approx(
        first, rel=0.01
    )  # from the cache, with the same noise
    assert torch.equal(state, torch.get_device_module(gpu).get_rng_state())

    # Each device draws other random numbers, so the comparison is with the stored noise.
    draw = tfutil.Painter.from_latents
    monkeypatch.setattr(tfutil.Painter, "from_latents", lambda *args: draw(*args[:3]))
    got, expected = values(gpu), values("cpu")
    assert got.pop("ppl") == pytest.approx(expected.pop("ppl"), rel=0.05)
    assert got == pytest.approx(expected, rel=1e-3)


class Encoder(torch.nn.Conv2d):
    """With `processed`, it stands for a model of transformers, which takes seconds to import."""

    def forward(self, pixel_values, output_hidden_states):
        states = [super().forward(pixel_values).flatten(2).mT]
        return tfutil.EasyDict(hidden_states=states, last_hidden_state=states[0])


def processed(arrays, **_):
    x = torch.tensor(np.stack(arrays)).movedim(-1, 1) / 255
    return {"pixel_values": torch.nn.functional.interpolate(x, [7, 9])}


def feature_source(kind, folder, monkeypatch):
    """Each takes pictures of another size than it is given."""
    if kind == "graph":
        kernel = constant("kernel", np.linspace(-1, 1, 48).tolist(), 2, 2, 3, 4)
        strides = "list { i: [1, 1, 1, 1] }"
        layer = node("maps", "Conv2D", "x", "kernel", strides=strides, padding='s: "VALID"')
        return text_graph(folder, placeholder("x", None, 7, 9, 3), kernel, layer)
    if kind == "module":
        return tfutil.Network("F", torch.nn.Conv2d(3, 4, 3), input_shapes=[[None, 3, 7, 19]])
    (folder / "config.json").write_text('{"model_type": "vit"}')
    model = Encoder(3, 4, 3)
    monkeypatch.setattr(hub_features, "_load", lambda *_: (copy.deepcopy(model), processed, []))
    return folder


@pytest.mark.parametrize("device_kind", ["gpu", "mps"])
@pytest.mark.parametrize("kind", ["graph", "hub", "module"])
def test_features_and_distances(request, tmp_path, monkeypatch, kind, device_kind):
    gpu, source = request.getfixturevalue(device_kind), feature_source(kind, tmp_path, monkeypatch)

    def results(device):
        net = tfutil.FeatureNetwork(source, device=device)
        x = torch.tensor(pixels(3), device=device).float().requires_grad_()
        distances = net.distance_to(pixels(1, seed=1))(x)
        return net.features(x), distances, *torch.autograd.grad(distances.sum(), x)

    uses_tf32, found = rounds(lambda: results(gpu))
    assert uses_tf32 == {False}
    for got, expected in zip(found, results("cpu"), strict=True):
        assert_close(got.cpu(), expected, 1e-3)


def psnr(a, b):
    return 10 * np.log10(255**2 / np.mean((np.asarray(a, float) - b) ** 2 + 1e-9))


def test_projection_finds_a_picture_of_its_own(gpu, tmp_path):
    net, path = styled_module().to(gpu), metric_pickle(tmp_path / "lpips.pkl", pairs=True)
    state = torch.get_device_module(gpu).get_rng_state()
    (picture,) = tfutil.generate(net, 3, classes=1, noise="stored")
    assert tfutil.project(net, picture, steps=40, perceptual=path).psnr_of_point > 35
    assert torch.equal(state, torch.get_device_module(gpu).get_rng_state())


@pytest.mark.filterwarnings("ignore:.*without --class its label is all zeros")
@pytest.mark.parametrize("kind", ["gpu", "mps"])
def test_projection_with_noise_is_drawn_again(request, kind):
    net = styled_module().to(request.getfixturevalue(kind))
    picture = np.random.randint(0, 256, (3, 6, 10), np.uint8)
    found = tfutil.project(net, picture, steps=8, perceptual="none")
    assert found.psnr > found.psnr_of_point
    assert psnr(tfutil.generate(net, found.latents)[0], np.asarray(found.picture)) > 50
