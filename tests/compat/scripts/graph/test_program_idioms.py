"""Habits of TensorFlow 1's users that depend on the order of a run, on feeds or on threads."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from program_support import assert_program_parity, run_program, stand_in
from support import randn

from torchtfutil.compat.ir.supervisor import Unsupported


def started(tf):
    session = tf.Session()
    session.run(tf.global_variables_initializer())
    return session


def test_a_variable_that_is_fetched_with_its_update_has_the_new_value():
    def program(tf):
        w, step = tf.Variable(randn(3)), tf.train.get_or_create_global_step()
        train = tf.train.GradientDescentOptimizer(0.1).minimize(w * w, step)
        session = started(tf)
        return [session.run([step, train, w])[::2] for _ in range(2)]

    assert_program_parity(program)


@pytest.mark.parametrize("by_hand", [False, True])
def test_clipping_in_the_run_of_a_step_does_not_undo_it(by_hand):
    def program(tf):
        w = tf.Variable([0.0, 0.0])
        loss = tf.reduce_sum(w * [1.0, -3.0])
        train = tf.train.GradientDescentOptimizer(0.25).minimize(loss)
        train = w.assign(w - 0.25 * tf.gradients(loss, w)[0]) if by_hand else train
        clip, session = w.assign(tf.clip_by_value(w, -1, 1)), started(tf)
        losses = [session.run([train, clip, loss])[2] for _ in range(2)]
        return losses, session.run(w).tolist()

    assert run_program(program) == ([0, -2.5], [-0.5, 1])


def test_assignments_chain_and_an_initial_value_can_be_fed():
    def program(tf):
        v, session = tf.Variable([1.0, 2.0]), tf.Session()
        session.run(v.initializer, {v.initializer.inputs[1]: [5, 6]})
        first = session.run(v)
        session.run(tf.assign_add(tf.assign(v, v * 2), [1, 1]))
        return first, session.run(v), v.initial_value.name

    assert_program_parity(program)


def test_threads_lose_no_update_and_may_train_at_once():
    def program(tf):
        count, w, queue = tf.Variable(0), tf.Variable(randn(40, 40)), tf.FIFOQueue(1, tf.int32)
        train = tf.train.GradientDescentOptimizer(1e-6).minimize(tf.reduce_mean(w @ w @ w))
        slope, add = tf.gradients(w @ w, w), count.assign_add(1)
        # Each of these waits for the other in the middle of a run that writes.
        given, taken = tf.Variable(0), tf.Variable(0)
        give, take = queue.enqueue(given.assign_add(1)), taken.assign_add(queue.dequeue())
        session, jobs = started(tf), [[train, add], [train, add], add, slope, give, take]
        with ThreadPoolExecutor(len(jobs)) as pool:
            list(pool.map(lambda job: [session.run(job) for _ in range(60)], jobs))
        return session.run([count, taken])

    assert run_program(program) == [180, sum(range(61))]


def test_a_feed_on_the_path_of_a_gradient():
    def program(tf):
        x, w, v = tf.placeholder(tf.float32, [3]), tf.Variable(randn(3)), tf.Variable(2.0)
        product = x * w
        bent = tf.tanh(product)
        by_x, by_w, by_bent, by_v = tf.gradients(bent**2 * v, [x, w, bent, v])
        session, value = started(tf), randn(3, seed=1)
        return [
            session.run([by_x, by_w, by_v, bent], {x: randn(3, seed=2), product: value}),
            session.run([by_bent, by_v], {bent: value}),  # which need no `x`
            session.run(tf.gradients(by_bent * bent, v), {bent: value}),
        ]

    assert_program_parity(program)


def test_a_gradient_that_needs_the_fed_result_is_refused():
    def program(tf):
        x = tf.constant(1.0)
        bent = tf.tanh(x)
        tf.Session().run(tf.gradients(bent * bent, x), {bent: 0.5})

    with pytest.raises(Unsupported, match="gradient through a fed Tanh"):
        run_program(program)


def test_a_size_can_be_fed_in_place_of_its_tensor():
    def program(tf):
        x, scale = tf.placeholder(tf.float32, [None, 3]), tf.placeholder(tf.float32, [])
        sizes, count, session = tf.shape(x), tf.shape(x)[0], tf.Session()
        rows = tf.ones([count * 2, 1]) * scale + tf.cast(count, tf.float32)
        runs = [session.run(rows, {count: each, scale: 3}) for each in (1, 2)]
        return runs, session.run(tf.ones(sizes), {sizes: [2, 3]})

    def with_both(tf):
        x = tf.placeholder(tf.float32, [None])
        count = tf.shape(x)[0]
        tf.Session().run(tf.ones([count]), {count: 2, x: [1]})

    assert_program_parity(program)
    with pytest.raises(Unsupported, match="can compute that size"):
        run_program(with_both)


def test_gradients_are_none_where_tensorflow_has_none():
    def program(tf):
        x, w, b = tf.constant(randn(2, 3)), tf.Variable(randn(3, 1)), tf.Variable([1.0])
        score = tf.reduce_mean(tf.nn.bias_add(tf.tanh(x) @ w, b))
        by_w, by_b = tf.gradients(tf.gradients(score, x)[0] ** 2, [w, b])
        rounded = [tf.gradients(each(x), x)[0] for each in (tf.round, tf.floor, tf.ceil)]
        return started(tf).run(by_w), [each is None for each in (by_b, *rounded)]

    assert_program_parity(program)


def test_hessians_and_gradients_of_the_users_own():
    def program(tf):
        x, w = tf.constant(randn(2, 2)), tf.Variable(2.0, use_resource=True)

        @tf.custom_gradient
        def scaled(x):
            return x * w, lambda g, variables: (g * 3, [tf.reduce_sum(g * x) * 5])

        tf.RegisterGradient("OfSine")(lambda op, g: g * tf.cos(op.inputs[0]) + op.outputs[0])
        with tf.get_default_graph().gradient_override_map({"PyFunc": "OfSine"}):
            sine = tf.py_func(lambda array: np.sin(array), [x], tf.float32)
        slopes = tf.gradients(scaled(x), [x, w]), tf.gradients(sine * x, x)
        return started(tf).run([slopes, tf.hessians(x**3 * x[0, 1], x)])

    assert_program_parity(program)


def test_resource_variables_are_variables():
    tf, kinds = stand_in(), stand_in("tensorflow.python.ops.resource_variable_ops")
    tf.enable_resource_variables()
    was_on = tf.resource_variables_enabled()
    tf.disable_resource_variables()
    assert was_on and not tf.resource_variables_enabled()
    with tf.Graph().as_default():
        v = kinds.ResourceVariable([1.0, 2.0], name="v")
        assert tf.trainable_variables() == [v] and started(tf).run(v.sparse_read(1)) == 2
