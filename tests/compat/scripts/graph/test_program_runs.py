"""Sessions, feeds, gradients and the order within a run, against real TensorFlow."""

import pickle

import numpy as np
import pytest
import torch
from program_support import assert_program_parity, run_program, stand_in
from support import assert_close, randn

from torchtfutil.compat.scripts.library.script_network import for_script


def outcome(function):
    try:
        function()
    except Exception as error:
        return type(error).__name__
    return "fine"


def test_fetches_and_feeds():
    def program(tf):
        x = tf.placeholder(tf.float32, [None, 3], name="x")
        gain, flag = tf.constant(2.0, name="gain"), tf.placeholder_with_default(True, [])
        w = tf.Variable(randn(3, 2), name="w")
        hidden = tf.matmul(x * (gain + 1), w, name="hidden")
        y = tf.cond(flag, lambda: tf.tanh(hidden), lambda: -hidden)
        with tf.Session() as session:
            session.run(tf.global_variables_initializer())
            feed = {x: randn(4, 3)}
            return [
                session.run({"y": y, "both": ("hidden:0", [w, hidden.op])}, {"x:0": randn(2, 3)}),
                y.eval({**feed, gain: 5}),
                y.eval({**feed, flag: False}),
                y.eval({**feed, w: randn(3, 2, seed=1)}),
                y.eval({hidden: randn(1, 2)}),
                outcome(y.eval),
                outcome(lambda: y.eval({x: randn(3)})),
                outcome(lambda: session.run(None)),
                outcome(lambda: session.run(y, {"nothing:0": 1})),
            ]

    assert_program_parity(program)


def test_a_constant_that_gave_a_shape_cannot_be_fed():
    def program(tf):
        size = tf.constant(2)
        y = tf.zeros([size * 2])
        tf.Session().run(y, {size: 3})

    with pytest.raises(ValueError, match="may not be fed"):
        run_program(program)


def test_sessions_and_graphs_keep_their_own_values():
    def program(tf):
        count = tf.get_variable("count", initializer=0)
        step, first, second = count.assign_add(1), tf.Session(), tf.Session()
        first.run(count.initializer)
        results = [first.run(step), outcome(lambda: second.run(step))]
        count.load(10, second)
        with tf.Graph().as_default() as other:
            far = tf.constant(3.0)
        doubled = tf.square(far) * 2
        return [
            *results,
            second.run(step),
            first.run(count),
            tf.Session(graph=other).run(doubled),
            outcome(lambda: first.run(doubled)),
        ]

    assert_program_parity(program)


def test_reuse_and_names():
    def program(tf):
        def get(reuse, name="w", shape=(2,)):
            with tf.variable_scope("a", reuse=reuse):
                return tf.get_variable(name, shape)

        first = get(None)
        results = [outcome(lambda: get(None)), outcome(lambda: get(True, "b"))]
        results += [outcome(lambda: get(True, shape=[3])), get(True) is first]
        get(tf.AUTO_REUSE, "b")
        with tf.name_scope("n"):
            tf.Variable(1.0), tf.Variable(2.0, trainable=False)
        names = [[v.name for v in tf.trainable_variables(s)] for s in (None, "a/[bc]")]
        return results, names, [v.op.name for v in tf.global_variables()]

    assert_program_parity(program)


def test_gradients_of_any_order_by_any_tensor():
    def program(tf):
        x, flag = tf.constant(randn(3)), tf.placeholder(tf.bool, [])
        w = tf.Variable(randn(3, seed=1), trainable=False)
        unused = tf.Variable(1.0)
        middle = tf.sin(x * w)
        y = tf.cond(flag, lambda: middle**2 * w, lambda: middle)
        slopes = tf.gradients(y, [x, w, middle, unused])
        second = tf.gradients(tf.square(slopes[0]), [x, w])
        third = tf.gradients(second[1], w, grad_ys=x)
        session = tf.Session()
        session.run(tf.global_variables_initializer())
        runs = [session.run([slopes[:3], second, third], {flag: each}) for each in (True, False)]
        return runs, slopes[3] is None

    assert_program_parity(program)


def test_order_within_a_run():
    tf = stand_in()
    a, b = tf.Variable([1.0, 2.0]), tf.Variable([3.0, 4.0])
    swap = tf.group(a.assign(b), b.assign(a * 1))
    later = tf.reshape(a, [1, 2])
    with tf.control_dependencies([swap]):
        after = a + 0
    slope = tf.gradients(after * later * b, a)[0]
    session = tf.Session()
    session.run([a.initializer, b.initializer])
    twice = [b.assign_add([1, 1]) for _ in range(2)]
    got = session.run([swap, later, a * 1, after, slope, twice])
    assert [np.ravel(x).tolist() for x in got[1:4]] == [[1, 2], [1, 2], [3, 4]]
    assert got[4].tolist() == [(3 + 1) * 1, (4 + 2) * 2]  # b is read after the swap
    assert session.run(b).tolist() == [3, 4]


def test_a_variable_starts_from_another():
    def program(tf):
        w = tf.Variable(tf.random_normal([3]))
        twins = [tf.Variable(w.initialized_value()), tf.Variable(w * 1)]
        session = tf.Session()
        session.run(tf.global_variables_initializer())
        return [bool((session.run(w) == session.run(each)).all()) for each in twins]

    assert assert_program_parity(program) == [True, True]


@pytest.mark.parametrize("name", ["growing", "styled"])
def test_a_network_in_a_graph(name, request):
    core, tf = request.getfixturevalue(name), stand_in()
    options = {"randomize_noise": False} if name == "styled" else {}
    net, z = for_script(core), randn(2, *core.input_shape[1:])
    y = net.get_output_for(z, *[None] * (core.num_inputs - 1), **options)
    slopes = tf.gradients(tf.square(y), net.trainables.values(), unconnected_gradients="zero")
    got, got_slopes = tf.Session().run([y, slopes])
    expected = core(torch.tensor(z), *[None] * (core.num_inputs - 1), **options)
    assert_close(got, expected)
    weights = list(core.trainables.values())
    wanted = torch.autograd.grad(expected.square().sum(), weights, materialize_grads=True)
    for ours, theirs in zip(got_slopes, wanted, strict=True):
        assert_close(ours, theirs, 1e-4)


def test_a_fetched_array_of_one_number_converts_as_under_the_old_numpy():
    def program(tf):
        with tf.Session() as session:
            return session.run(tf.constant([[2.5]]))

    x = run_program(program)
    assert (float(x), int(x * 2), repr(x)) == (2.5, 5, repr(np.float32([[2.5]])))
    assert type(x.mean()) is np.float32
    assert type(x + np.ones(2)) is type(pickle.loads(pickle.dumps(x))) is np.ndarray


def test_a_shape_under_a_control_dependency_leaves_that_feedable():
    def program(tf):
        level, kept = tf.placeholder(tf.float32, []), tf.Variable(0.0)
        with tf.control_dependencies([kept.assign(level)]):
            grid = tf.reshape(tf.ones([6]) * kept, tf.constant([2, 3]))
        session = tf.Session()
        session.run(kept.initializer)
        return session.run(grid, {level: 2})

    assert_program_parity(program)


def test_an_empty_variable_needs_no_initializer():
    def program(tf):
        rows = tf.Variable(np.zeros([0, 1], np.float32))
        return tf.Session().run(tf.concat([rows, [[1.0]]], 0))

    assert_program_parity(program)
