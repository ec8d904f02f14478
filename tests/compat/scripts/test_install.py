"""`compat.install`, as a notebook uses it."""

import copy
import gzip
import importlib
import io
import pickle
import sys
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
from support import (
    FIXTURES,
    assert_close,
    assert_same_variables,
    finish,
    legacy_pickle,
    op_source,
    randn,
    start,
)

import torchtfutil


@pytest.fixture
def tf():
    torchtfutil.compat.install()
    import tensorflow

    return tensorflow


@pytest.fixture
def tflib(tf):
    import dnnlib.tflib

    return dnnlib.tflib


@pytest.fixture
def net(tf):
    return pickle.loads((FIXTURES / "styled.pkl").read_bytes())


def test_nothing_is_aliased_until_asked_and_sessions_follow_tensorflow():
    text = """
import sys, numpy as np, torchtfutil
assert not [m for m in sys.modules if m.startswith(("tensorflow", "dnnlib", "tfutil"))]
assert "torchtfutil.compat.scripts" not in sys.modules and not hasattr(np, "int")
torchtfutil.compat.install()
import tensorflow.compat.v1 as tf, dnnlib.tflib.tfutil as tfutil
assert tf.get_default_session() is None
config = tf.ConfigProto(allow_soft_placement=True)
config.gpu_options.allow_growth = True
with tf.Graph().as_default(), tf.Session(config=config) as inner, tf.device("/gpu:0"):
    assert tf.get_default_session() is inner
session = tf.InteractiveSession()
np.random.seed(0)
tfutil.init_tf()  # there is a session, so it draws no seed
assert tf.get_default_session() is session
assert np.random.rand() == np.random.RandomState(0).rand()
torchtfutil.create_summary_writer("logs").add_scalar("a", 1)
"""
    finish(start([sys.executable, "-c", text]))


def test_plain_pickle_gives_our_networks_with_guarded_source(net, styled, tmp_path):
    assert isinstance(net, torchtfutil.Network)
    assert_same_variables(net, styled)
    source = op_source("x", "open('marker', 'w')", x=(1, 3))
    with pytest.raises(torchtfutil.Error, match="open"):
        pickle.load(legacy_pickle(source))
    assert not (tmp_path / "marker").exists()


def test_variables_stand_for_the_live_tensors(net, tf, tflib):
    var = net.components.synthesis.vars["noise0"]
    assert var is net.vars["Painter/noise0"] is net.find_var("Painter/noise0")
    assert (var.name, net.get_var_local_name(var)) == ("Painter/noise0:0", "Painter/noise0")
    assert (var.shape.as_list(), var.shape[2].value) == ([1, 1, 4, 6], 4)
    assert var.get_shape()[2:].as_list() == [4, 6]
    assert isinstance(var, tf.Variable)
    setters = [
        lambda value: tflib.set_vars({var: value}),
        lambda value: net.set_var(var, value),
        lambda value: tflib.run(tf.assign(var, value)),
        lambda value: var.assign(value).eval(),
        var.load,
    ]
    for seed, setter in enumerate(setters):
        setter(value := randn(1, 1, 4, 6, seed=seed))
        for got in (var.eval(), tflib.run([var])[0], net.get_var(var)):
            np.testing.assert_array_equal(got, value)
        assert any(np.array_equal(each, value) for each in net.module.buffers())


def test_assignments_wait_to_be_run_and_expressions_are_computed_anew(net, tf, tflib):
    var, before = net.vars["centre"], net.get_var("centre")
    tf.assign(var, np.ones(4))
    np.testing.assert_array_equal(var.eval(), before)
    doubled = var * 2
    np.testing.assert_array_equal(tflib.run(doubled), before * 2)
    tflib.run(tf.assign(var, doubled))
    np.testing.assert_array_equal(tflib.run(doubled), before * 4)


