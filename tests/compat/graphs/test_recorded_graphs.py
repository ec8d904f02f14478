"""Models that TensorFlow 1.15 exported and ran: see scripts/tf1/make_graph_fixtures.py."""

import copy
import pickle

import numpy as np
import pytest
import torch
from graph_support import FORMS, unpack
from support import (
    FIXTURES,
    assert_close,
    assert_gradients_close,
    assert_same_variables,
    split_like,
)

import torchtfutil as tfutil
from torchtfutil.towers import TowerContext


def recorded(folder, name, form="meta", **options):
    folder, expected = unpack(folder, name)
    names = {"inputs": [str(expected["input"])], "outputs": ["fake:0"]}
    return tfutil.load_graph(folder / FORMS[form], **(names | options)), expected


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ["dcgan", "pix2pix", "cyclegan", "convlstm"])
def test_outputs_gradients_and_averages_match(tmp_path, name, form):
    loaded, expected = recorded(tmp_path, name, form)
    tfutil.save(loaded, tmp_path / "net.safetensors")
    net = tfutil.load(tmp_path / "net.safetensors")
    assert_same_variables(net, loaded)
    assert list(net.trainables) == list(expected["trainables"])
    assert_close(net.run(expected["x"]), expected["inference"])
    for mode in ("inference", "training"):
        leaves = {**net.trainables, "x": torch.tensor(expected["x"], requires_grad=True)}
        y = net(leaves["x"], is_training=mode == "training")
        assert_close(y.numpy(force=True), expected[mode])
        gradients = torch.autograd.grad(y.sin().sum(), list(leaves.values()))
        named = dict(zip(leaves, gradients, strict=True))
        assert_gradients_close(
            named, split_like(expected[f"{mode}/gradient"], gradients), what=mode
        )
    averages = net.vars.keys() - net.trainables.keys()
    assert {f"after/{each}" for each in averages} == {k for k in expected if k.startswith("after/")}
    if form != "frozen" or name == "dcgan":  # freezing drops the collection of updates
        for each in averages:
            assert_close(net.get_var(each), expected[f"after/{each}"], what=each)


@pytest.mark.parametrize(("name", "flag"), [("dcgan", "is_training"), ("cyclegan", "phase")])
@pytest.mark.parametrize("passes", [False, True])
def test_the_flag_can_be_an_input(tmp_path, name, flag, passes):
    source = {"dcgan": "z", "cyclegan": "real_A"}[name]
    net, expected = recorded(tmp_path, name, inputs=[source, flag])
    net.use_passes(passes)
    assert net.input_shapes[1] == []
    assert_close(net.run(expected["x"], False, minibatch_size=1), expected["inference"])
    assert_close(net.run(expected["x"], True), expected["training"])
    for each in net.vars.keys() - net.trainables.keys() if name == "dcgan" else ():
        assert_close(net.get_var(each), expected[f"after/{each}"], what=each)


def test_only_a_call_that_is_trained_runs_the_updates(tmp_path):
    net, expected = recorded(tmp_path, "pix2pix")
    start, x = net.clone(), expected["x"]
    assert_close(net.run(x, is_training=True), expected["training"])
    net.get_activations(x, layers="fake", is_training=True)
    net.get_output_for(x, is_training=False)
    with torch.no_grad():
        net.get_output_for(x, is_training=True)
    with TowerContext("predict", is_training=False):
        net.get_output_for(x, is_training=True)
    assert_same_variables(net, start)
    with TowerContext("", is_training=True):
        net.get_output_for(x)
    for each in net.vars.keys() - net.trainables.keys():
        assert_close(net.get_var(each), expected[f"after/{each}"], what=each)


def test_a_flag_that_is_an_input_runs_the_updates_too(tmp_path):
    net, expected = recorded(tmp_path, "cyclegan", inputs=["real_A", "phase"])
    start = net.clone()
    net.run(expected["x"], True)
    net.get_output_for(expected["x"], False)
    assert_same_variables(net, start)
    net.get_output_for(expected["x"], True)
    for each in net.vars.keys() - net.trainables.keys():
        assert_close(net.get_var(each), expected[f"after/{each}"], what=each)


@pytest.mark.parametrize(
    ("form", "names"), [("frozen", ["batch", "fake"]), ("saved", ["in", "out"])]
)
def test_the_ends_come_from_the_structure_or_the_signature(tmp_path, form, names):
    net, expected = recorded(tmp_path, "pix2pix", form, inputs=None, outputs=None)
    assert net.input_names + net.output_names == names
    assert_close(net.run(expected["x"]), expected["inference"])


def test_unclear_outputs_are_listed_with_their_shapes(tmp_path):
    with pytest.raises(tfutil.Error, match="not clear") as caught:
        recorded(tmp_path, "dcgan", inputs=None, outputs=None)
    assert "Likely inputs: z:0 (float32 [None, 6])" in str(caught.value)
    assert "generator/Tanh:0 (float32 [None, 8, 8, 3])" in str(caught.value)


def test_a_default_can_be_replaced_by_keyword(tmp_path):
    net, expected = recorded(tmp_path, "pix2pix")
    x = expected["x"]
    assert_close(net.run(x, rate=0.5), expected["inference"])
    assert np.abs(net.run(x, is_training=True, rate=0.5) - expected["training"]).max() > 0.01
    assert_close(net.run(x, is_training=True, rate=torch.tensor(0.0)), expected["training"])
    with pytest.warns(tfutil.NetworkWarning, match="ratio has no effect.*is_training, rate"):
        net.run(x, ratio=1)
    with pytest.raises(tfutil.Error, match=r"rate must be float32 \(\)"):
        net.run(x, rate=[1, 2])


