"""Each kind of feature network, against TensorFlow, transformers or plain torch."""

import numpy as np
import pytest
import torch
from graph_support import encoded, exported, randbytes
from judge_support import (
    inception_like,
    metric_pickle,
    pixels,
    plain_features,
    plain_maps,
    save_hub_model,
)
from support import FIXTURES, assert_close, randn
from torch import nn

import torchtfutil as tfutil
from torchtfutil.judging.feature_network import FeatureNetwork


@pytest.mark.parametrize("channels", [1, 3])
def test_a_metric_pickle_gets_rgb_bytes_at_their_own_size(tmp_path, channels):
    x = pixels(3, channels, 9, 14)
    net = FeatureNetwork(metric_pickle(tmp_path / "features.pkl"))
    assert_close(net.features(x), plain_features(x))
    assert net.title == str(tmp_path / "features.pkl")


def test_transparent_pixels_count_as_white(tmp_path):
    x = pixels(2, 4)
    x[0, 3], x[1, 3] = 255, 0
    net = FeatureNetwork(metric_pickle(tmp_path / "features.pkl"))
    assert_close(net.features(x), plain_features(np.stack([x[0, :3], np.full_like(x[1, :3], 255)])))
    with pytest.raises(tfutil.Error, match=r"these are \[2, 5, 12, 12\]"):
        net.features(pixels(2, 5))


@pytest.mark.parametrize("pairs", [True, False])
def test_distances_and_their_gradients(tmp_path, pairs):
    net = FeatureNetwork(metric_pickle(tmp_path / "net.pkl", pairs))
    x, target = (
        torch.tensor(pixels(3, width=9)).float().requires_grad_(),
        pixels(1, width=9, seed=1),
    )
    a, b = plain_maps(x), plain_maps(target)
    if not pairs:  # as in LPIPS: unit vectors at each position
        a, b = (6**0.5 * y / y.norm(dim=1, keepdim=True) for y in (a, b))
    got, expected = net.distance_to(target)(x), (a - b).square().mean((1, 2, 3))
    assert_close(got, expected)
    assert_close(*(torch.autograd.grad(y.sum(), x)[0] for y in (got, expected)), 1e-4)


def test_large_pictures_are_averaged_down_for_distances(tmp_path):
    net = FeatureNetwork(metric_pickle(tmp_path / "net.pkl", pairs=True))
    x = torch.tensor(pixels(2, 3, 512, 512)).float()
    a, b = plain_maps(x.view(2, 3, 256, 2, 256, 2).mean((3, 5)))
    assert_close(net.distance_to(x[1:])(x[:1]), (a - b).square().mean()[None])


@pytest.mark.parametrize("with_decoder", [True, False])
def test_an_inception_graph_gives_its_last_pool(tmp_path, with_decoder):
    path, pool = inception_like(tmp_path, with_decoder and encoded(randbytes(8, 8, 3), "JPEG"))
    net, x = FeatureNetwork(path), pixels(3, 3, 10, 13)
    assert "layer pool_3" in net.title
    assert_close(net.features(x), pool(x))
    assert net._body._rows is None  # the batch of 1 is lifted
    moved = torch.tensor(x).float().requires_grad_()
    distances = net.distance_to(x[:1])(moved)
    assert distances[0] < 1e-9 < distances[1]
    assert torch.autograd.grad(distances.sum(), moved)[0][1].abs().max() > 0
    assert FeatureNetwork(path, layer="left:0").features(x).shape == (3, 4)

    tfutil.save(tfutil.load_graph(path), tmp_path / "converted.safetensors")
    assert_close(FeatureNetwork(tmp_path / "converted.safetensors").features(x), pool(x))


@pytest.mark.parametrize(
    ("scaling", "low", "high"),
    [(lambda x: x / 255, 0, 255), (lambda x: x - 120, 0, 255), (lambda x: 2 * x - 1, 0, 1)],
)
def test_the_range_follows_from_the_graphs_own_scaling(tmp_path, scaling, low, high):
    weight = randn(1, 1, 3, 4)

    def build(tf):
        x = scaling(tf.placeholder(tf.float32, [2, 12, 12, 3]))
        tf.nn.relu(tf.nn.conv2d(x, weight, 1, "SAME"))

    x = pixels(3)
    fed = scaling(x.transpose(0, 2, 3, 1) / 255 * (high - low) + low)
    expected = np.maximum(fed @ weight[0, 0], 0).mean((1, 2))
    assert_close(FeatureNetwork(exported(tmp_path, build)).features(x), expected)


