"""Summaries inside a stored build function."""

import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image
from support import load_source, read_events

import torchtfutil as tfutil

HEADER = "from dnnlib.tflib.autosummary import autosummary"
BODY = """
    x = autosummary('in', x)
    x = autosummary('large', 10 * x, passthru=x, condition=tf.reduce_sum(x) > 10)
    autosummary('unused', x + 1)
    autosummary('number', 7)
    up, down = lambda: autosummary('up', x * 2), lambda: autosummary('down', -x)
    return tf.cond(tf.reduce_sum(x) > 0, up, down)
"""


@pytest.fixture
def net():
    return load_source(BODY, HEADER)


@pytest.mark.parametrize("how", ["passes", "plain", "autograd", "compiled"])
def test_each_call_records(net, how):
    net.use_passes(how != "plain").compile(how == "compiled", backend="aot_eager")
    net.print_layers()
    assert tfutil.save_summaries(None) == {}
    call = net if how == "autograd" else net.run
    assert call(np.float32([[1, 2, 3]])).tolist() == [[2, 4, 6]]
    assert tfutil.save_summaries(None) == {"in": 2, "unused": 3, "number": 7, "up": 4}
    call(np.float32([[4, 5, 6]]))
    call(np.float32([[-1, -1, -1]]))
    expected = {"in": 2, "large": 50, "unused": 3, "number": 7, "up": 10, "down": 1}
    assert tfutil.save_summaries(None) == expected


def test_exports_and_transforms_leave_them_out(net, tmp_path):
    tfutil.export(net, tmp_path / "net.py")
    assert "summar" not in (tmp_path / "net.py").read_text()
    tfutil.save_summaries(None)
    plain = load_source("autosummary('in', x) * 2", HEADER)
    assert torch.vmap(plain.module)(torch.ones(2, 1, 3)).sum() == 12
    assert tfutil.save_summaries(None) == {}


def test_an_assignment_runs_only_if_the_outputs_depend_on_its_summary():
    body = """
        a, b = (tf.get_variable(name, [], trainable=False) for name in 'ab')
        autosummary('a', tf.assign_add(a, 1.0))
        return autosummary('b', tf.assign_add(b, 1.0), passthru=x)
    """
    net = load_source(body, HEADER, variables=[("a", 0), ("b", 0)])
    net.run(np.ones([1, 3]))
    assert (net.get_var("a"), net.get_var("b"), tfutil.save_summaries(None)) == (0, 1, {"b": 1})


def test_a_summary_that_nothing_needs_does_not_run_its_control_dependencies():
    body = """
        a = tf.get_variable('a', [], trainable=False)
        with tf.control_dependencies([tf.assign_add(a, 1.0), tf.assert_less(x, 0.0)]):
            autosummary('x', x)
        return x * 2
    """
    net = load_source(body, HEADER, variables=[("a", 0)])
    net.run(np.ones([1, 3]))
    assert (net.get_var("a"), tfutil.save_summaries(None)) == (0, {"x": 1})


def test_first_calls_from_several_threads(net):
    def call(value):
        return net.get_activations(np.full([1, 3], value), layers="x")["x"].sum().item()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(call, range(8))) == [3 * value for value in range(8)]


def test_a_strangers_names_are_harmless():
    load_source("autosummary('\\\\x1b[2J\\\\ud800\\\\n' + 'a' * 10**5, x)", HEADER).run(
        np.ones([1, 3])
    )
    (name,) = tfutil.save_summaries(None)
    assert name.isprintable() and len(name) < 300


def test_tensorflows_own_summaries(tmp_path, monkeypatch):
    body = """
        tf.summary.scalar('total', tf.reduce_sum(x))
        tf.summary.histogram('values', x)
        rows = tf.tile(x[:, None, None], [1, 1, 2, 2])
        tf.summary.image('first', rows)
        tf.summary.image('last', tf.transpose(rows, [0, 2, 3, 1]) - 2)
        if kwargs.get('odd'):
            tf.summary.text('words', 'text')
            tf.summary.scalar('many', x)
        return x
    """
    net, writer = load_source(body), tfutil.create_summary_writer(tmp_path)
    net.run([[0, 1, 4]])
    tfutil.save_summaries(writer, 0)
    events = read_events(tmp_path)
    assert events.Scalars("N/total")[0].value == 5
    histogram = events.Histograms("N/values")[0].histogram_value
    assert (histogram.max, histogram.sum_squares, sum(histogram.bucket)) == (4, 17, 3)
    for name, row in (("first", [0, 63, 255]), ("last", [1, 64, 255])):
        png = events.Images(f"N/{name}/image/0")[0].encoded_image_string
        assert np.array(Image.open(io.BytesIO(png)).convert("L")).tolist() == [row * 2] * 2

    net.run([[0, 1, 4]], odd=True)
    monkeypatch.setattr(tfutil.limits, "source_bytes", 12)
    net.run([[0, 1, 4]], odd=True)
    with pytest.warns(tfutil.NetworkWarning, match="was not written") as caught:
        tfutil.save_summaries(writer, 1)
    named = {str(each.message).split()[2] for each in caught}
    assert named == {"N/words", "N/many", "N/first/image", "N/last/image"}
