"""`restore` from checkpoints. Outputs and training steps are compared with TensorFlow's."""

import contextlib

import numpy as np
import pytest
import torch
from checkpoint_support import tensorflow
from support import FIXTURES, assert_close, assert_same_variables, randn
from torch import nn

import torchtfutil as tfutil


@contextlib.contextmanager
def graph():
    tf = tensorflow().compat.v1
    with tf.Graph().as_default(), tf.Session() as session:
        yield tf, session


def variable(tf, name, *shape, positive=False):
    values = np.random.uniform(0.5 if positive else -0.5, 1 if positive else 0.5, shape)
    return tf.get_variable(name, initializer=values.astype(np.float32))


def saved(tf, session, folder):
    session.run(tf.global_variables_initializer())
    return tf.train.Saver().save(session, str(folder / "model.ckpt"), write_meta_graph=False)


def assert_same_output(module, x, expected):
    """`x` and `expected` have their channels last."""
    got = module.eval()(torch.from_numpy(x).movedim(-1, 1)).movedim(1, -1)
    assert_close(got.detach(), expected)


class Model(nn.Module):
    """Every kernel is square, so that only the values can tell a wrong layout."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 3, 3, padding=1)
        self.bn = nn.BatchNorm2d(3, eps=1e-3)
        self.up = nn.ConvTranspose2d(3, 3, 3, stride=2)
        self.head = nn.ModuleDict({"dense": nn.Linear(48, 48)})

    def forward(self, x):
        x = self.up(self.bn(self.conv(x)).relu())[..., :-1, :-1]
        return self.head.dense(x.permute(0, 2, 3, 1).flatten(1))


def tf_model(tf, x):
    x = tf.nn.conv2d(x, variable(tf, "conv/kernel", 3, 3, 3, 3), 1, "SAME")
    x += variable(tf, "conv/bias", 3)
    names = ("moving_mean", "moving_variance", "beta", "gamma")
    x = tf.nn.batch_normalization(
        x, *(variable(tf, f"bn/{n}", 3, positive=True) for n in names), 1e-3
    )
    kernel = variable(tf, "up/weights", 3, 3, 3, 3)
    x = tf.nn.conv2d_transpose(tf.nn.relu(x), kernel, [5, 4, 4, 3], 2, "SAME")
    x = tf.reshape(x + variable(tf, "up/biases", 3), [5, 48])
    return x @ variable(tf, "head/dense/W", 48, 48) + variable(tf, "head/dense/b", 48)


def test_a_model_gives_tensorflows_outputs(tmp_path, command):
    x = randn(5, 2, 2, 3)
    with graph() as (tf, session):
        output = tf_model(tf, x)
        tf.train.AdamOptimizer().minimize(output, tf.train.create_global_step())
        prefix = saved(tf, session, tmp_path)
        expected = session.run(output)
    for name in ("m.npz", "m.safetensors"):
        command("convert", prefix, tmp_path / name)
    for path in (tmp_path, tmp_path / "m.npz", tmp_path / "m.safetensors"):
        report = tfutil.restore(module := Model(), path)
        assert_same_output(module, x, expected)
        assert (report.missing, report.unused) == ([], [])
        assert report.sources["bn.running_var"] == "bn/moving_variance"
        assert {"global_step", "beta1_power", "up/weights/Adam_1"} <= set(report.ignored)
    net = tfutil.Network("N", Model, input_shapes=[[None, 3, 2, 2]])
    tfutil.restore(net, prefix)
    assert_same_output(net.module, x, expected)


def _transposed(tf, x, w):
    field = [size + k - 1 for size, k in zip(x.shape[1:-1], w.shape[:-2], strict=True)]
    return tensorflow().nn.conv_transpose(x, w, [2, *map(int, [*field, w.shape[-2]])], 1, "VALID")


def _convolved(tf, x, w):
    return tf.nn.convolution(x, w, "VALID")


def _depthwise(tf, x, w):
    return tf.nn.depthwise_conv2d(x, w, [1] * 4, "VALID")


def _grouped(tf, x, w):
    halves = zip(tf.split(x, 2, -1), tf.split(w, 2, -1), strict=True)
    return tf.concat([_convolved(tf, *half) for half in halves], -1)


@pytest.mark.parametrize(
    ("layer", "name", "shape", "apply"),
    [
        (nn.Conv1d(4, 4, 4, bias=False), "kernel", (4, 4, 4), _convolved),
        (nn.Conv2d(4, 5, (2, 3), bias=False), "W", (2, 3, 4, 5), _convolved),
        (nn.Conv3d(4, 4, 4, bias=False), "kernel", (4, 4, 4, 4, 4), _convolved),
        (nn.Conv2d(4, 6, 2, groups=2, bias=False), "kernel", (2, 2, 2, 6), _grouped),
        (nn.Conv2d(4, 4, 3, groups=4, bias=False), "depthwise_weights", (3, 3, 4, 1), _depthwise),
        (nn.Conv2d(4, 16, 4, groups=4, bias=False), "depthwise_kernel", (4, 4, 4, 4), _depthwise),
        (nn.ConvTranspose1d(4, 4, 4, bias=False), "kernel", (4, 4, 4), _transposed),
        (nn.ConvTranspose2d(4, 5, (2, 3), bias=False), "kernel", (2, 3, 5, 4), _transposed),
        (nn.ConvTranspose3d(4, 4, 2, bias=False), "kernel", (2, 2, 2, 4, 4), _transposed),
    ],
)
def test_convolution_layouts(tmp_path, layer, name, shape, apply):
    x = randn(2, *[5] * (len(shape) - 2), 4)
    with graph() as (tf, session):
        output = apply(tf, tf.constant(x), variable(tf, f"0/{name}", *shape))
        tfutil.restore(module := nn.Sequential(layer), saved(tf, session, tmp_path))
        assert_same_output(module, x, session.run(output))


W, B = randn(3, 3), randn(3, seed=1)
STATISTICS = {"mean/EMA": "running_mean", "variance/EMA": "running_var"}


@pytest.mark.parametrize(
    ("layer", "names"),
    [
        (nn.BatchNorm1d(3), {"gamma": "weight", "beta": "bias", **STATISTICS}),
        (nn.InstanceNorm2d(3, affine=True), {"scale": "weight", "offset": "bias"}),
        (nn.LayerNorm(3), {"gamma": "weight", "beta": "bias"}),
        (nn.GroupNorm(1, 3), {"gamma": "weight", "beta": "bias"}),
        (nn.RMSNorm(3), {"scale": "weight"}),
        (nn.PReLU(3), {"alpha": "weight"}),
        (nn.Embedding(3, 3), {"embeddings": "weight"}),
        (nn.Embedding(3, 3), {"": "weight"}),
    ],
)
def test_layers_that_keep_their_layout(stored, layer, names):
    values = {k: randn(*layer.weight.shape, seed=i) for i, k in enumerate(names)}
    path = stored({f"Layer/{k}".rstrip("/"): v for k, v in values.items()})
    tfutil.restore(nn.ModuleDict({"Layer": layer}), path)
    for name, attribute in names.items():
        np.testing.assert_array_equal(getattr(layer, attribute).detach(), values[name])


def dense():
    return nn.ModuleDict({"fc": nn.Linear(3, 3)})


def assert_dense(module, weight=W.T, bias=B):
    np.testing.assert_array_equal(module.fc.weight.detach(), weight)
    np.testing.assert_array_equal(module.fc.bias.detach(), bias)


@pytest.mark.parametrize(
    "mapping",
    [
        {"G/dense_1": "fc", "D": None},
        {"G/": "", "G/dense_1/": "fc/", "D/w": None},
        {"G/dense_1/kernel:0": "fc.weight", "G/dense_1/bias": "fc.bias", "D": None},
        [(r"^G/", ""), (r"dense_\d", "fc"), ("^D/", None)],
        lambda name: name.replace("G/dense_1", "fc") if name[0] == "G" else None,
    ],
)
def test_mappings(stored, mapping):
    path = stored({"G/dense_1/kernel": W, "G/dense_1/bias": B, "D/w": W})
    report = tfutil.restore(module := dense(), path, mapping=mapping)
    assert_dense(module)
    assert (report.unused, report.ignored) == ([], ["D/w"])


@pytest.mark.parametrize(
    ("values", "options", "problem"),
    [
        ({"fc/kernel": W.reshape(9)}, {}, r"fc/kernel \(for fc.weight\) is \[9\] in"),
        (
            {"fc/kernel": W[None, None]},
            {"strict": False},
            r"is \[1, 1, 3, 3\] in .* takes \[3, 3\]",
        ),
        ({"fc/kernel": W.astype(np.complex64)}, {}, "complex64, which float32 cannot hold"),
        ({"fc/kernel": W.astype(float) * 1e300}, {}, "beyond the range of float32"),
        ({"fc1/kernel": W}, {}, r"fc.weight \(nearest: fc1/kernel\).*fc1/kernel \(nearest: fc.w"),
        ({"fc/kernel": W, "extra": B}, {}, "only in .*m: extra"),
        ({"fc/kernel": W, "fc/W": W}, {}, "2 stored variables could fill fc.weight"),
        ({"fc/kernel": W}, {"mapping": {"fc": "x"}, "strict": False}, "only in ModuleDict"),
        ({"w": W}, {"mapping": {"fc.weight": "w"}}, "Swap its keys and values"),
        ({"w": W}, {"mapping": [("(", "")]}, r"no \(pattern, replacement\) rule"),
        ({"w": W}, {"mapping": ("ab", "cd")}, r"no \(pattern, replacement\) rule"),
        ({"w": W}, {"mapping": lambda name: 1}, "a name or None"),
        ({"w": W}, {"mapping": "w"}, "must be a dict"),
        ({"fc/kernel": W}, {"ema": True}, "no moving averages"),
        ({"fc/kernel": W}, {"network": "G"}, "outer scopes are fc"),
        ({"fc/kernel": W}, {"layout": "tf"}, "layout must be"),
        ({"weight": W}, {"mapping": {"weight": "fc.weight"}}, "whether or not it is transposed"),
        ({"fc/kernel": W}, {"optimizer": "adam"}, "not str"),
    ],
)
def test_nothing_changes_unless_all_fits(stored, values, options, problem):
    module = dense()
    before = tfutil.run(module.state_dict())
    with pytest.raises(tfutil.Error, match=problem):
        tfutil.restore(module, stored({"fc/bias": B, **values}), **options)
    assert_dense(module, before["fc.weight"], before["fc.bias"])


def test_a_failed_checksum_changes_nothing(stored, tmp_path):
    path, module = stored({"fc/kernel": W, "fc/bias": B}), dense()
    before, data = tfutil.run(module.state_dict()), tmp_path / "m.data-00000-of-00001"
    data.write_bytes(data.read_bytes()[:-4] + bytes(4))
    with pytest.raises(tfutil.Error, match="checksum"):
        tfutil.restore(module, path)
    assert_dense(module, before["fc.weight"], before["fc.bias"])


def test_leftovers_without_strict(stored):
    path = stored({"fc/kernel": W, "fc/bais": B, "zzz": B})
    with pytest.warns(tfutil.NetworkWarning, match="no value for 1 variable"):
        report = tfutil.restore(dense(), path, strict=False)
    assert (report.copied, report.missing) == (["fc.weight"], ["fc.bias"])
    assert (report.unused, report.nearest("fc.bias")) == (["fc/bais", "zzz"], "fc/bais")


def test_a_kernel_is_nearest_to_a_weight():
    stored = ["sep/bias", "sep/pointwise_kernel"]
    report = tfutil.RestoreReport(copied=[], missing=["sep.1.weight", "sep.1.bias"], unused=stored)
    assert list(map(report.nearest, stored)) == ["sep.1.bias", "sep.1.weight"]
    assert report.nearest("sep.1.weight") == "sep/pointwise_kernel"


def test_a_hint_fits_in_shape_and_role():
    layers = {
        "dense_table": nn.Embedding(3, 3),
        "dense_norm": nn.LayerNorm(3),
        "out": nn.Linear(3, 2),
    }
    values = {"dense/kernel": W, "dense/bias": B, "words/embeddings": W, "ln/beta": B}
    values |= {"out_/kernel": W[:2], "logits/w1": W[:, :2], "fc/bias": B[:2]}
    with pytest.raises(tfutil.Error, match=r"torchtfutil\.propose_mapping\(module, path\)"):
        tfutil.restore(module := nn.ModuleDict(layers), values)
    with pytest.warns(tfutil.NetworkWarning):
        report = tfutil.restore(module, values, mapping={"fc": "out"}, strict=False)
    assert {name: report.nearest(name) for name in report.missing} == {
        "dense_table.weight": "words/embeddings",
        "dense_norm.weight": None,
        "dense_norm.bias": "ln/beta",
        "out.weight": "logits/w1",
    }
    assert report.nearest("dense/kernel") is None


def test_torchs_own_names_keep_torchs_layout(stored):
    tfutil.restore(module := dense(), stored({"fc.weight": W, "fc.bias": B}))
    assert_dense(module, W)
    tfutil.restore(module, stored({"fc.weight": W, "fc.bias": B}), layout="tensorflow")
    assert_dense(module)
    tfutil.restore(module, stored({"fc/weight": W * 2, "fc/bias": B}))
    assert_dense(module, W.T * 2)
    for weight in (W[:2], W[:2].T):
        tfutil.restore(layer := nn.Linear(3, 2, bias=False), stored({"weight": weight}))
        np.testing.assert_array_equal(layer.weight.detach(), W[:2])


def test_kernels_behind_a_parametrization(stored):
    module = dense()
    nn.utils.parametrize.register_parametrization(module.fc, "weight", nn.Identity())
    tfutil.restore(module, stored({"fc/kernel": W, "fc/bias": B}))
    assert_dense(module)
    tfutil.restore(module, stored({"fc.weight": W, "fc.bias": B}))
    assert_dense(module, W)


def test_a_lone_layer_under_its_networks_name(stored):
    net = tfutil.Network("N", nn.Linear(3, 3), input_shapes=[[None, 3]])
    path = stored({"N/weight": W, "N/bias": B})
    with pytest.raises(tfutil.Error, match="whether or not it is transposed"):
        tfutil.restore(net, path)
    tfutil.restore(net, path, layout="torch")
    np.testing.assert_array_equal(net.get_var("weight"), W)


def test_layers_that_cannot_be_filled(stored):
    with pytest.raises(tfutil.Error, match="TensorFlow arranges a RNNCell in another way"):
        path = stored({"a": W, "b": W})
        tfutil.restore(nn.RNNCell(3, 3, False), path, mapping={"a": "weight_ih", "b": "weight_hh"})
    with pytest.raises(tfutil.Error, match="Call a lazy module once"):
        tfutil.restore(nn.LazyLinear(3), path)
    with pytest.raises(tfutil.Error, match="scale=False"):
        tfutil.restore(nn.LayerNorm(3), stored({"beta": B}))


@pytest.mark.parametrize("scope", ["", "train"])
def test_moving_averages(tmp_path, scope):
    with graph() as (tf, session):
        kernel = tf.get_variable("fc/kernel", initializer=W)
        tf.get_variable("fc/bias", initializer=B)
        with tf.variable_scope(scope):
            update = tf.train.ExponentialMovingAverage(0.5).apply([kernel])
        session.run(tf.global_variables_initializer())
        session.run(kernel.assign(3 * W))
        session.run(update)
        prefix = tf.train.Saver().save(session, str(tmp_path / "m"), write_meta_graph=False)
    tfutil.restore(module := dense(), prefix)
    assert_dense(module, 3 * W.T)
    report = tfutil.restore(module, prefix, ema=True)
    np.testing.assert_allclose(module.fc.weight.detach(), 2 * W.T, 1e-6)
    assert (report.ignored, report.sources["fc.bias"]) == (["fc/kernel"], "fc/bias")


def test_averages_without_their_variables(stored):
    path = stored({"d/kernel/EMA": W, "d/bias/EMA": B})
    tfutil.restore(module := dense(), path, ema="EMA", mapping={"d": "fc"})
    assert_dense(module)


@pytest.mark.parametrize(("attribute", "name"), [("fc", "other"), ("other", "fc")])
def test_object_checkpoints_by_path_or_variable_name(tmp_path, attribute, name):
    tf = tensorflow()
    layer = tf.train.Checkpoint(
        kernel=tf.Variable(W, name=f"{name}/kernel"), bias=tf.Variable(B, name=f"{name}/bias")
    )
    tf.train.Checkpoint(**{attribute: layer}).save(str(tmp_path / "c"))
    tfutil.restore(module := dense(), tmp_path)
    assert_dense(module)


def test_a_legacy_network_by_local_or_global_names(stored, styled):
    scoped = {name: styled.vars[local] for name, local in styled.var_global_to_local.items()}
    both = {
        f"{scope}/{k}": v * factor
        for scope, factor in (("G", 2), ("Gs", 1))
        for k, v in styled.vars.items()
    }
    for values, options in ((styled.vars, {}), (scoped, {}), (both, {"network": "Gs"})):
        path, original = stored(values), styled.clone()
        styled.reset_vars()
        tfutil.restore(styled, path, **options)
        assert_same_variables(styled, original)


def test_a_pickle_into_torch_layers(critic):
    name, weight = next((k, v) for k, v in critic.vars.items() if v.ndim == 2)
    layer = nn.Linear(*weight.shape, bias=False)
    tfutil.restore(layer, FIXTURES / "critic.pkl", mapping={name: "weight"}.get)
    assert torch.equal(layer.weight, weight.T)


X = randn(8, 3, seed=2)


def step(module, optimizer):
    loss = module.fc(torch.from_numpy(X)).tanh().square().sum()
    optimizer.register_gradients(loss, [module.fc.bias, module.fc.weight])
    optimizer.apply_updates()


@pytest.mark.parametrize("when", ["before", "after", "through a state"])
@pytest.mark.parametrize(
    ("rule", "settings", "steps", "scope"),
    [
        ("AdamOptimizer", {}, 3, ""),
        ("AdamOptimizer", {}, 0, "train"),
        ("AdamOptimizer", {"beta1": 0.0, "beta2": 0.99}, 2, ""),
        ("MomentumOptimizer", {"momentum": 0.9}, 3, ""),
    ],
)
def test_training_goes_on_as_in_tensorflow(tmp_path, rule, settings, steps, scope, when):
    with graph() as (tf, session):
        kernel, bias = variable(tf, "fc/kernel", 3, 3), variable(tf, "fc/bias", 3)
        loss = tf.reduce_sum(tf.tanh(tf.matmul(X, kernel) + bias) ** 2)
        with tf.variable_scope(scope):
            train = getattr(tf.train, rule)(0.05, **settings).minimize(loss)
        session.run(tf.global_variables_initializer())
        for _ in range(steps):
            session.run(train)
        prefix = tf.train.Saver().save(session, str(tmp_path / "m"), write_meta_graph=False)
        for _ in range(2):
            session.run(train)
        expected = session.run(kernel)
    module, optimizer = dense(), tfutil.Optimizer("Train", rule, 0.05, **settings)
    if when != "before":
        step(module, optimizer)
    assert tfutil.restore(module, prefix, optimizer=optimizer).ignored == []
    if when == "through a state":
        state, optimizer = optimizer.state_dict(), tfutil.Optimizer("Train", rule, 0.05, **settings)
        optimizer.load_state_dict(state)
    for _ in range(2):
        step(module, optimizer)
    assert_close(module.fc.weight.detach(), expected.T)


def test_slots_of_an_object_checkpoint(tmp_path):
    tf = tensorflow()
    layer = tf.train.Checkpoint(kernel=tf.Variable(W), bias=tf.Variable(B))
    theirs = tf.compat.v1.train.AdamOptimizer(0.05)

    def tf_step():
        theirs.minimize(
            lambda: tf.reduce_sum(tf.tanh(tf.matmul(X, layer.kernel) + layer.bias) ** 2)
        )

    tf_step()
    tf.train.Checkpoint(fc=layer, opt=theirs).save(str(tmp_path / "c"))
    tf_step()
    tfutil.restore(
        module := dense(), tmp_path, optimizer=(ours := tfutil.Optimizer("T", learning_rate=0.05))
    )
    step(module, ours)
    assert_close(module.fc.weight.detach(), layer.kernel.numpy().T)


def test_keras_counts_steps_and_scales_its_momentum(stored):
    values = {"fc/kernel": W, "fc/bias": B, "opt/iter": 3}
    values |= {f"fc/kernel/.OPTIMIZER_SLOT/opt/{slot}": W for slot in ("m", "v", "momentum")}
    path = stored({f"{name}/.ATTRIBUTES/VARIABLE_VALUE": value for name, value in values.items()})
    tfutil.restore(dense(), path, optimizer=(optimizer := tfutil.Optimizer()))
    assert optimizer.state_dict()["slots"][0]["beta1_power"] == pytest.approx(0.729)
    with pytest.raises(tfutil.Error, match="Keras's SGD"):
        tfutil.restore(
            dense(), path, optimizer=tfutil.Optimizer("T", "MomentumOptimizer", momentum=0.9)
        )


def test_slots_that_are_unclear_or_absent(stored):
    values = {"fc/kernel": W, "fc/bias": B}
    module, optimizer = dense(), tfutil.Optimizer()
    with pytest.raises(tfutil.Error, match="has no Adam slots"):
        tfutil.restore(module, stored(values), optimizer=optimizer)
    values |= {"fc/kernel/Adam": W, "fc/kernel/Adam_1": W**2, "beta2_power": 0.99}
    with pytest.raises(tfutil.Error, match=r"needs its beta1_power, .* has none"):
        tfutil.restore(module, stored(values), optimizer=optimizer)
    path = stored({**values, "beta1_power": 0.95, "beta1_power_1": 0.81})
    with pytest.raises(tfutil.Error, match=r"several .*; map all but one to None"):
        tfutil.restore(module, path, optimizer=optimizer)
    with pytest.raises(tfutil.Error, match=r"no power of 0\.9"):
        tfutil.restore(module, path, optimizer=optimizer, mapping={"beta1_power_1": None})
    assert not np.array_equal(module.fc.bias.detach(), B)
    tfutil.restore(module, path, optimizer=optimizer, mapping={"beta1_power": None})
    with pytest.raises(tfutil.Error, match="belong to other variables"):
        step(dense(), optimizer)
    with pytest.warns(tfutil.NetworkWarning, match="no slots for 1 variable"):
        step(module, optimizer)
    assert optimizer.state_dict()["slots"][0]["beta1_power"] == pytest.approx(0.81)


@pytest.mark.parametrize(("size", "kernel", "stride"), [(6, 3, 2), (7, 4, 2), (7, 5, 3), (5, 2, 1)])
def test_the_documented_ways_to_same_padding(stored, size, kernel, stride):
    tf, x, w = tensorflow(), randn(1, size, size, 2), randn(kernel, kernel, 2, 2)
    total = max((-(-size // stride) - 1) * stride + kernel - size, 0)
    padding = nn.ZeroPad2d((total // 2, total - total // 2) * 2)
    down = nn.Sequential(padding, nn.Conv2d(2, 2, kernel, stride, bias=False))
    tfutil.restore(down, stored({"1/kernel": w}))
    assert_same_output(down, x, tf.nn.conv2d(x, w, stride, "SAME"))
    start = (kernel - stride) // 2
    crop = nn.ZeroPad2d((-start, start + stride - kernel) * 2)
    up = nn.Sequential(nn.ConvTranspose2d(2, 2, kernel, stride, bias=False), crop)
    tfutil.restore(up, stored({"0/kernel": w}))
    shape = [1, size * stride, size * stride, 2]
    assert_same_output(up, x, tf.nn.conv2d_transpose(x, w, shape, stride, "SAME"))
