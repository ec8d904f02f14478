"""Nested outputs, inputs by name, and inputs that are left out."""

import pickle
from typing import NamedTuple

import numpy as np
import pytest
import torch
from graph_support import node, placeholder, text_graph
from support import assert_close, legacy_pickle, op_source, randn
from torch import nn

import torchtfutil as tfutil
from torchtfutil.base.structures import leaves, map_leaves


class State(NamedTuple):
    hidden: torch.Tensor
    cell: torch.Tensor


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 2, num_layers=2, batch_first=True)

    def forward(self, x, steps_first=False):
        y, state = self.lstm(x)
        y = y.transpose(0, 1) if steps_first else y
        return {"steps": y, "mask": None, "state": State(*state), "more": [state[0][-1], None]}


def assert_same_tree(got, expected):
    assert map_leaves(lambda x: x is None, got) == map_leaves(lambda x: x is None, expected)
    for ours, theirs in zip(leaves(got), leaves(expected), strict=True):
        if theirs is not None:
            assert_close(ours, theirs)


@pytest.fixture
def reader():
    return tfutil.Network("R", Reader, input_shapes=[[None, None, 3]])


@pytest.mark.parametrize("minibatch_size", [None, 1, 2, 3])
@pytest.mark.parametrize("steps_first", [False, True])
def test_rows_are_joined_on_their_own_axis(reader, minibatch_size, steps_first):
    x = randn(4, 2, 3)  # as many steps, layers and features as a minibatch has rows
    got = reader.run(x, minibatch_size=minibatch_size, steps_first=steps_first)
    assert type(got["state"]) is State and type(got["steps"]) is np.ndarray
    assert_same_tree(got, reader.module(torch.tensor(x), steps_first))


def test_an_lstm_as_it_is():
    lstm, x = nn.LSTM(3, 4, batch_first=True), torch.tensor(randn(5, 6, 3))
    net = tfutil.Network("L", lstm, input_shapes=[[None, None, 3]])
    assert net.output_shapes == [[None, None, 4], [1, None, 4], [1, None, 4]]
    assert_same_tree(net(x), lstm(x))
    assert_same_tree(net.run(x, minibatch_size=2, num_gpus=2), lstm(x))
    assert net.run(np.zeros([0, 6, 3]))[1][0].shape == (1, 0, 4)


def test_templates_layers_and_gradients(reader, capsys):
    assert reader.output_names == ["steps", "state.hidden", "state.cell", "more.0"]
    reader.print_layers()
    assert "(2, ?, 2)" in capsys.readouterr().out
    x = torch.tensor(randn(2, 5, 3), requires_grad=True)
    expected = reader.module(x)["state"].cell
    assert_close(reader.get_activations(x, layers="state.cell")["state.cell"], expected)
    assert_close(reader(x, return_as_list=True)[2], expected)
    assert_close(*(torch.autograd.grad(y.sum(), x)[0] for y in (reader(x)["state"].cell, expected)))


def test_copies_and_files(reader, tmp_path):
    x = randn(2, 5, 3)
    tfutil.save(reader, tmp_path / "r.safetensors")
    loaded = tfutil.load(tmp_path / "r.safetensors", trust=True)
    for twin in (loaded, reader.clone(), pickle.loads(pickle.dumps(reader))):
        assert_same_tree(twin.run(x), reader.module(torch.tensor(x)))


def split(x):
    y = x @ tfutil.get_variable("weight", [3, 2])
    return {"state": State(y, y.T), "mask": None, "total": y.sum()}


