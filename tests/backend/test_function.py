import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import assert_close, randn
from torch_networks import Classifier

import torchtfutil as tfutil
from torchtfutil import backend as K

X, Y = K.TensorSpec([None, 3], name="x"), K.TensorSpec([None], "int64", "y")


def test_inputs_go_by_position_name_or_shape():
    x, y, extra = randn(4, 3), np.arange(4), np.zeros([2, 2])
    expected = x.sum(1) + y
    f = K.Function([X, Y], lambda y, x: x.sum(1) + y)
    for result in (f(x, y), f(y=y, x=x), f(y, x=x), f(extra, x, extra, y), f(y, x.tolist())):
        assert_close(result, expected)
        assert result.dtype == np.float32
    assert_close(K.Function({"a": X, "b": Y}, lambda u, v: u.sum(1) + v)(b=y, a=x), expected)
    assert (
        K.Function([X, K.TensorSpec([None, 3])], [torch.sub])(x, 2 * x)[0].tolist() == (-x).tolist()
    )
    strict = K.Function([X, Y], lambda x: x, strict=True)
    for call, message in (
        (lambda: strict(extra, x, y), r"shapes \[2, 2\], \[4, 3\], \[4\]"),
        (lambda: strict(y, x), "cannot be matched"),
        (lambda: f(x), r"matched to x \[None, 3\], y \[None\]"),
        (lambda: f(x=y, y=y), r"Input x must have shape \[None, 3\], but has \[4\]"),
        (lambda: f(x=x, z=y), "no input 'z'"),
        (lambda: K.Function([X, Y], lambda x, z: x), "needs z"),
        (lambda: K.Function(X, tfutil.get_variable("v", [1]) * 2), "computed tensor"),
        (lambda: K.Function(X, torch.neg, batch_size=0), "batch_size"),
        (lambda: K.Function(X, torch.neg, batch_vars=[Y]), "batch_vars has y"),
    ):
        with pytest.raises(tfutil.Error, match=message):
            call()


def test_defaults_fill_inputs_further_names_and_variables():
    gain, shift = tfutil.get_variable("gain", initializer=1.0), K.TensorSpec([], name="shift")
    defaults = {shift: 1, "power": 2, gain: 10}
    f = K.Function([X, shift], lambda x, shift, power: gain * x**power + shift, defaults=defaults)
    x = np.full([1, 3], 3)
    assert [each[0, 0] for each in (f(x), f(x, 5), f(x, power=1), f(x, gain=0))] == [91, 95, 31, 1]
    assert gain == 1


def test_updates_follow_the_outputs_in_each_minibatch():
    total, before, calls = *(tfutil.get_variable(k, initializer=0.0) for k in "ab"), []

    def count(y):
        calls.append(len(y))
        return y.sum()

    updates = [(total, lambda y: total + y.sum()), (before, total), count]
    f = K.Function(Y, [total, count], updates, batch_size=2)
    seen, sums = f(np.arange(1, 6))
    assert (seen.tolist(), sums.tolist(), calls) == ([0, 3, 10], [3, 7, 5], [2, 2, 1])
    assert (total.item(), before.item()) == (15, 10)


@given(rows=st.integers(0, 12), batch_size=st.integers(1, 6))
def test_minibatches_join_along_the_axis_that_follows_them(rows, batch_size):
    x, table = randn(rows, 3), randn(7, 3, seed=1)

    def outputs(x, table):
        return {"rows": x @ table.T, "columns": table @ x.T, "op": None}

    inputs = [X, K.TensorSpec([7, 3], name="table")]
    result = K.Function(inputs, outputs, batch_size=batch_size, batch_vars=[X])(x, table)
    assert_close(result["rows"], x @ table.T)
    assert_close(result["columns"], table @ x.T)
    assert result["op"] is None


def test_uneven_rows_and_progress(capsys):
    f = K.Function([X, Y], lambda x: x.mul_(0), batch_size=2)
    with pytest.raises(tfutil.Error, match="x has 4, y has 3"):
        f(randn(4, 3), np.arange(3))
    x = randn(5, 3)
    assert not f(x, np.arange(5), show_progress=True).any()
    assert x.all()
    assert "100%" in capsys.readouterr().out


def test_training_mode_lasts_for_the_call():
    net = tfutil.Network("C", Classifier, input_shapes=[[None, 3]])
    for training, batches in ((False, 0), (True, 2)):
        output, mode = K.Function(X, [net, K.is_training], training=training, batch_size=2)(
            randn(4, 3)
        )
        assert (output.shape, mode.tolist()) == ((4, 2), [training] * 2)
        assert net.get_var("norm.num_batches_tracked") == batches
    assert not K.is_training()
    dropout = torch.nn.Dropout(1.0)
    assert K.Function(X, dropout, training=False)(randn(1, 3)).all()
    assert not K.Function(X, dropout, training=True)(randn(1, 3)).any()


def test_networks_and_modules_follow_the_flag_from_the_start():
    module = torch.nn.Sequential(torch.nn.BatchNorm1d(3), torch.nn.Dropout(1.0))
    net, x = tfutil.Network("N", module, input_shapes=[[None, 3]]), randn(4, 3)
    for output in (net, module, lambda input: net(input)):
        assert_close(K.Function(X, output)(x), x / np.sqrt(1 + 1e-5))
        assert_close(K.eval(output, {"input": x}), x / np.sqrt(1 + 1e-5))
    assert module[0].num_batches_tracked == 0
    start = K.set_training(True, return_ops=True)
    assert not K.eval(net, {"input": x}, update_before=start).any()


def test_an_update_may_train():
    w = tfutil.get_variable("w", initializer=4.0)
    optimizer = tfutil.Optimizer("T", "tf.train.GradientDescentOptimizer", 0.25)

    def loss(y):
        return (w - y).square().sum()

    def step(y):
        optimizer.register_gradients(loss(y), [w])
        optimizer.apply_updates()

    train = K.Function(Y, loss, [step])
    assert [train([0]) for _ in range(3)] == [16, 4, 1]
