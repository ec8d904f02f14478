import json

import numpy as np
import pytest
import torch
from graph_support import unpack
from port_support import Wired, channels_last_call, dense, filled, saved
from support import assert_close
from torch import nn

import torchtfutil as tfutil
from torchtfutil import layers


def stored_layers(*names, shape=(4, 4)):
    random = np.random.RandomState(0)
    sizes = {"kernel": shape, "bias": shape[-1:]}
    return {f"{x}/{k}": np.float32(random.randn(*v)) for x in names for k, v in sizes.items()}


@pytest.mark.parametrize("form", ["checkpoint", "saved_model", "frozen.pb"])
def test_a_generator_from_tensorflow_1(tmp_path, form):
    folder, expected = unpack(tmp_path, "dcgan")

    class Generator(nn.Module):
        def __init__(self):
            super().__init__()
            up = layers.SameConvTranspose2d
            self.rest = nn.Sequential(
                *(nn.BatchNorm2d(8), nn.ReLU(), up(8, 4, 5, 2)),
                *(nn.BatchNorm2d(4), nn.ReLU(), up(4, 3, 5, 2), nn.Tanh()),
            )
            self.first = nn.Linear(6, 32)

        def forward(self, z):
            return self.rest(self.first(z).view(-1, 2, 2, 8).movedim(-1, 1))

    source = tfutil.load_graph(folder / form) if form == "frozen.pb" else folder / form
    port = filled(Generator(), source)
    assert_close(channels_last_call(port, expected["x"])[0], expected["inference"])


@pytest.mark.parametrize("seed", range(8))
def test_any_wiring_of_layers_that_all_fit_each_other(tmp_path, seed):
    """Names, and the orders of making and of running, are all shuffled."""
    random, count = np.random.RandomState(seed), 7
    sources = [random.randint(max(i - 2, 0), i + 1) for i in range(count)]  # 0 is the input
    ends = [i + 1 for i in range(count) if i + 1 not in sources]
    theirs, ours = ([f"layer{n}" for n in random.permutation(count) + k] for k in (0, 10))

    def build(tf, weights, x):
        values = [x]
        for name, source in zip(theirs, sources, strict=True):
            values.append(tf.tanh(dense(weights, name, values[source])))
        return tf.concat([values[i] for i in ends], 1)

    def forward(parts, x):
        def value(i):
            if i not in known:
                known[i] = parts[ours[i - 1]](value(sources[i - 1])).tanh()
            return known[i]

        known = {0: x}
        return torch.cat([value(i) for i in ends[::-1]][::-1], 1)

    path, arrays, expected = saved(tmp_path, build, [4])
    port = Wired(sorted(ours), forward)
    proposal = tfutil.propose_mapping(port, path)
    assert [proposal[f"{x}/kernel"] for x in theirs] == [f"parts.{x}.weight" for x in ours]
    tfutil.restore(port, path, mapping=proposal)
    assert_close(channels_last_call(port, *arrays)[0], expected[0])


def test_two_heads_are_told_apart_only_by_the_order_of_the_outputs(tmp_path):
    def build(tf, weights, x):
        x = tf.tanh(dense(weights, "trunk", x))
        heads = dense(weights, "mean", x), dense(weights, "spread", x)
        tf.train.GradientDescentOptimizer(0.1).minimize(tf.reduce_sum(heads[0] + heads[1] ** 2))
        return heads

    path, _, _ = saved(tmp_path, build, [4])
    port = Wired("abc", lambda p, x: (p["c"](x := p["a"](x).tanh()), p["b"](x)))
    with pytest.warns(tfutil.NetworkWarning, match="guesses at 4 variables"):
        assert "trunk/kernel" not in tfutil.propose_mapping(port, path).doubts
    for outputs, place in (["output0", "output1"], "c"), (["output1", "output0"], "b"):
        proposal = tfutil.propose_mapping(port, path, outputs=outputs)
        assert not proposal.doubts and proposal["mean/bias"] == f"parts.{place}.bias"


def test_the_projections_of_attention_in_any_order(tmp_path):
    def build(tf, weights, x):
        for block in "first", "second":
            q, k, v = (dense(weights, f"{block}/{name}", x) for name in "qkv")
            x += dense(weights, f"{block}/out", tf.nn.softmax(q @ tf.transpose(k)) @ v)
        return x

    def forward(parts, x):
        for names in "abcd", "efgh":
            v, k, q = (parts[name](x) for name in names[:3])
            x = x + parts[names[3]]((q @ k.T).softmax(1) @ v)
        return x

    path, arrays, expected = saved(tmp_path, build, [4])
    port = filled(Wired("abcdefgh", forward), path)
    assert_close(channels_last_call(port, *arrays)[0], expected[0])