def test_a_fixed_batch_can_be_freed_or_fed_in_turns(tmp_path):
    net, expected = recorded(tmp_path, "pix2pix")
    twice = net.run(np.tile(expected["x"], [2, 1, 1, 1]), minibatch_size=3)
    assert_close(twice[3:], expected["inference"])
    free, _ = recorded(tmp_path, "pix2pix", inputs={"batch:0": [None, 12, 12, 3]})
    assert_close(free.run(expected["x"][:1]), expected["inference"][:1])


def test_layers_hold_every_parameter_and_can_be_watched(tmp_path):
    net, expected = recorded(tmp_path, "dcgan")
    layers = {layer.name: layer for layer in net.list_layers()}
    assert sum(len(layer.trainables) for layer in layers.values()) == len(net.trainables)
    assert layers["generator/BatchNorm_1"].output.shape == [None, 4, 4, 4]
    assert [list(v.shape) for v in layers["generator/dense"].trainables] == [[6, 32], [32]]
    names = ["generator/dense", "generator/dense/MatMul:0", "generator/Tanh"]
    found = {
        k: v.numpy(force=True) for k, v in net.get_activations(expected["x"], layers=names).items()
    }
    product = expected["x"] @ net.get_var("generator/dense/kernel")
    assert_close(found[names[1]], product)
    assert_close(found[names[0]], product + net.get_var("generator/dense/bias"))
    assert_close(found[names[2]], expected["inference"])


@pytest.mark.parametrize("form", ["meta", "frozen"])
def test_fine_tuning_lowers_a_loss(tmp_path, form):
    net, expected = recorded(tmp_path, "cyclegan", form)
    optimizer, x, losses = tfutil.Optimizer(learning_rate=0.02), torch.tensor(expected["x"]), []
    for _ in range(10):
        loss = (net(x, is_training=True) - x).square().mean()
        optimizer.register_gradients(loss, net.trainables)
        optimizer.apply_updates()
        losses.append(loss.item())
    assert losses[-1] < 0.7 * losses[0]


def test_copies_are_independent_and_reset_follows_the_initializers(tmp_path):
    net, expected = recorded(tmp_path, "dcgan")
    copies = [net.clone(), net.clone(is_training=True), pickle.loads(pickle.dumps(net))]
    module = copy.deepcopy(net.module)
    net.reset_vars()
    assert (net.get_var("generator/BatchNorm/moving_variance") == 1).all()
    assert 0.3 < np.abs(net.get_var("generator/dense/kernel")).max() <= (6 / (6 + 32)) ** 0.5
    for twin, mode in zip(copies, ["inference", "training", "inference"], strict=True):
        assert_close(twin.run(expected["x"]), expected[mode])
    assert_close(module(torch.tensor(expected["x"])).numpy(force=True), expected["inference"])
    with pytest.raises(tfutil.Error, match="does not say how to initialise generator/dense/kernel"):
        recorded(tmp_path, "dcgan", "frozen")[0].reset_vars()


def test_a_missing_variable_is_named_only_if_it_matters(tmp_path):
    folder, expected = unpack(tmp_path, "dcgan")
    values = tfutil.load_checkpoint_vars(folder / "checkpoint")
    kept = {k: v for k, v in values.items() if k.startswith("generator") and "Adam" not in k}
    np.savez(tmp_path / "some.npz", **kept)
    net, _ = recorded(tmp_path, "dcgan", checkpoint=tmp_path / "some.npz")
    assert_close(net.run(expected["x"]), expected["inference"])
    np.savez(tmp_path / "wrong.npz", **kept | {"generator/dense/bias": np.zeros(3, "float32")})
    with pytest.raises(tfutil.Error, match=r"dense/bias .* is float32 \[32\], but .* \[3\]"):
        recorded(tmp_path, "dcgan", checkpoint=tmp_path / "wrong.npz")
    del kept["generator/dense/bias"]
    np.savez(tmp_path / "fewer.npz", **kept)
    with pytest.raises(tfutil.Error, match=r"1 variable that .* lacks: generator/dense/bias\."):
        recorded(tmp_path, "dcgan", checkpoint=tmp_path / "fewer.npz")


def test_any_path_of_a_checkpoint_leads_to_its_graph(tmp_path):
    folder, expected = unpack(tmp_path, "dcgan")
    folder /= "checkpoint"
    for name in ("", "model-100", "model-100.index", "checkpoint"):
        net = tfutil.load_graph(folder / name, outputs="fake")
        assert_close(net.run(expected["x"]), expected["inference"])
    (folder / "model-100.meta").rename(folder / "other.meta")
    with pytest.warns(tfutil.NetworkWarning, match="no checkpoint of the same name"):
        tfutil.load_graph(folder / "other.meta", outputs="fake")
    with pytest.warns(tfutil.NetworkWarning, match="no graph of the same name"):
        tfutil.load_graph(folder / "model-100", outputs="fake")
    (folder / "other.meta").rename(tmp_path / "other.meta")
    with pytest.raises(tfutil.Error, match=r"model-100\.meta is missing"):
        tfutil.load_graph(folder / "model-100")
    with pytest.raises(tfutil.Error, match="has no checkpoint"):
        tfutil.load_graph(tmp_path / "other.meta", outputs="fake")


def test_the_stored_form_of_version_1_opens(tmp_path):
    net = tfutil.load(FIXTURES / "format_v1_graph.safetensors")
    expected = unpack(tmp_path, "pix2pix")[1]
    assert_close(net.run(expected["x"]), expected["inference"])
    assert_close(net.run(expected["x"], is_training=True), expected["training"])
    net.get_output_for(expected["x"], is_training=True)
    name = "generator/batch_normalization/moving_mean"
    assert_close(net.get_var(name), expected[f"after/{name}"])
    net.reset_vars()
    assert not net.get_var(name).any()
