"""Assertions fail where TensorFlow's do, and printing changes nothing."""

import numpy as np
import pytest
from support import assert_op_parity, load_source, randn

import torchtfutil as tfutil

# Each holds for `y` > 0, and fails for `y` < 0.
ASSERTIONS = [
    "tf.Assert(y[0, 0] > 0, ['note', y])",
    "tf.assert_equal(y, abs(y), message='note')",
    "tf.assert_none_equal(y, -abs(y), ['note'])",
    "tf.assert_near(y, abs(y) + 1e-7, message='note')",
    *(f"tf.assert_{name}(0.0, y, message='note')" for name in ("less", "less_equal")),
    *(f"tf.assert_{name}(y, 0.0, message='note')" for name in ("greater", "greater_equal")),
    *(f"tf.assert_{name}(y, message='note')" for name in ("positive", "non_negative")),
    *(f"tf.assert_{name}(-y, message='note')" for name in ("negative", "non_positive")),
    "tf.check_numerics(tf.log(y), 'note')",
    "tf.verify_tensor_all_finite(tf.log(y), 'note')",
]


def guarded(sign, *checks):
    return f"""
        y = {sign} * (x * x + 1)
        with tf.control_dependencies([{", ".join(checks)}]):
            return tf.identity(y)
    """


def test_assertions_that_hold_change_nothing():
    ranks = ["tf.assert_rank(y, 2)", "tf.assert_rank_at_least(y, 1)", "tf.assert_rank_in(y, [2])"]
    others = ["tf.assert_type(y, tf.float32)", "tf.ensure_shape(y, [2, 3])"]
    assert_op_parity(guarded(1, *ASSERTIONS, *ranks, *others), x=(2, 3))


@pytest.mark.parametrize(
    ("check", "message"),
    [
        *((each, "does not hold. note") for each in ASSERTIONS),
        ("tf.assert_rank(y, 1)", "wrong rank"),
        ("tf.assert_rank_at_least(y, 3)", "wrong rank"),
        ("tf.assert_rank_in(y, [1, 3])", "wrong rank"),
        ("tf.assert_type(y, tf.int32)", "int32"),
        ("tf.ensure_shape(y, [5, 3])", "do not agree"),
    ],
)
def test_assertions_that_fail(check, message):
    with pytest.raises(tfutil.Error, match=message):
        load_source(guarded(-1, check)).run(randn(2, 3))


def test_an_assertion_that_nothing_depends_on_does_not_run():
    assert_op_parity("tf.assert_positive(-x * x)\nreturn x", x=(2, 3))


def test_printing_and_logging_are_silent(capfd):
    body = """
        tf.logging.set_verbosity(tf.logging.ERROR)
        tf.logging.info('%s', x)
        tf.summary.histogram('x', x)
        tf.summary.image('picture', tf.reshape(x, [1, 1, -1, 1]))
        with tf.control_dependencies([tf.print('x is', x)]):
            return tf.Print(x, [x, 'text'], 'message')
    """
    np.testing.assert_array_equal(load_source(body).run(randn(2, 3)), randn(2, 3))
    assert capfd.readouterr() == ("", "")
    assert_op_parity(body, x=(2, 3))