def test_a_torch_classifier_gives_the_layer_ahead_of_its_scores():
    layers = nn.Conv2d(1, 4, 3), nn.Flatten(), nn.Linear(400, 7), nn.Dropout(), nn.Linear(7, 3)
    module = nn.Sequential(*layers, nn.Softmax(1))
    network = tfutil.Network("Digits", module, input_shapes=[[None, 1, 12, 12]])
    x = pixels(2, 1)
    assert_close(FeatureNetwork(network).features(x), module[:3](torch.tensor(x) / 127.5 - 1))
    chosen = FeatureNetwork(network, layer="0", value_range=(0, 1))
    assert_close(chosen.features(x), module[0](torch.tensor(x) / 255).mean((2, 3)))
    assert chosen.title == "Digits, layer 0, range 0,1"
    assert module.training and module[0].weight.requires_grad


def test_a_discriminators_features_do_not_depend_on_the_batch():
    net, x = FeatureNetwork(FIXTURES / "critic.pkl"), pixels(4)
    together = net.features(x)
    assert together.shape[1] > 1
    assert_close(together, torch.cat([net.features(each[None]) for each in x]))
    assert net.distance_to(x[:1])(x)[1] > 0


def test_networks_that_do_not_fit_are_refused(tmp_path):
    class Noisy(nn.Module):
        def forward(self, x):
            return x.mean((2, 3)) + torch.rand(len(x), 3)

    with pytest.raises(tfutil.Error, match="random or not finite"):
        FeatureNetwork(Noisy())
    with pytest.raises(tfutil.Error, match="must hold one network that takes pictures"):
        FeatureNetwork(FIXTURES / "styled.pkl")
    with pytest.raises(tfutil.Error, match="has no layer 'Cnov'"):
        FeatureNetwork(metric_pickle(tmp_path / "net.pkl"), layer="Cnov")
    with pytest.raises(tfutil.Error, match="suits --perceptual"):
        FeatureNetwork(metric_pickle(tmp_path / "net.pkl", pairs=True)).features(pixels(1))


@pytest.fixture
def hub_folder(tmp_path):
    return tmp_path, save_hub_model(tmp_path)


def test_a_hub_model_is_fed_by_its_config_and_has_no_random_pooler(hub_folder):
    folder, model = hub_folder
    x = torch.tensor(pixels(2, 3, 8, 8)).float().requires_grad_()
    mean, spread = torch.tensor([[0.4, 0.5, 0.6], [0.2, 0.3, 0.4]])[:, :, None, None]
    output = model.vit((x / 255 - mean) / spread, output_hidden_states=True)
    assert_close(FeatureNetwork(folder).features(x), output.last_hidden_state.mean(1))

    a, b = nn.functional.normalize(output.hidden_states[1], dim=2)
    expected = (a - b.detach()).square().sum(1).mean()[None]
    got = FeatureNetwork(folder, layer=1).distance_to(x[1:])(x[:1])
    assert_close(got, expected)
    assert_close(*(torch.autograd.grad(y.sum(), x)[0] for y in (got, expected)), 1e-4)


def test_a_hub_model_with_pickled_weights_is_refused(hub_folder):
    folder, model = hub_folder
    (folder / "model.safetensors").unlink()
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    with pytest.raises(tfutil.Error, match="needs weights in safetensors"):
        FeatureNetwork(folder)


def test_pickled_weights_on_the_hub_are_never_downloaded(hub_folder, server):
    folder, _ = hub_folder
    files = {path.name: path.read_bytes() for path in folder.glob("*.*")}
    pickled = {"pytorch_model.bin": b"weights", "pytorch_model.bin.index.json": b"{}"}
    server.repositories["owner/old"] = {"config.json": files["config.json"], **pickled}
    with pytest.raises(tfutil.Error, match=r"only pickled weights \(pytorch_model.bin\)"):
        FeatureNetwork("owner/old")
    assert not server.downloads()

    server.repositories["owner/both"] = files | pickled
    x = pixels(2, 3, 8, 8)
    assert_close(FeatureNetwork("owner/both").features(x), FeatureNetwork(folder).features(x))
    assert sorted(server.downloads()) == sorted(files)