def test_untrained_variables_are_told_apart(tmp_path):
    def build(tf, weights, x):
        a, b = (tf.get_variable(f"{k}/gamma", initializer=tf.ones(4)) for k in ("one", "two"))
        return dense(weights, "left", x) * a + tf.tanh(dense(weights, "right", x) * b)

    path, _, _ = saved(tmp_path, build, [4])
    port = Wired("ab", lambda p, x: (p["a"](x) * port.first).tanh() + p["b"](x) * port.second)
    port.first, port.second = nn.Parameter(torch.ones(4)), nn.Parameter(torch.ones(4))
    net = tfutil.load_graph(path)
    proposal = tfutil.propose_mapping(port, net)
    assert (proposal["one/gamma"], proposal["two/gamma"]) == ("second", "first")
    assert (net.get_var("one/gamma") == 1).all()


def test_variables_that_are_only_numbered_and_have_equal_values(tmp_path):
    """Keras 3 exports its variables so."""
    from real_tensorflow import v1 as tf

    values = {"moving_variance": 1.0, "beta": 0.0, "moving_mean": 0.0, "gamma": 1.0}
    with tf.Graph().as_default(), tf.Session() as session:
        own = {k: tf.Variable([v] * 4, name=f"norm/{k}") for k, v in values.items()}
        order = (own[k] for k in ("moving_mean", "moving_variance", "beta", "gamma"))
        tf.nn.batch_normalization(tf.placeholder("float32", [None, 4]), *order, 1e-5)
        session.run(tf.global_variables_initializer())
        saver = tf.train.Saver({f"variables/{i}": x for i, x in enumerate(own.values())})
        path = saver.save(session, str(tmp_path / "model"))
    proposal = tfutil.propose_mapping(nn.BatchNorm1d(4), path)
    names = [proposal[f"variables/{i}"] for i in range(4)]
    assert names == ["running_var", "bias", "running_mean", "weight"]


def test_torchs_attention_is_refused_with_the_reason():
    stored, port = stored_layers("q", "k", "v", "out"), nn.MultiheadAttention(4, 2)
    with pytest.raises(tfutil.Error, match=r"nn\.Linear for each"):
        tfutil.restore(port, stored, mapping={"out": "out_proj"})


def test_two_networks_of_one_kind_must_be_told_apart(tmp_path):
    def build(tf, weights, a, b):
        ends = [tf.tanh(dense(weights, f"{x}/fc", y), x) for x, y in (("forth", a), ("back", b))]
        tf.train.GradientDescentOptimizer(0.1).minimize(tf.reduce_sum((ends[0] - ends[1]) ** 2))
        return ends

    path, arrays, expected = saved(tmp_path, build, [4], [4])
    port = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    with pytest.raises(tfutil.Error, match=r"equally the part .* with outputs="):
        tfutil.propose_mapping(port, path)
    assert_close(
        channels_last_call(filled(port, path, outputs="output1"), arrays[1])[0], expected[1]
    )
    proposal = tfutil.propose_mapping(port, path, network="forth")
    tfutil.restore(port, path, mapping=proposal, network="forth")
    assert_close(channels_last_call(port, arrays[0])[0], expected[0])


def test_without_a_graph_a_guess_must_be_accepted(tmp_path):
    stored = stored_layers("dense_10", "dense_2", "dense") | stored_layers("last", shape=(4, 2))
    tfutil.save_checkpoint_vars(stored, path := tmp_path / "model")
    port = nn.Sequential(*(nn.Linear(4, n) for n in (4, 4, 4, 2)))
    with pytest.warns(tfutil.NetworkWarning, match=r"0.weight \(dense/kernel or dense_2/kernel"):
        proposal = tfutil.propose_mapping(port, path)
    assert set(proposal.doubts) == set(stored) - {"last/kernel", "last/bias"}
    assert str(proposal).count("# a guess") == 6
    with pytest.raises(tfutil.Error, match=r"mapping.accept\(\). Nothing was copied"):
        tfutil.restore(port, path, mapping=proposal)
    tfutil.restore(port, path, mapping=proposal.accept())
    for layer, name in zip(port, ("dense", "dense_2", "dense_10", "last"), strict=True):
        assert_close(layer.weight.detach().T, stored[f"{name}/kernel"])
        assert_close(layer.bias.detach(), stored[f"{name}/bias"])


