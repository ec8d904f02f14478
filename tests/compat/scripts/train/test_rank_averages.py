"""Optimizers on two ranks, against one process that has both ranks' data."""

import pickle
import sys
from pathlib import Path

import numpy as np
from program_support import run_program, stand_in
from support import assert_close, finish, launch, randn

IDS = np.array([[[0, 1], [1, 3]], [[2, 2], [0, 4]], [[1, 1], [1, 1]], [[3, 0], [2, 1]]])


def trained(ranks):
    """The variables after some steps on the data of these ranks. Each has its own learning rate."""
    tflib = stand_in("dnnlib.tflib")

    def program(tf):
        class Plain(tf.train.Optimizer):
            def _apply_dense(self, grad, var):
                return var.assign_sub(0.1 * tf.tanh(grad))

            def _apply_sparse(self, grad, var):
                return tf.scatter_sub(var, grad.indices, 0.1 + tf.tanh(grad.values))

        ids, gain = tf.placeholder(tf.int32, [None, 2]), tf.placeholder(tf.float32, [None, 1, 1])
        rate, models = tf.constant(0.1 + ranks[0]), []

        def loss(gain=1.0):
            models.append([tf.Variable(randn(5, 3)), tf.Variable(randn(3, seed=1))])
            return tf.reduce_mean(tf.sin(tf.gather(models[-1][0], ids) * models[-1][1]) * gain)

        own = (tf.train.RMSPropOptimizer(rate), tf.train.AdamOptimizer(rate), Plain(False, "P"))
        steps = [each.minimize(loss()) for each in own]
        options = {"minibatch_multiplier": 2, "use_loss_scaling": True, "epsilon": 0.1}
        library = tflib.Optimizer(learning_rate=rate, **options)
        library.register_gradients(loss(gain), models[-1])
        with tf.Session() as session:
            session.run(tf.global_variables_initializer())
            steps.append(library.apply_updates())
            for index, batch in enumerate(IDS):
                gains = np.reshape([1, np.inf if index == 0 else 2], [2, 1, 1])
                session.run(steps, {ids: batch[ranks], gain: gains[ranks]})
            return session.run({x.name: x for x in tf.global_variables()})

    return run_program(program)


def test_two_ranks_stay_identical_and_skip_an_overflow_together(tmp_path):
    finish(launch(2, __file__, tmp_path))
    first, second = (pickle.loads((tmp_path / str(rank)).read_bytes()) for rank in (0, 1))
    np.testing.assert_equal(first, second)
    for name, expected in trained([0, 1]).items():
        assert_close(first[name], expected, what=name)
    assert first["Train/Devices/loss_scaling_var:0"] == np.float32(63.0005)


if __name__ == "__main__":
    import os

    rank = os.environ["RANK"]
    Path(sys.argv[1], rank).write_bytes(pickle.dumps(trained([int(rank)])))
