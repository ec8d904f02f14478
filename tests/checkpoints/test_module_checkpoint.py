"""`save_checkpoint`, and the sources and transforms that it shares with `restore`."""

import pickle

import numpy as np
import pytest
import torch
from checkpoint_support import assert_identical, tensorflow
from support import assert_close, assert_same_variables, randn
from torch import nn

import torchtfutil as tfutil
from torchtfutil.checkpoints import open_checkpoint

W, B = randn(3, 3), randn(3, seed=1)
DENSE = {"G/dense/kernel": W, "G/dense/bias": B}
MAPPING = {"G/dense": "fc"}


def dense():
    return nn.ModuleDict({"fc": nn.Linear(3, 3)})


def written(folder, module, **options):
    return tfutil.load_checkpoint_vars(tfutil.save_checkpoint(module, folder / "new", **options))


def test_the_originals_graph_and_saver_take_a_trained_module(tmp_path):
    tf, x = tensorflow().compat.v1, randn(2, 4, 4, 3)
    shapes = {"c/kernel": (3, 3, 3, 3), "c/bias": (3,), "d/depthwise_kernel": (2, 2, 3, 2)}
    with tf.Graph().as_default(), tf.Session() as session:
        a, b, c = (tf.get_variable(f"G/{name}", shape) for name, shape in shapes.items())
        y = tf.nn.conv2d(tf.placeholder("float32", x.shape, "x"), a, 1, "VALID") + b
        y = tf.identity(tf.nn.depthwise_conv2d(y, c, [1] * 4, "VALID"), "y")
        loss = y * tf.get_variable("D/w", [6])
        tf.train.AdamOptimizer().minimize(loss, tf.train.create_global_step())
        session.run(tf.global_variables_initializer())
        prefix = tf.train.Saver().save(session, str(tmp_path / "old"))
    before = tfutil.load_checkpoint_vars(prefix)
    module = nn.Sequential(nn.Conv2d(3, 3, 3), nn.Conv2d(3, 6, 2, groups=3, bias=False))
    report = tfutil.restore(module, prefix, mapping={"c": "0", "d": "1"}, network="G")
    assert_identical(written(tmp_path, module, like=report), before)

    for each in module.parameters():
        nn.init.normal_(each)
    new = tfutil.save_checkpoint(module, tmp_path / "new", like=report)
    with tf.Graph().as_default(), tf.Session() as session:
        tf.train.import_meta_graph(f"{new}.meta").restore(session, new)
        got = session.run("y:0", {"x:0": x})
        np.testing.assert_array_equal(session.run(tf.trainable_variables("D")[0]), before["D/w"])
    assert_close(got, module(torch.from_numpy(x).movedim(-1, 1)).movedim(1, -1).detach(), 1e-5)


def test_an_object_checkpoint_goes_back_to_its_objects(tmp_path):
    tf = tensorflow()
    layer = tf.train.Checkpoint(kernel=tf.Variable(W), bias=tf.Variable(B))
    prefix = (root := tf.train.Checkpoint(fc=layer)).save(str(tmp_path / "old"))
    root.restore(tfutil.save_checkpoint(module := dense(), tmp_path / "new", like=prefix))
    np.testing.assert_array_equal(layer.kernel.numpy(), module.fc.weight.detach().T)


@pytest.mark.parametrize(
    "mapping", [MAPPING, [("G/dense", "fc")], lambda name: name.replace("G/dense", "fc")]
)
def test_every_form_of_mapping_with_the_originals_types(tmp_path, stored, mapping):
    path = stored({name: value.astype(np.float16) for name, value in DENSE.items()})
    module = dense()
    weight, bias = (x.detach().half().numpy() for x in module.fc.parameters())
    expected = {"G/dense/kernel": weight.T, "G/dense/bias": bias}
    assert_identical(written(tmp_path, module, like=path, mapping=mapping), expected)
    tfutil.save_checkpoint(module, path, like=path, mapping=mapping)
    assert_identical(tfutil.load_checkpoint_vars(path), expected)


def test_averages_go_back_to_where_they_came_from(tmp_path):
    values = {"fc/kernel": W, "fc/kernel/ExponentialMovingAverage": 2 * W, "fc/bias": B}
    report = tfutil.restore(module := dense(), values, ema=True)
    module.fc.weight.data *= 2
    expected = values | {"fc/kernel/ExponentialMovingAverage": 4 * W}
    assert_identical(written(tmp_path, module, like=report), expected)


