"""Branches, custom gradients, scopes and assignments."""

import numpy as np
import pytest
import torch
from support import assert_op_parity, load_source, randn

import torchtfutil as tfutil

COUNTER = "count = tf.get_variable('count', initializer=0.0, trainable=False)\n"


@pytest.mark.parametrize("sign", [1, -1])
def test_cond(sign):
    body = f"""
        y = tf.sin(x)
        def first():
            w = tf.get_variable('a', [3])
            return [y * w, {{'k': tf.cond(x[0, 1] > 0, lambda: x, lambda: y * y)}}]
        def second():
            return [x * tf.get_variable('b', [3]), {{'k': tf.cos(y)}}]
        a, b = tf.cond({sign} * x[0, 0] > 0, first, second)
        return a, b['k']
    """
    assert_op_parity(body, x=(2, 3))


def test_only_the_chosen_branch_runs():
    body = COUNTER + "return x + tf.cond(x[0, 0] > 0, lambda: tf.assign_add(count, 1), lambda: 0.0)"
    net = load_source(body, variables=[("count", 0)])
    for value in (1, -1, 1):
        net.run(np.full([1, 3], value))
    assert net.get_var("count") == 2


def test_nested_custom_gradients_replace_both_derivatives():
    body = """
        @tf.custom_gradient
        def f(a, b):
            @tf.custom_gradient
            def slope(dy):
                return 3 * dy, lambda ddx: 5 * ddx
            return a * b, lambda dy: (slope(dy), None)
        return f(x, tf.cos(x))
    """
    assert_op_parity(body, x=(2, 3))


def test_a_gradient_that_names_its_own_function_is_traced_twice_and_no_further():
    body = """
        @tf.custom_gradient
        def f(a):
            return 2 * a, f
        return tf.sin(f(tf.sin(x)))
    """
    assert_op_parity(body, x=(2, 3))
    x = torch.ones(1, 3, requires_grad=True)
    y = load_source(body)(x)
    for _ in range(2):
        (y,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
    with pytest.raises(tfutil.Error, match="third derivative"):
        y.sum().backward()


def test_a_broken_gradient_fails_only_when_it_is_needed():
    net = load_source("tf.custom_gradient(lambda a: (2 * a, lambda dy: tf.py_func(dy)))(x)")
    np.testing.assert_array_equal(net.run(randn(2, 3)), 2 * randn(2, 3))
    with pytest.raises(tfutil.Error, match=r"tf\.py_func"):
        net(torch.ones(1, 3, requires_grad=True)).sum().backward()


def test_only_assignments_that_an_output_needs_run():
    body = """
        a, b, c = (tf.get_variable(name, [3], trainable=False) for name in 'abc')
        tf.assign(a, x[0])
        with tf.control_dependencies([tf.group(b.assign_sub(x[1]), tf.no_op())]):
            return x * tf.assign(c, x[0]), tf.identity(tf.constant([[1.0], [2.0]]))
    """
    assert_op_parity(body, x=(2, 3))


def test_later_assignments_do_not_disturb_a_pending_backward_pass():
    body = COUNTER + "y = x * count\nwith tf.control_dependencies([y]):\n"
    body += "    with tf.control_dependencies([tf.assign_add(count, 1)]):\n"
    net = load_source(body + "        return tf.identity(y)", variables=[("count", 2)])
    x = torch.ones(1, 3, requires_grad=True)
    (net(x) + net(x)).sum().backward()
    assert x.grad.tolist() == [[2 + 3] * 3]
    assert net.get_var("count") == 4


def test_variable_names():
    body = """
        for _ in range(2):
            with tf.variable_scope(None, 'Layer') as scope, tf.name_scope('unseen'):
                with tf.variable_scope(None, 'Inner'), tf.device('/cpu:0'):
                    x = x * tf.get_variable('w', [3])
        with tf.variable_scope('Other'), tf.variable_scope(scope):
            return x + tf.get_variable('v', [3])
    """
    assert_op_parity(body, x=(2, 3))
