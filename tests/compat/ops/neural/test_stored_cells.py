"""Recurrent cells under the guard. test_recorded_programs.py compares them with TensorFlow."""

import numpy as np
import pytest
import torch
from program_support import run_program
from support import assert_close, load_source, randn

import torchtfutil as tfutil

OWN_CELL = """
from tensorflow.python.ops import rnn_cell_impl

class Decaying(rnn_cell_impl.RNNCell):
    def __init__(self, size):
        tf.nn.rnn_cell.RNNCell.__init__(self, name='decay')
        self._size = size

    state_size = output_size = property(lambda self: self._size)

    def call(self, x, state):
        state = state * tf.get_variable('rate', []) + x
        return state, state

class Halved(tf.contrib.rnn.BasicRNNCell):
    def call(self, x, state):
        return super().call(x / 2 * self._num_units, state)
"""


def test_stored_source_derives_cells_of_its_own():
    body = """
        cell = tf.nn.rnn_cell.MultiRNNCell([Decaying(1), Halved(1)])
        assert isinstance(cell, tf.nn.rnn_cell.RNNCell)
        return tf.nn.dynamic_rnn(cell, x[:, :, None], dtype=tf.float32)[0][:, :, 0]
    """
    values = {"0/decay/rate": 0.5, "1/halved/kernel": [[2.0], [0.3]], "1/halved/bias": [0.1]}
    variables = [(f"rnn/multi_rnn_cell/cell_{k}", np.float32(v)) for k, v in values.items()]
    x = torch.tensor(randn(2, 3), requires_grad=True)
    total, h, steps = 0, torch.zeros(2), []
    for column in x.T:
        total = total * 0.5 + column
        steps.append(h := torch.tanh(total + 0.3 * h + 0.1))
    got, expected = load_source(body, OWN_CELL, variables)(x), torch.stack(steps, 1)
    assert_close(got, expected)
    assert_close(*(torch.autograd.grad(y.sum(), x)[0] for y in (got, expected)))


@pytest.mark.parametrize(
    "line",
    [
        "tf.layers.Layer.__init__(tf.float32, name='changed')",
        "Decaying.build(tf.nn.rnn_cell.GRUCell, None)",
        "super(Decaying, Decaying).build(tf.nn.relu, None)",
        "tf.nn.rnn_cell.GRUCell.built = True",
        "tf.nn.rnn_cell.GRUCell(1)._home",
        "Decaying.__mro__",
    ],
)
def test_a_base_class_gives_no_hold_on_what_is_shared(line):
    with pytest.raises(tfutil.Error, match=r"cannot take a|tried to (read|change) the attribute"):
        load_source(f"{line}\nreturn x", OWN_CELL)


@pytest.mark.parametrize("is_variational", [False, True])
def test_dropout_spares_the_memory_and_can_keep_its_mask(is_variational):
    def program(tf):
        class Ones(tf.nn.rnn_cell.RNNCell):
            output_size, state_size = 200, tf.nn.rnn_cell.LSTMStateTuple(200, 200)

            def call(self, x, state):
                return x, tf.nn.rnn_cell.LSTMStateTuple(*[tf.ones_like(x)] * 2)

        chances = (0.8, tf.placeholder_with_default(0.5, []), 0.25)
        cell = tf.nn.rnn_cell.DropoutWrapper(Ones(), *chances, is_variational, 200, tf.float32, 1)
        return tf.Session().run(tf.nn.dynamic_rnn(cell, tf.ones([2, 3, 200]), dtype=tf.float32))

    y, (c, h) = run_program(program)
    assert (set(c.flat), set(h.flat), set(y.flat)) == ({1}, {0, 4}, {0, 2.5})
    assert abs((y > 0).mean() - 0.4) < 0.12 and abs((h > 0).mean() - 0.25) < 0.12
    assert (y == y[0, 0]).all() == is_variational