@pytest.mark.parametrize("kind", ["pt2", "onnx"])
def test_exports(kind, tmp_path):
    net, x = tfutil.Network("S", split, input_shapes=[[None, 3]]), torch.tensor(randn(5, 3))
    tfutil.export(net, path := tmp_path / f"s.{kind}")
    y = x @ net.vars["weight"]
    if kind == "pt2":
        got = torch.export.load(path).module()(x)
        assert_same_tree(got, {"state": (y, y.T), "mask": None, "total": y.sum()})
    else:
        session = pytest.importorskip("onnxruntime").InferenceSession(path)
        assert_same_tree(session.run(["total", "state.cell"], {"x": x.numpy()}), [y.sum(), y.T])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: {"total": x.sum()},
        lambda x: {"products": x @ x.T},
        lambda x: {"a": x} if x[0, 0] > 0 else {"b": x},
        lambda x: {"a": x, "b": -x} if x[0, 0] > 0 else {"b": -x, "a": x},
    ],
)
def test_what_cannot_be_joined_is_refused(function):
    net, x = tfutil.Network("N", function, input_shapes=[[None, 2]]), torch.eye(4)[:, :2]
    assert_same_tree(net.run(x), function(x))
    with pytest.raises(tfutil.Error, match="cannot be joined"):
        net.run(x, minibatch_size=2)


def two_inputs(kind, folder, is_used):
    """`z - labels`, or `-z`."""
    if kind == "source":
        source = op_source("z - labels" if is_used else "-z", z=(None, 3), labels=(None, 3))
        return tfutil.load(legacy_pickle(source))
    if kind == "graph":
        inputs = placeholder("in/z", None, 3), placeholder("labels", None, 3)
        y = node("y", "Sub", "in/z", "labels") if is_used else node("y", "Neg", "in/z")
        path = text_graph(folder, *inputs, y)
        return tfutil.load_graph(path, inputs=["in/z", "labels"], outputs=["y"])

    class Difference(nn.Module):
        forward = (lambda _, z, labels: z - labels) if is_used else (lambda _, z, labels: -z)

    return tfutil.Network("N", Difference, input_shapes=[[None, 3]] * 2)


@pytest.mark.parametrize("kind", ["source", "graph", "module"])
def test_inputs_by_name(kind, tmp_path):
    net, z, labels = two_inputs(kind, tmp_path, True), randn(4, 3), randn(4, 3, seed=1)
    assert_close(net.run(labels=labels, z=z, minibatch_size=3), z - labels)
    for call in (net, net.run):
        assert_close(call(z, labels=labels), z - labels)
        assert_close(call({"labels:0": labels, net.input_names[0]: z}), z - labels)
        with pytest.raises(tfutil.Error, match="given twice"):
            call(z, labels, z=z)
        with pytest.raises(tfutil.Error, match="no input 'label'"):
            call({"z": z, "label": labels})


@pytest.mark.parametrize("kind", ["source", "graph", "module"])
def test_only_an_unused_input_may_be_left_out(kind, tmp_path):
    unused, used = (two_inputs(kind, tmp_path, is_used) for is_used in (False, True))
    for method in ("run", "__call__"):
        assert_close(getattr(unused, method)(randn(2, 3)), -randn(2, 3))
        with pytest.raises(tfutil.Error, match="It uses labels"):
            getattr(used, method)(randn(2, 3))


def test_labels_of_width_zero_need_no_none(styled):
    with pytest.raises(tfutil.Error, match="It uses labels_in"):
        styled(randn(2, 5))
    net = tfutil.Network("G", "styled.generator", randomize_noise=False)
    z = torch.tensor(randn(2, 5))
    for got in (net(z), net.run(z), net.run(latents_in=z), net.module(z)):
        assert_close(got, net.run(z, np.zeros([2, 0])))


def test_a_hook_on_the_network_sees_every_kind_of_call(styled):
    z, kwargs = randn(3, 5), {"randomize_noise": False}
    expected = -styled.run(z, None, **kwargs)
    styled.register_forward_hook(lambda _net, _inputs, images: -images)
    for call in (styled, styled.run, styled.get_output_for):
        assert_close(call(z, None, **kwargs), expected)
    assert_close(styled(z, None, return_as_list=True, **kwargs)[0], expected)


def test_a_subclass_has_its_own_forward_in_run():
    class Negated(tfutil.Network):
        def forward(self, x):
            return -super().forward(x)

    x = randn(4, 3)
    assert_close(Negated("N", nn.Dropout, input_shapes=[[None, 3]]).run(x), -x)
