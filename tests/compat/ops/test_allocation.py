"""Sizes that come from a tensor's values are checked when the network runs."""

import numpy as np
import pytest
from support import load_source

import torchtfutil as tfutil
from torchtfutil.base.limits import limits


@pytest.mark.parametrize(
    "call",
    [
        "tf.zeros([n + 1, 2])",
        "tf.tile(x, [1, n])",
        "tf.fill([n], x[0, 0])",
        "tf.pad(x, [[0, 0], [0, n]])",
        "tf.range(n)",
        "tf.range(0.0, 1.0, 1 / x[0, 0])",
        "tf.linspace(0.0, 1.0, n)",
        "tf.random_normal([n])",
        "tf.random_uniform([n], 0, 2, 'int32')",
        "tf.random_gamma([n], 1.0)",
        "tf.multinomial(x, n)",
        "tf.repeat(x, n)",
        "tf.bincount([n])",
        "tf.dynamic_stitch([n], [x])",
        "tf.abs(tf.signal.rfft(x, [n]))",
    ],
)
def test_an_absurd_size_is_refused_unless_trusted(monkeypatch, call):
    body = f"n = tf.to_int32(x[0, 0])\nreturn x + tf.to_float(tf.size({call}))"
    net, trusted = load_source(body), load_source(body, trust=True)
    monkeypatch.setattr(limits, "tensor_bytes", 1000)
    assert net.run(np.full([1, 3], 4)).min() > 4
    with pytest.raises(tfutil.Error, match=r"line 8.*limits\.tensor_bytes"):
        net.run(np.full([1, 3], 1000))
    assert trusted.run(np.full([1, 3], 1000)).min() > 1000
