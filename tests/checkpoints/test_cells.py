"""Recurrent layers, against what TensorFlow 1.15 computed: scripts/tf1/make_cell_fixtures.py."""

import numpy as np
import pytest
import torch
from checkpoint_support import assert_identical, tensorflow
from support import FIXTURES, assert_close
from torch import nn

import torchtfutil as tfutil
from torchtfutil.checkpoints.variable_table import tensorflow_variables

with np.load(FIXTURES / "cells.npz") as file:
    RECORDED = dict(file)
X = torch.from_numpy(RECORDED["x"])
TWO_WAY, STACK = {"bidirectional": True}, {"num_layers": 2}
LAYERS = {
    **dict.fromkeys(["basic", "block", "fused", "keras_cudnn_lstm"], (nn.LSTM, {})),
    **dict.fromkeys(["two_way", "keras_lstm"], (nn.LSTM, TWO_WAY)),
    **dict.fromkeys(["keras_gru", "keras_cudnn_gru"], (nn.GRU, {})),
    **dict.fromkeys(["plain", "keras_plain"], (nn.RNN, {})),
    "projected": (nn.LSTM, {**STACK, "proj_size": 2}),
    "two_way_stack": (nn.LSTM, STACK | TWO_WAY),
    "cudnn_lstm": (nn.LSTM, STACK),
    "cudnn_gru": (nn.GRU, STACK),
}
pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


def variables(case):
    return {k.partition("|")[2]: v for k, v in RECORDED.items() if k.startswith(f"{case}|")}


def model(kind, **options):
    return nn.ModuleDict({"mine": kind(3, 4, batch_first=True, **options)})


def outer_scope(values):
    return {next(iter(values)).partition("/")[0]: "mine"}


def assert_as_recorded(layer, case):
    assert_close(layer(X)[0].detach(), RECORDED[case], 1e-5)


@pytest.mark.parametrize("case", LAYERS)
def test_a_layer_gives_tensorflows_outputs_and_goes_back_exactly(tmp_path, case):
    (kind, options), values = LAYERS[case], variables(case)
    report = tfutil.restore(ours := model(kind, **options), values, mapping=outer_scope(values))
    assert_as_recorded(ours.mine, case)
    tfutil.save_checkpoint(ours, tmp_path / "back", like=report)
    assert_identical(tfutil.load_checkpoint_vars(tmp_path / "back"), values)

    table = tensorflow_variables(ours, {name: x.shape for name, x in values.items()})
    assert [each.name for each in table] == report.copied
    by_name = {stored: name for name, stored in report.sources.items()}
    tfutil.restore(again := model(kind, **options), values, mapping=by_name)
    assert_as_recorded(again.mine, case)


@pytest.mark.parametrize("case", LAYERS)
def test_both_biases_of_a_trained_layer_go_back(tmp_path, case):
    (kind, options), values = LAYERS[case], variables(case)
    trained, again, mapping = model(kind, **options), model(kind, **options), outer_scope(values)
    path = tfutil.save_checkpoint(trained, tmp_path / "m.npz", like=values, mapping=mapping)
    tfutil.restore(again, path, mapping=mapping)
    assert_close(again.mine(X)[0].detach(), trained.mine(X)[0].detach(), 1e-5)


@pytest.mark.parametrize(
    ("case", "kind"), [("basic", nn.LSTMCell), ("keras_gru", nn.GRUCell), ("plain", nn.RNNCell)]
)
def test_a_lone_cell_needs_no_mapping(case, kind):
    tfutil.restore(cell := kind(3, 4), variables(case))
    state = None
    for step in X.unbind(1):
        state = cell(step, state)
    last = state[0] if kind is nn.LSTMCell else state
    assert_close(last.detach(), RECORDED[case][:, -1], 1e-5)


def test_a_network_of_cells_by_its_global_names():
    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = nn.LSTM(3, 4, batch_first=True)

        def forward(self, x):
            return self.rnn(x)[0]

    net = tfutil.Network("N", Reader, input_shapes=[[None, 5, 3]])
    tfutil.restore(net, {f"N/{name}": value for name, value in variables("basic").items()})
    assert_close(net.run(X.numpy()), RECORDED["basic"], 1e-5)


@pytest.mark.parametrize("given", [0.3, {"mine": 0.3}, {"mine.l0": 0.3, "mine": 5}])
def test_another_forget_bias(tmp_path, given):
    values = variables("forget")
    options = {"mapping": {"rnn": "mine"}, "forget_bias": given}
    report = tfutil.restore(ours := model(nn.LSTM), values, **options)
    assert_as_recorded(ours.mine, "forget")
    tfutil.save_checkpoint(ours, tmp_path / "back", like=report)
    assert_identical(tfutil.load_checkpoint_vars(tmp_path / "back"), values)


