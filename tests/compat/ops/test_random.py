"""Random tensors and initializers, against the moments of their distributions."""

import numpy as np
import pytest
import torch
from support import load_source

SHAPE = (10, 10, 20, 30)  # fan-in 2000, fan-out 3000
CUT = 0.87962566  # the standard deviation of a unit normal within two of them


@pytest.mark.parametrize(
    ("initializer", "mean", "std", "reach"),
    [
        ("tf.initializers.random_normal(1, 3)", 1, 3, None),
        ("tf.truncated_normal_initializer(stddev=2)", 0, 2 * CUT, 4),
        ("tf.random_uniform_initializer(2, 8)", 5, 3**0.5, 3),
        ("None", 0, 2500**-0.5, (3 / 2500) ** 0.5),
        ("tf.initializers.glorot_normal()", 0, 2500**-0.5, 2 * 2500**-0.5 / CUT),
        ("tf.initializers.variance_scaling(2)", 0, 1000**-0.5, 2 * 1000**-0.5 / CUT),
        (
            "tf.initializers.variance_scaling(3, 'fan_out', 'untruncated_normal')",
            0,
            1000**-0.5,
            None,
        ),
        ("tf.initializers.orthogonal(2)", 0, 2 * 2000**-0.5, None),
        ("tf.ones_initializer", 1, 0, 0),
        ("tf.constant_initializer(0.25)", 0.25, 0, 0),
        ("lambda shape, **_: tf.zeros(shape) - 2", -2, 0, 0),
        (f"tf.random_normal({SHAPE}, stddev=5) + 1", 1, 5, None),
    ],
)
def test_reset_runs_the_sources_initializer(initializer, mean, std, reach):
    body = f"x + tf.get_variable('v', {SHAPE}, initializer={initializer})[0, 0, 0, 0]"
    net = load_source(body, variables=[("v", np.full(SHAPE, 99.0))])
    net.reset_vars()
    values = net.get_var("v").astype(float)
    assert values.mean() == pytest.approx(mean, abs=0.02 * std)
    assert values.std() == pytest.approx(std, rel=0.02)
    if reach is not None:
        assert np.abs(values - mean).max() == pytest.approx(reach, rel=0.01)


def test_an_initial_value_may_read_an_earlier_variable():
    body = """
        a = tf.get_variable('a', [3], initializer=tf.random_normal_initializer())
        return x * tf.get_variable('b', initializer=2 * a.initialized_value())
    """
    net = load_source(body, variables=[("a", [0, 0, 0]), ("b", [1, 1, 1])])
    net.reset_vars()
    np.testing.assert_array_equal(net.get_var("b"), 2 * net.get_var("a"))
    assert net.get_var("a").all()


def test_random_integers_cover_their_range_and_follow_torchs_seed():
    net = load_source("tf.random_uniform([tf.shape(x)[0]], -1, tf.to_int32(x[0, 0]), 'int32')")
    draws = []
    for seed in (1, 2, 1):
        torch.manual_seed(seed)
        draws.append(net.run(np.full([200, 3], 3)))
    assert set(draws[0]) == {-1, 0, 1, 2}
    assert (draws[0] == draws[2]).all()
    assert (draws[0] != draws[1]).any()


def test_one_plus_a_uniform_draw_stays_below_two():
    """TensorFlow draws multiples of 2**-23, and its dropout relies on that."""
    torch.manual_seed(9668)
    assert (1 + torch.rand(1000, 3)).max() == 2
    torch.manual_seed(9668)
    net = load_source("return tf.floor(x + tf.random_uniform(tf.shape(x)))")
    assert (net.run(np.ones([1000, 3])) == 1).all()
