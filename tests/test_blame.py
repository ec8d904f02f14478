"""Only a check of the file or the call blames the user. Any other exception is the library's."""

import pytest
import torch
from graph_support import node, placeholder, text_graph
from support import load_source, randn

import torchtfutil as tfutil
from torchtfutil.base.errors import InternalError
from torchtfutil.checkpoints import dictionaries
from torchtfutil.compat.graphs import function_calls, graph_function
from torchtfutil.compat.ir import shapes
from torchtfutil.compat.trace import tracer
from torchtfutil.network import stored_state

OURS = "TypeError.* bug in torchtfutil"


@pytest.fixture
def path(tmp_path):
    return text_graph(tmp_path, placeholder("x", None, 3), node("y", "Add", "x", "x"))


@pytest.mark.parametrize(
    ("owner", "name"),
    [(function_calls, "inlined"), (graph_function, "find_conditions"), (shapes, "broadcast")],
)
def test_a_sound_graph_is_not_blamed(path, monkeypatch, command, owner, name):
    monkeypatch.setattr(owner, name, None)
    with pytest.raises(InternalError, match=OURS) as caught:
        tfutil.load_graph(path)
    assert "damaged" not in str(caught.value)
    command("convert", path, path.with_suffix(".safetensors"), error="bug in torchtfutil")


@pytest.mark.parametrize(("owner", "name"), [(shapes, "broadcast"), (tracer, "type_for")])
def test_sound_source_is_not_blamed(monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, None)
    with pytest.raises(InternalError, match=OURS):
        load_source("x + x")


@pytest.mark.parametrize(
    "body",
    [
        "[][0]",
        "x + np.ones(2)",
        "np.ones(2) + np.ones(3)",
        "tf.tanh(x, colour=1)",
        "tf.tanh(None)",
        "tf.reshape(x, [-1, 3 / 2])",
        "x + x.shape[5]",
        "x + tf.gather([1.0], 4)",
    ],
)
def test_faulty_source_is_blamed(body):
    with pytest.raises(tfutil.Error, match=r"cannot be built.*line \d"):
        load_source(body)


def test_a_wrong_call_of_torch_is_ours(monkeypatch):
    net = load_source("tf.reverse(x, [1])").use_passes(False)
    monkeypatch.setattr(torch.Tensor, "flip", None)
    with pytest.raises(InternalError, match=OURS):
        net.run(randn(1, 3))


def test_a_command_owns_up_to_what_nothing_caught(path, monkeypatch, command):
    monkeypatch.setattr(tfutil.Network, "list_layers", None)
    command("inspect", path, error="bug in torchtfutil")


def test_an_accident_outside_tracing_is_ours_too(path, monkeypatch, tmp_path):
    tfutil.save_checkpoint_vars({"w": randn(2)}, tmp_path / "values.npz")
    monkeypatch.setattr(stored_state, "import_state", None)
    monkeypatch.setattr(dictionaries, "open_checkpoint", None)
    for opening in (
        lambda: tfutil.load_graph(path),
        lambda: load_source("x"),
        lambda: tfutil.load_checkpoint_vars(tmp_path / "values.npz"),
    ):
        with pytest.raises(InternalError, match=OURS):
            opening()