def test_blending_two_networks(net, tflib):
    other, mixed = net.clone("other"), copy.deepcopy(net)
    other.reset_vars()
    z = randn(2, 5)
    mixed.run(z, None)
    blend = {
        mixed.vars[k]: v * np.float64(0.25) + other.vars[k] * 0.75 for k, v in net.vars.items()
    }
    tflib.set_vars(tflib.run(blend))
    for name in net.vars:
        expected = net.get_var(name) * 0.25 + other.get_var(name) * 0.75
        assert_close(mixed.vars[name].eval(), expected, 1e-6)
    tflib.set_vars({mixed.vars[name]: var for name, var in other.vars.items()})
    runs = [each.run(z, None, randomize_noise=False) for each in (mixed, other)]
    np.testing.assert_array_equal(*runs)


def test_the_graphs_collections(net, tf, tflib):
    assert {v.name for v in tf.global_variables()} == {v.name for v in net.vars.values()}
    assert [v.name for v in tf.trainable_variables("Mapper")] == ["Mapper/Dense/weight:0"]
    layers = net.components.mapping.list_layers()
    assert [v.name for _, _, held in layers for v in held] == ["Mapper/Dense/weight:0"]
    tflib.run(tf.global_variables_initializer())
    assert net.get_var("Painter/Block0/bias").tolist() == [0.25] * 4


def test_a_scripts_network_works_with_the_rest_of_the_library(net, styled, tflib):
    other = net.clone()
    other.reset_vars()
    torchtfutil.save([net, other], "saved")
    for got, expected in zip(torchtfutil.load("saved"), (net, other), strict=True):
        assert_same_variables(got, expected)
    torchtfutil.restore(other, "saved", network=0)
    assert_same_variables(other, styled)
    for each, make in ((net, tflib.Optimizer), (styled, torchtfutil.Optimizer)):
        optimizer = make(learning_rate=0.1)
        loss = each(torch.ones(1, 5), None, randomize_noise=False).square().sum()
        optimizer.register_gradients(loss, each.trainables)
        optimizer.apply_updates()
    assert_same_variables(net, styled)
    assert_same_variables(pickle.loads(pickle.dumps(net)), styled)


def test_building_and_import_handlers(tflib, styled, monkeypatch):
    built = tflib.Network("G", func_name="styled.generator", label_size=2)
    built.copy_vars_from(styled)
    assert built.vars["centre"].eval().tolist() == styled.get_var("centre").tolist()
    handler = tflib.network.import_handler(lambda state: {**state, "name": "renamed"})
    try:
        assert pickle.load(legacy_pickle(op_source("x", x=(1, 3)))).name == "renamed"
    finally:
        torchtfutil.network_import_handlers.remove(handler)


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(0, "0s"), (59.6, "1m 00s"), (7265, "2h 01m 05s"), (3 * 86400 + 7265, "3d 02h 01m")],
)
def test_format_time(seconds, text, tf):
    from dnnlib.util import format_time

    assert format_time(seconds) == text


def test_every_reader_is_restricted_and_libraries_keep_their_own_pickling():
    program = Path(__file__).with_name("notebook_session.py")
    finish(start([sys.executable, program, FIXTURES / "critic.pkl"]))


def _holding_itself():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    "value",
    [Fraction(1, 3), np.zeros(2, "i4,f4"), np.datetime64("2020"), _holding_itself(), dict],
    ids=["class", "structured", "date", "cycle", "type"],
)
@pytest.mark.parametrize("protocol", [0, 5])
def test_the_advice_in_a_refusal_works(value, protocol, tf):
    data = pickle.dumps([value, range], protocol)
    with pytest.raises(torchtfutil.Error, match=r"compat\.install\(trust=True\)"):
        pickle.loads(data)
    torchtfutil.compat.install(trust=True)
    assert repr(pickle.loads(data)) == repr([value, range])
    torchtfutil.compat.install()
    with pytest.raises(torchtfutil.Error):
        pickle.loads(data)


def test_out_of_band_buffers_need_trust(tf):
    buffers = []
    data = pickle.dumps(np.ones(2), 5, buffer_callback=buffers.append)
    with pytest.raises(torchtfutil.Error, match=r"out-of-band.*install\(trust=True\)"):
        pickle.loads(data, buffers=buffers)
    torchtfutil.compat.install(trust=True)
    assert pickle.loads(data, buffers=buffers).tolist() == [1, 1]


