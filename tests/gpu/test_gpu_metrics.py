"""The metrics on a GPU are those of a CPU."""

import numpy as np
import pytest
import torch
from graph_support import encoded, randbytes
from judge_support import inception_like, metric_pickle, pixels, save_hub_model
from support import assert_close, fixture_network

import torchtfutil as tfutil

pytestmark = pytest.mark.filterwarnings("ignore:FID comes out too high")


@pytest.mark.parametrize("name", ["styled", "growing"])
def test_every_metric(gpu, tmp_path, monkeypatch, name):
    net = fixture_network(name)
    np.save(tmp_path / "real.npy", pixels(40))
    np.save(tmp_path / "labels.npy", np.arange(40) % 2)

    def values(device):
        scores = tfutil.compute_metrics(
            net,
            tmp_path / "real.npy",
            "fid,kid,pr,ppl",
            features=metric_pickle(tmp_path / "features.pkl"),
            perceptual=metric_pickle(tmp_path / "pairs.pkl", pairs=True),
            labels=tmp_path / "labels.npy",
            num_images=100,
            device=device,
        )
        assert scores["ppl"].caveat is None
        return {name: each.value for name, each in scores.items()}

    state, first = torch.get_device_module(gpu).get_rng_state(), values(gpu)
    assert values(gpu) == pytest.approx(first, rel=0.01)  # from the cache, with the same noise
    assert torch.equal(state, torch.get_device_module(gpu).get_rng_state())

    # Each device draws other random numbers, so the comparison is with the stored noise.
    draw = tfutil.Painter.from_latents
    monkeypatch.setattr(tfutil.Painter, "from_latents", lambda *args: draw(*args[:3]))
    got, expected = values(gpu), values("cpu")
    assert got.pop("ppl") == pytest.approx(expected.pop("ppl"), rel=0.05)
    assert got == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("kind", ["graph", "hub", "module"])
def test_features_and_distances(gpu, tmp_path, kind):
    source = torch.nn.Conv2d(3, 4, 3)
    if kind == "graph":
        pytest.importorskip("tensorflow")
        source, _ = inception_like(tmp_path, encoded(randbytes(8, 8, 3), "JPEG"))
    elif kind == "hub":
        save_hub_model(source := tmp_path)

    def results(device):
        net = tfutil.FeatureNetwork(source, device=device)
        x = torch.tensor(pixels(3), device=device).float().requires_grad_()
        distances = net.distance_to(pixels(1, seed=1))(x)
        return net.features(x), distances, *torch.autograd.grad(distances.sum(), x)

    for got, expected in zip(results(gpu), results("cpu"), strict=True):
        assert_close(got.cpu(), expected, 1e-3)