@pytest.mark.parametrize(
    ("case", "given", "problem"),
    [
        ("basic", "1", "must be a number"),
        ("basic", {"min": 0}, "'min' is none.*Did you mean 'mine'"),
        ("keras_cudnn_lstm", 1.0, "leave the option out"),
    ],
)
def test_a_forget_bias_is_never_ignored(case, given, problem):
    values = variables(case)
    with pytest.raises(tfutil.Error, match=problem):
        tfutil.restore(model(nn.LSTM), values, mapping=outer_scope(values), forget_bias=given)


@pytest.mark.parametrize(
    ("case", "kind", "problem"),
    [
        ("gru", nn.GRU, "GRUCell, which applies the reset gate before"),
        ("block_gru", nn.GRU, "GRUCell"),
        ("keras_old_gru", nn.GRU, "reset_after=False"),
        ("peepholes", nn.LSTM, "peepholes"),
        ("layer_norm", nn.LSTM, "layer norms"),
    ],
)
def test_another_function_is_refused(case, kind, problem):
    values = variables(case)
    only_first = dict.fromkeys(values) | {next(iter(values)): "mine.l0.kernel"}
    for options in (
        {},
        *({"mapping": x, "strict": False} for x in (outer_scope(values), only_first)),
    ):
        with pytest.raises(tfutil.Error, match=f"{problem}.*load_graph"):
            tfutil.restore(model(kind), values, **options)


def test_two_stacks_that_meet_at_the_end_are_two_layers():
    values = variables("two_stacks")
    with pytest.raises(tfutil.Error, match="use two one-way layers"):
        tfutil.restore(model(nn.LSTM, **STACK, **TWO_WAY), values, mapping=outer_scope(values))
    ours = nn.ModuleDict({x: nn.LSTM(3, 4, 2, batch_first=True) for x in ("fw", "bw")})
    tfutil.restore(ours, values, network="bidirectional_rnn")
    both = torch.cat([ours.fw(X)[0], ours.bw(X.flip(1))[0].flip(1)], 2)
    assert_close(both.detach(), RECORDED["two_stacks"], 1e-5)


def test_a_checkpoint_of_the_first_keras_may_have_other_gates(stored):
    with pytest.warns(tfutil.NetworkWarning, match="hard_sigmoid"):
        tfutil.restore(nn.GRU(3, 4), stored(variables("keras_gru")))


def test_a_mapping_to_torchs_tensors_is_told_the_name_to_use():
    mapping = {"gru/kernel": "weight_ih_l0", "gru/recurrent_kernel": "weight_hh_l0"}
    with pytest.raises(tfutil.Error, match=r"map it to l0\.kernel.*map it to l0\.recurrent_kernel"):
        tfutil.restore(nn.GRU(3, 4), variables("keras_gru"), mapping=mapping)


def test_a_state_dict_is_copied_as_it_is():
    theirs, ours = (model(nn.LSTM, **STACK, **TWO_WAY) for _ in range(2))
    tfutil.restore(ours, theirs.state_dict())
    assert_identical(tfutil.run(ours.state_dict()), tfutil.run(theirs.state_dict()))


def test_training_goes_on_as_in_tensorflow(tmp_path):
    tf, values = tensorflow().compat.v1, variables("basic")
    with tf.Graph().as_default(), tf.Session() as session:
        kernel, bias = (tf.Variable(value, name=name) for name, value in values.items())
        zeros, peepholes = tf.zeros([2, 4]), dict.fromkeys(["wci", "wcf", "wco"], tf.zeros([4]))
        outputs = tf.raw_ops.BlockLSTM(
            seq_len_max=5,
            x=X.transpose(0, 1).numpy(),
            w=kernel,
            b=bias,
            **{"cs_prev": zeros, "h_prev": zeros, "cell_clip": -1.0, **peepholes},
        )
        train = tf.train.AdamOptimizer(0.05).minimize(tf.reduce_sum(outputs.h**2))
        session.run(tf.global_variables_initializer())
        session.run(train)
        prefix = tf.train.Saver().save(session, str(tmp_path / "m"), write_meta_graph=False)
        session.run(train)
        expected = session.run(outputs.h).transpose(1, 0, 2)
    ours, optimizer = nn.LSTM(3, 4, batch_first=True), tfutil.Optimizer(learning_rate=0.05)
    with pytest.raises(tfutil.Error, match="Freeze bias_hh_l0"):
        tfutil.restore(ours, prefix, optimizer=optimizer)
    ours.bias_hh_l0.requires_grad_(False)
    tfutil.restore(ours, prefix, optimizer=optimizer)
    optimizer.register_gradients(ours(X)[0].square().sum(), ours)
    optimizer.apply_updates()
    assert_close(ours(X)[0].detach(), expected, 1e-5)
