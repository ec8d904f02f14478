"""Random operations have TensorFlow's shapes, types and distributions."""

import runpy

import numpy as np
import pytest
import torch
from support import assert_op_parity, load_source

import torchtfutil as tfutil

COUNT = 20_000
LOGITS = "tf.log([[1.0, 3.0]])"
DRAWS = [
    (f"tf.random_normal([{COUNT}], 1, 2)", 1, 2),
    (f"tf.truncated_normal([{COUNT}], stddev=2)", 0, 2 * 0.87962566),
    (f"tf.random_uniform([{COUNT}], 2, 8)", 5, 3**0.5),
    (f"tf.random_gamma([{COUNT}], [4.0], 2.0)", 2, 1),
    (f"tf.random_poisson([9.0], [{COUNT}], tf.int32)", 9, 3),
    (f"tf.random.categorical({LOGITS}, {COUNT}, tf.int32)[0]", 0.75, 3**0.5 / 4),
    (f"tf.multinomial({LOGITS}, {COUNT})[0]", 0.75, 3**0.5 / 4),
    (f"tf.random_shuffle(tf.range({2 * COUNT}) // {COUNT})[:{COUNT}]", 0.5, 0.5),
]


def test_shapes_and_types():
    outputs = ", ".join(f"({draw} * 0)[:2]" for draw, _, _ in DRAWS)
    sizes = ", ".join(f"tf.size({draw})" for draw, _, _ in DRAWS)
    body = f"tf.set_random_seed(1)\nreturn {outputs}, [{sizes}] + tf.zeros([2, 1], 'int32')"
    assert_op_parity(body + ", tf.random_crop(x, [2, 2]) * 0", gradients=False, x=(2, 3))


@pytest.mark.parametrize(("draw", "mean", "std"), DRAWS)
def test_moments(draw, mean, std):
    net = load_source(f"{draw}[None]")
    values = net.run(np.zeros([1, 3]))
    assert values.mean() == pytest.approx(mean, abs=0.03 * std)
    assert values.std() == pytest.approx(std, rel=0.03)
    assert (net.run(np.zeros([1, 3])) != values).any()


def test_random_crop_reaches_every_window():
    net = load_source("tf.random_crop(x, [1, 2])")
    assert {tuple(net.run([[1, 2, 3]])[0]) for _ in range(20)} == {(1, 2), (2, 3)}


@pytest.mark.parametrize("form", ["source", "graph"])
def test_gamma(form, tmp_path):
    from real_tensorflow import v1 as tf

    draw = f"tf.random.gamma([{COUNT}], x[0], beta=2.0)"
    if form == "source":
        net = load_source(f"{draw}[None]")
    else:
        with tf.Graph().as_default() as graph:
            y = eval(draw, {"tf": tf, "x": tf.placeholder("float32", [None, 3])})[None]
        (tmp_path / "graph.pb").write_bytes(graph.as_graph_def().SerializeToString())
        net = tfutil.load_graph(tmp_path / "graph.pb", outputs=[y.name])
    tfutil.export(net, tmp_path / "model.py", example=[alpha := np.float32([[0.5, 4, 9]])])
    exported = runpy.run_path(str(tmp_path / "model.py"))["load"]()
    for call in (net.run, lambda x: exported(torch.tensor(x)).numpy()):
        (values,) = call(alpha)
        assert values.shape == (COUNT, 3)
        np.testing.assert_allclose(values.mean(0), alpha[0] / 2, rtol=0.04)
        np.testing.assert_allclose(values.std(0), alpha[0] ** 0.5 / 2, rtol=0.04)
        assert (call(alpha) != values).any()
