import os
import sys

import numpy as np
import pytest
import torch
from support import finish, randn, start
from tensorboard.compat.proto.config_pb2 import RunMetadata, RunOptions
from torch_networks import Classifier

import torchtfutil as tfutil
from torchtfutil import backend as K
from torchtfutil import towers


def test_variables_are_initialised_once():
    with torch.device("meta"):
        a, b = (tfutil.get_variable(name, [3], initializer=torch.randn) for name in "ab")
    K.initialize_all_variables([a, "not a variable"])
    with pytest.raises(tfutil.Error, match="initialize_all_variables"):
        K.get_value(b)
    first = K.get_value(a)
    K.initialize_all_variables()
    K.initialize_all_variables(a)
    assert K.get_value([a, b])[0].tolist() == first.tolist()


def test_set_value_casts_and_gives_ops():
    count = tfutil.get_variable("count", initializer=[0, 0], trainable=False)
    source = tfutil.get_variable("source", initializer=[1.0, 2.0])
    assert K.set_value(count, np.array([1.9, -1.9])) is count
    op = K.set_value(count, source, return_ops=True)
    K.set_value(source, [5, 6])
    assert K.get_value(count).tolist() == [1, -1]
    assert tfutil.run(op).tolist() == count.tolist() == [5, 6]
    with pytest.raises(tfutil.Error, match=r"x \(SetValue\) has shape \[3\]"):
        K.set_value(count, [1, 2, 3])
    with pytest.raises(tfutil.Error, match="x must be a variable"):
        K.set_value(source * 2, [1, 2])


def test_the_training_flag_belongs_to_the_session_and_networks_follow_it():
    net, other = tfutil.Network("C", Classifier, input_shapes=[[None, 3]]), tfutil.create_session()
    op = K.set_training(True, return_ops=True)
    assert K.is_training() is False
    K.set_training(False)
    net(randn(4, 3))
    assert net.get_var("norm.num_batches_tracked") == 0
    tfutil.run(op)
    net(randn(4, 3))
    assert net.get_var("norm.num_batches_tracked") == 1
    assert (K.eval(K.is_training()), K.is_training(other)) == (True, False)
    with towers.TowerContext("", False):
        assert not K.is_training()


def test_eval_updates_before_and_after():
    a, b = (tfutil.get_variable(name, initializer=v) for name, v in (("a", 1.0), ("b", 2.0)))
    result = K.eval(
        [a, lambda x: x * b, "a:0"],
        {"x": np.array([1.0, 10.0])},
        update_before={a: b, b: a},
        update_after=[(a, lambda x: a + x.sum()), K.set_value(b, 7, return_ops=True)],
    )
    assert isinstance(result, tuple)
    assert (result[0], result[1].tolist(), result[2]) == (2, [1, 10], 2)
    assert K.eval({"a": a, "b": "b"}) == {"a": 13, "b": 7}
    assert (K.eval(lambda: a * 2, {a: 4}), a.item()) == (8, 13)
    spec = K.TensorSpec([2], "float64", "x")
    assert K.eval(lambda x: x, {spec: [1, 2]}).dtype == np.float64


def test_eval_takes_literals_and_names_but_runs_no_code(tmp_path):
    net = tfutil.Network("C", Classifier, input_shapes=[[None, 3]])
    with towers.TowerContext("tower0", True):
        towers.identity(torch.tensor(3.0), "cost")
    literal, cost, bias = K.eval(["{'k': [1, -2.5, None, 'a']}", "tower0/cost:0", "C/head.bias"])
    assert (literal, cost, bias.tolist()) == ({"k": [1, -2.5, None, "a"]}, 3, [7, 7])
    for text in (f"open({str(tmp_path / 'made')!r}, 'w')", "2 * 3", ""):
        with pytest.raises(tfutil.Error, match="runs no code"):
            K.eval(text, update_before={net.vars["head.bias"]: [0, 0]})
    assert (os.listdir(tmp_path), net.get_var("head.bias").tolist()) == ([], [7, 7])


def test_eval_refuses_before_it_changes_anything():
    v = tfutil.get_variable("v", initializer=1.0)
    for x, feeds, message in (
        (v * 2, None, "would be stale"),
        (lambda x: x, None, "needs x"),
        (v, {"y": 1}, "'y', which no callable"),
        (v, {v: 3}, "also fed"),
        (object(), None, "x must hold"),
    ):
        with pytest.raises(tfutil.Error, match=message):
            K.eval(x, feeds, update_before={v: 5})
    assert v == 1


def test_eval_traces_into_run_metadata():
    metadata, options = RunMetadata(), RunOptions(trace_level=RunOptions.FULL_TRACE)
    K.eval(lambda: torch.ones(2).cumsum(0), options=options, run_metadata=metadata)
    assert "aten::cumsum" in [x.node_name for x in metadata.step_stats.dev_stats[0].node_stats]


def test_tied_session_reaches_torch_and_keras():
    script = """
import os
os.environ["KERAS_BACKEND"] = "torch"
import torch, torchtfutil as tfutil
from torchtfutil import backend

with tfutil.create_session({"device": "meta"}):
    backend.tied_session()
first = torch.ones(1).device
torch.set_default_device(None)
import keras
second = keras.ops.ones([1]).device
with tfutil.create_session({"device": "cpu"}):
    backend.tied_session()
print("devices:", first, second, keras.ops.ones([1]).device)
layer = keras.layers.Dense(1, use_bias=False)
layer.build([None, 2])
backend.set_value(layer.kernel, [[2], [3]])
assert layer(torch.ones(1, 2)).item() == backend.get_value(layer.kernel).sum() == 5
"""
    assert "devices: meta meta cpu" in finish(start([sys.executable, "-c", script]))
