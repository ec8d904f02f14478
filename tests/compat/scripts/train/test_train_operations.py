"""Only TensorFlow 1 has contrib, so the expected values are worked out by hand."""

import pytest
from program_support import run_program

from torchtfutil import NetworkWarning


def after_two_steps(make):
    """The loss is 3a + 4b, and an update operation counts the runs."""

    def program(tf):
        a, b, runs = (tf.Variable(1.0, trainable=x != "runs", name=x) for x in ("a", "b", "runs"))
        tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, runs.assign_add(1.0))
        step = make(tf, 3 * a + 4 * b, a)
        with tf.Session() as session:
            session.run(tf.global_variables_initializer())
            results = {"fetched": [session.run(step) for _ in range(2)][-1]}
            return results | session.run({x.op.name: x for x in tf.global_variables()})

    return run_program(program)


def test_create_train_op_multiplies_then_clips_each_gradient():
    def make(tf, loss, a):
        options = {"clip_gradient_norm": 2.0, "gradient_multipliers": {"a": 0.5}}
        optimizer = tf.train.GradientDescentOptimizer(0.25)
        create = tf.contrib.slim.learning.create_train_op
        return create(loss, optimizer, summarize_gradients=True, **options)

    expected = {"fetched": 3.875, "a": 0.25, "b": 0, "runs": 3, "global_step": 2}
    assert after_two_steps(make) == pytest.approx(expected)


def test_optimize_loss_clips_the_gradients_together_and_decays_its_rate():
    def make(tf, loss, a):
        def decay(rate, step):
            return tf.train.exponential_decay(rate, step, 1, 0.5)

        options = {"clip_gradients": 1.0, "learning_rate_decay_fn": decay}
        step = tf.train.create_global_step()
        return tf.contrib.layers.optimize_loss(loss, step, 1.0, "SGD", **options)

    expected = {"fetched": 2, "a": 0.1, "b": -0.2, "runs": 3, "global_step": 2}
    assert after_two_steps(make) == pytest.approx(
        expected | {"OptimizeLoss/learning_rate": 1}, abs=1e-6
    )


def test_decoupled_weight_decay_comes_before_the_step():
    def make(tf, loss, a):
        optimizer = tf.contrib.opt.MomentumWOptimizer(0.5, 0.25, momentum=0.0)
        return optimizer.apply_gradients(optimizer.compute_gradients(loss), decay_var_list=[a])

    found = after_two_steps(make)
    assert [found[x] for x in ("a", "b", "a/MomentumW")] == [-0.875, -1, 3]


def test_minimize_warns_that_it_decays_every_variable():
    def make(tf, loss, a):
        optimizer = tf.contrib.opt.MomentumWOptimizer(0.5, 0.0, momentum=0.0)
        with pytest.warns(NetworkWarning, match="decay_var_list"):
            return optimizer.minimize(loss, decay_var_list=[a])

    assert after_two_steps(make)["b"] == 0.25