def test_shapes_and_roles_alone_can_settle_it(tmp_path):
    shapes = {"w1": (3, 3, 2, 5), "b1": (5,), "w2": (1, 1, 5, 5), "b2": (5,), "alpha": (1, 1, 5)}
    shapes |= {"bn/gamma": (5,), "bn/beta": (5,), "critic/fc/w": (5, 1), "w1/Adam": (3, 3, 2, 5)}
    stored = {k: np.float32(np.random.RandomState(len(k)).randn(*v)) for k, v in shapes.items()}
    port = nn.Sequential(nn.Conv2d(2, 5, 3), nn.GroupNorm(1, 5), nn.PReLU(5), nn.Conv2d(5, 5, 1))
    proposal = tfutil.propose_mapping(port, stored)
    assert json.loads(json.dumps(proposal)) == {
        "w1": "0.weight",
        "b1": "0.bias",
        "bn/gamma": "1.weight",
        "bn/beta": "1.bias",
        "alpha": "2.weight",
        "w2": "3.weight",
        "b2": "3.bias",
        "critic": None,
    }
    exec(str(proposal), kept := {})
    tfutil.restore(port, stored, mapping=kept["mapping"], transform=kept["transform"])
    assert_close(port[2].weight.detach(), stored["alpha"].ravel())
    port[2].weight.data += 1
    written = tfutil.save_checkpoint(port, tmp_path / "back", like=stored, mapping=proposal)
    for name, value in tfutil.load_checkpoint_vars(written).items():
        assert np.array_equal(value, stored[name] + (name == "alpha"))


def test_what_one_side_lacks_is_not_taken_from_elsewhere():
    stored = stored_layers("net/a", "net/b", "critic/a", shape=(3, 4))
    stored |= {"net/a/kernel": np.ones([2, 4], "f"), "critic/a/kernel": np.ones([9, 4], "f")}
    del stored["net/a/bias"]
    port = nn.Sequential(nn.Linear(2, 4), nn.Linear(3, 4, bias=False))
    proposal = tfutil.propose_mapping(port, stored)
    assert (proposal.missing, proposal.unused) == (["0.bias"], ["net/b/bias"])
    with pytest.raises(tfutil.Error, match=r"0\.bias.*net/b/bias"):
        tfutil.restore(port, stored, mapping=proposal)


def test_a_run_overrules_names_that_mislead(tmp_path):
    def build(tf, weights, x):
        x = tf.tanh(dense(weights, "parts/a", x))
        return x @ weights("parts/b/kernel", 4, 4) + weights("parts/b/gamma", 4)

    path, arrays, expected = saved(tmp_path, build, [4])
    port = Wired("ab", lambda p, x: p["a"](p["b"](x).tanh()))
    assert_close(channels_last_call(filled(port, path), *arrays)[0], expected[0])


def test_layers_after_an_unknown_fault_stay_guesses(tmp_path):
    def build(tf, weights, x):
        return dense(weights, "z", tf.sin(dense(weights, "y", tf.sin(dense(weights, "x", x)))))

    path, _, _ = saved(tmp_path, build, [4])
    port = Wired("abc", lambda p, x: p["a"](p["b"](p["c"](x).cos()).sin()))
    with pytest.warns(tfutil.NetworkWarning, match="compare_port says where"):
        proposal = tfutil.propose_mapping(port, path)
    assert sorted(proposal.doubts) == ["y/bias", "y/kernel", "z/bias", "z/kernel"]
    assert proposal["y/kernel"] == "parts.b.weight"


def test_stacked_lstm_cells(tmp_path):
    def build(tf, weights, x):
        rows = tf.unstack(x, axis=1)
        for name in "second", "first":
            w, b = weights(f"{name}/lstm_cell/kernel", 8, 16), weights(f"{name}/lstm_cell/bias", 16)
            c = h = tf.zeros_like(rows[0])
            for index, row in enumerate(rows):
                i, j, f, o = tf.split(tf.concat([row, h], 1) @ w + b, 4, 1)
                c = c * tf.sigmoid(f + 1) + tf.sigmoid(i) * tf.tanh(j)
                rows[index] = h = tf.tanh(c) * tf.sigmoid(o)
        return tf.stack(rows, 1)

    path, arrays, expected = saved(tmp_path, build, [5, 4])
    port = filled(nn.LSTM(4, 4, 2, batch_first=True), path)
    assert_close(port(torch.tensor(arrays[0]))[0].detach(), expected[0])
    assert tfutil.compare_port(port, path)
    port = nn.Sequential(port)
    tfutil.restore(port, path, mapping=tfutil.propose_mapping(port, path), forget_bias=0)
    assert "forget_bias={'0': 1}" in tfutil.compare_port(port, path).departures[0].remedy