def test_the_usual_names_without_an_original(tmp_path):
    def build():
        layers = {
            "up": nn.ConvTranspose2d(2, 3, 1, bias=False),
            "sep": nn.Conv2d(2, 4, 3, groups=2, bias=False),
            "bn": nn.BatchNorm1d(2),
            "words": nn.Embedding(5, 2),
            "one": nn.LSTM(2, 3),
            "two": nn.RNN(2, 3, 2, bias=False),
            "sn": nn.utils.parametrizations.spectral_norm(nn.Linear(2, 3, False)),
        }
        return nn.ModuleDict(layers)

    mapping = {"rnn/lstm_cell": "one", "G/w": "sn.weight", "D": None}
    values = written(tmp_path, module := build(), mapping=mapping)
    assert {name: value.shape for name, value in values.items()} == {
        "up/kernel": (1, 1, 3, 2),
        "sep/depthwise_kernel": (3, 3, 2, 2),
        **{f"bn/{name}": (2,) for name in ("gamma", "beta", "moving_mean", "moving_variance")},
        "words/embeddings": (5, 2),
        "rnn/lstm_cell/kernel": (5, 12),
        "rnn/lstm_cell/bias": (12,),
        "two/l0/kernel": (5, 3),
        "two/l1/kernel": (6, 3),
        "G/w": (2, 3),
        "sn/u": (1, 3),
    }
    del mapping["D"]
    tfutil.restore(again := build(), values, mapping=mapping)
    for name, value in module.named_parameters():
        assert "one.bias" in name or torch.equal(value, again.get_parameter(name)), name


def test_a_layer_of_ones_own_needs_a_statement(tmp_path):
    own = nn.ParameterDict({"w": torch.from_numpy(W[:2])})
    with pytest.raises(tfutil.Error, match="Pass transpose=True"):
        written(tmp_path, own)
    assert_identical(written(tmp_path, own, transpose=True), {"w": W[:2].T})
    assert_identical(written(tmp_path, own, transpose=False), {"w": W[:2]})
    own = nn.ModuleDict({"a": nn.ParameterDict({"w": torch.from_numpy(W)})})
    with pytest.raises(tfutil.Error, match="whether or not"):
        written(tmp_path, own, like={"a/w": np.eye(3)})


def test_a_legacy_network_keeps_its_names_and_layouts(tmp_path, styled):
    assert_identical(written(tmp_path, styled), tfutil.run(dict(styled.vars)))


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"like": DENSE}, r"only in ModuleDict: fc.weight \(nearest: G/dense/kernel\)"),
        ({"like": {"fc/kernel": W[:2], "fc/bias": B}}, r"is \[2, 3\]"),
        ({"like": {"fc/kernel": W, "fc/bias": np.arange(3)}}, "int64 cannot hold"),
        ({"mapping": [("a", "b")]}, "as like="),
        ({"mapping": {"a": "fc", "b": "fc"}}, "cannot be reversed"),
        ({"mapping": {"a": "fcc"}}, "Did you mean 'fc'"),
        ({"ema": True}, "as like="),
        ({"inverse": {}}, "Pass the transform"),
    ],
)
def test_nothing_is_written_unless_all_fits(tmp_path, options, problem):
    with pytest.raises(tfutil.Error, match=problem):
        written(tmp_path, dense(), **options)
    assert not list(tmp_path.iterdir())


def test_what_the_original_has_no_place_for(tmp_path):
    with pytest.warns(tfutil.NetworkWarning, match=r"no place for fc\.bias"):
        assert list(written(tmp_path, dense(), like={"fc/W": W}, strict=False)) == ["fc/W"]


def test_a_stored_report_is_plain_data(tmp_path):
    report = tfutil.restore(module := dense(), DENSE, mapping=lambda x: x.replace("G/dense", "fc"))
    copy = pickle.loads(pickle.dumps(report))
    assert copy == report
    with pytest.raises(tfutil.Error, match="Pass the original as like="):
        written(tmp_path, module, like=copy)


def scale_kernels(gain):
    return lambda name, value: value * gain if name.endswith("kernel") else value