def test_trust_opens_what_the_guard_refused_and_keeps_the_source_path(tmp_path):
    (tmp_path / "gains.py").write_text("import io; GAIN = int(io.StringIO('2').read())")
    torchtfutil.compat.install(source_path=tmp_path)
    data = legacy_pickle(op_source("x * gains.GAIN", "import gains", x=(1, 3))).getvalue()
    with pytest.raises(torchtfutil.Error, match=r"compat\.install\(trust=True\)"):
        pickle.loads(data)
    assert torchtfutil.load(io.BytesIO(data), trust=True, source_path=tmp_path).name == "N"
    torchtfutil.compat.install(trust=True)
    for each in (data, gzip.compress(data)):
        assert pickle.loads(each).run([[1, 2, 3]]).tolist() == [[2, 4, 6]]


@pytest.mark.parametrize("protocol", range(6))
def test_plain_data_comes_back_whatever_it_starts_with(protocol, tf):
    for value in ("text" * 5000, 7, None, (), 0.5, b"\x1f\x8b", {"a": [np.float32(1)]}):
        assert pickle.loads(pickle.dumps(value, protocol)) == value


def test_torchtfutils_own_functions_take_a_scripts_variables(net):
    other, var, ones = net.clone(), net.vars["centre"], np.ones(4, np.float32)
    torchtfutil.set_vars({var: ones})
    torchtfutil.set_vars({other.vars["centre"]: var})
    assert_close(torchtfutil.create_session().run({"a": other.vars["centre"] * 2})["a"], 2 * ones)
    var.load(other.vars["centre"] * 3)
    other.set_var("centre", var + 1)
    assert_close(other.get_var("centre"), 4 * ones)


def test_a_moving_average_can_be_called_or_run_in_any_session(net):
    other, name = net.clone(), "Mapper/Dense/weight"
    other.set_var(name, net.get_var(name) + 4)
    update = other.setup_as_moving_average_of(net, beta=0.5)
    torchtfutil.run(update)
    update()
    assert_close(other.get_var(name), net.get_var(name) + 1)


def test_a_transform_may_use_torchs_methods_without_importing_torch(net):
    z, clamp = randn(2, 5), eval("lambda x: x.clamp(0, 1)", {})
    got = net.run(z, None, randomize_noise=False, output_transform={"func": clamp})
    assert_close(got, net.run(z, None, randomize_noise=False).clip(0, 1))


def test_absolute_scopes_hold_in_the_graph_and_in_torch(tf, tflib):
    with tflib.absolute_variable_scope("a"), tflib.absolute_name_scope("b"):
        assert tf.get_variable_scope().name == torchtfutil.get_variable_scope().name == "a"
        assert tf.constant(1, name="c").name == "b/c:0"
        assert torchtfutil.get_variable_scope().name_scope == "b"


@pytest.mark.parametrize("is_in_file", [False, True])
def test_a_keras_on_another_backend_stays_the_real_one(is_in_file, monkeypatch, tmp_path):
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    monkeypatch.setenv("KERAS_BACKEND", "")
    Path("keras.py").write_text("IS_REAL = True")
    sys.path.insert(0, str(tmp_path))
    torchtfutil.compat.install()
    assert importlib.import_module("keras").__name__ == "tensorflow.keras"
    del sys.modules["keras"]
    if is_in_file:
        Path("keras.json").write_text('{"backend": "torch"}')
    else:
        monkeypatch.setenv("KERAS_BACKEND", "torch")
    assert importlib.import_module("keras").IS_REAL


def test_restore_takes_a_scripts_optimizer(net, tflib):
    name = "Mapper/Dense/weight"
    weight, slots = net.get_var(name), {"beta1_power": 0.9**2, "beta2_power": 0.999**2}
    slots |= {f"{name}/Adam": np.ones_like(weight), f"{name}/Adam_1": np.ones_like(weight)}
    np.savez("old.npz", **{each: net.get_var(each) for each in net.vars}, **slots)
    optimizers = tflib.Optimizer(), torchtfutil.Optimizer()
    for each in optimizers:
        torchtfutil.restore(net, "old.npz", optimizer=each, strict=False)
    ours, expected = (each.state_dict()["slots"] for each in optimizers)
    assert expected
    torch.testing.assert_close(ours, expected)
