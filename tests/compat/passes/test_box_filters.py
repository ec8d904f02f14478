from unittest import mock

import pytest
from program_support import assert_program_parity
from support import GRADIENT_TOLERANCE, randn

from torchtfutil.compat.kernels import window_kernels
from torchtfutil.compat.passes import box_filters


def blurred(tf, w, last):
    w = tf.pad(w, [[1, 1], [1, 1], [0, 0], [0, 0]])
    return tf.add_n([w[1:, 1:], w[:-1, 1:], w[1:, :-1], w[last, last]])


@pytest.mark.parametrize(
    ("height", "last", "is_rewritten"),
    [(6, slice(None, -1), True), (7, slice(None, -1), False), (6, slice(1, None), False)],
)
def test_two_derivatives_are_tensorflows(height, last, is_rewritten, monkeypatch):
    monkeypatch.setattr(box_filters, "MIN_CHANNELS", 0)

    def program(tf):
        x = tf.placeholder(tf.float32, [None, height, 4, 3])
        down, up = (tf.Variable(randn(3, 3, 3, 5, seed=seed) / 4) for seed in (1, 2))
        y = tf.tanh(tf.nn.conv2d(x, blurred(tf, down, last) * 0.25, [1, 2, 2, 1], "SAME"))
        sizes = [tf.shape(x)[0], height, 4, 3]
        y = tf.nn.conv2d_transpose(y, blurred(tf, up, last), sizes, [1, 2, 2, 1], "SAME")
        slopes = tf.gradients(y * y, [x, down, up])
        with tf.Session() as session:
            session.run(tf.global_variables_initializer())
            fetches = [y, slopes, tf.gradients(tf.square(slopes[0]), [down, up])]
            return session.run(fetches, {x: randn(2, height, 4, 3)})

    spy = mock.Mock(wraps=window_kernels.torch_convolution)
    with mock.patch.object(window_kernels, "torch_convolution", spy):
        assert_program_parity(program, GRADIENT_TOLERANCE)
    assert ({call.args[1].shape[2] for call in spy.call_args_list} == {2, 3}) == is_rewritten