@pytest.mark.parametrize(
    ("transform", "inverse"),
    [
        ({"G/dense/kernel:0": lambda w: w * 0.3}, {"G/dense/kernel": lambda w: w / 0.3}),
        (scale_kernels(0.3), scale_kernels(1 / 0.3)),
    ],
)
def test_a_transform_and_its_inverse(tmp_path, transform, inverse):
    report = tfutil.restore(module := dense(), DENSE, mapping=MAPPING, transform=transform)
    np.testing.assert_array_equal(module.fc.weight.detach(), W.T * 0.3)
    assert_identical(written(tmp_path, module, like=report, inverse=inverse), DENSE)
    module.fc.weight.data += 0.3
    assert_close(written(tmp_path, module, like=report, inverse=inverse)["G/dense/kernel"], W + 1)
    with pytest.raises(tfutil.Error, match="changes G/dense/kernel, so pass an inverse="):
        written(tmp_path, module, like=report)
    with pytest.raises(tfutil.Error, match="does not undo"):
        written(tmp_path, module, like=report, inverse=transform)


def test_a_transform_that_left_zeros_alone_needs_an_inverse_after_training(tmp_path):
    values = {"fc/kernel": W, "fc/bias": 0 * B}
    report = tfutil.restore(module := dense(), values, transform={"fc/bias": lambda b: 2 * b})
    module.fc.bias.data += 1
    with pytest.raises(tfutil.Error, match="pass an inverse="):
        written(tmp_path, module, like=report)


def test_a_transform_may_change_the_shape_and_leaves_the_source_alone(tmp_path):
    def squeezed(w):
        w *= 2
        return torch.from_numpy(w[0, 0])

    values = {"fc/kernel": W[None, None].copy(), "fc/bias": B}
    report = tfutil.restore(module := dense(), values, transform={"fc/kernel": squeezed})
    np.testing.assert_array_equal(module.fc.weight.detach(), 2 * W.T)
    module.fc.weight.data *= 2
    got = written(tmp_path, module, like=report, inverse={"fc/kernel": lambda w: w[None, None] / 2})
    assert_identical(got, {"fc/kernel": 2 * W[None, None], "fc/bias": B})


@pytest.mark.parametrize(
    ("transform", "problem"),
    [
        ({"fc.weight": abs}, "has no 'fc.weight'"),
        ({"G/dense/bias": 2}, "needs a function"),
        ({"G/dense/bias": lambda b: b[:2]}, r"after the transform, is \[2\]"),
        (lambda value: value, "called with the name and the value"),
        (lambda name, value: None, "gave None"),
        (2, "must be a dict"),
    ],
)
def test_bad_transforms(transform, problem):
    with pytest.raises(tfutil.Error, match=problem):
        tfutil.restore(dense(), DENSE, mapping=MAPPING, transform=transform)


def test_a_transform_is_never_ignored():
    values = {"fc/kernel": W, "fc/kernel/EMA": W, "fc/bias": B}
    with pytest.raises(tfutil.Error, match="averages go by the name of their variable"):
        tfutil.restore(dense(), values, ema="EMA", transform={"fc/kernel/EMA": abs})
    tfutil.restore(module := dense(), values, ema="EMA", transform={"fc/kernel": abs})
    np.testing.assert_array_equal(module.fc.weight.detach(), abs(W.T))


def test_slots_do_not_follow_a_transform():
    values = {"fc/kernel": W, "fc/bias": B, "fc/bias/Momentum": B}
    optimizer = tfutil.Optimizer("T", "MomentumOptimizer", momentum=0.9)
    with pytest.raises(tfutil.Error, match="without optimizer="):
        tfutil.restore(dense(), values, optimizer=optimizer, transform={"fc/bias": np.negative})


def test_sources_in_memory(stored):
    tfutil.restore(first := dense(), {"fc": {"kernel": torch.from_numpy(W), "bias:0": B.tolist()}})
    net = tfutil.Network("N", nn.Sequential(first.fc), input_shapes=[[None, 3]])
    with open_checkpoint(stored({"fc/kernel": W, "fc/bias": B})) as reader:
        for source in (first, first.state_dict(), reader, reader, net):
            tfutil.restore(
                module := dense(), source, mapping={"0": "fc"} if source is net else None
            )
            np.testing.assert_array_equal(module.fc.weight.detach(), W.T)
    with pytest.raises(tfutil.Error, match="must hold numbers"):
        tfutil.restore(dense(), {"fc/kernel": object()})


def test_a_legacy_network_as_the_source(styled):
    (twin := styled.clone()).reset_vars()
    tfutil.restore(twin, styled)
    assert_same_variables(twin, styled)
    legacy = tfutil.Network("N", "square.dense")
    for source in (legacy, legacy.module):
        tfutil.restore(module := nn.ModuleDict({"fc": nn.Linear(3, 3, False)}), source)
        assert torch.equal(module.fc.weight, legacy.vars["fc/weight"].T)
