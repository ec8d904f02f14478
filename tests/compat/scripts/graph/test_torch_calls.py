import numpy as np
import pytest
import torch
from program_support import run_in_tensorflow, stand_in
from support import OUTPUT_TOLERANCE, assert_close

import torchtfutil
from torchtfutil.compat import as_torch
from torchtfutil.compat.scripts.system import shape_methods

X = np.random.default_rng(0).standard_normal((3, 4, 4, 2)).astype(np.float32)


@pytest.fixture
def tf():
    shape_methods.add_to_torch()
    with stand_in().Graph().as_default():
        yield stand_in()


def penalty(tf, x):
    count, side = tf.shape(x)[0], x.shape.as_list()[x.get_shape().ndims - 3]
    ramp = tf.reshape(tf.cast(tf.range(side), tf.float32), [1, -1, 1, 1])
    y = tf.nn.conv2d(x * ramp, tf.ones([3, 3, 2, 1]) / 9, [1, 1, 1, 1], "SAME")
    y = tf.cond(count > 2, lambda: tf.tanh(y), lambda: y)
    scores = tf.reduce_sum(tf.reshape(y, [count, -1]), tf.rank(ramp) - 3)
    (slope,) = tf.gradients(tf.reduce_sum(scores), [x])
    return tf.reduce_mean(tf.nn.softplus(scores)) + tf.reduce_sum(tf.square(slope))


@pytest.mark.parametrize("wrap", [lambda function: function, as_torch])
def test_a_loss_and_its_gradient_are_tensorflows(tf, wrap):
    def program(tf):
        loss = penalty(tf, x := tf.constant(X))
        return tf.Session().run([loss, *tf.gradients(loss, x)])

    x = torch.tensor(X, requires_grad=True)
    loss = wrap(lambda x: penalty(tf, x))(x)
    loss.backward()
    for ours, theirs in zip((loss.detach(), x.grad), run_in_tensorflow(program), strict=True):
        assert_close(ours.numpy(), theirs, OUTPUT_TOLERANCE)


@pytest.mark.parametrize("wrap", [lambda function: function, as_torch])
@pytest.mark.parametrize("graph_seed", [None, 1])
def test_a_draw_is_one_value_within_a_call_and_another_in_the_next(tf, wrap, graph_seed):
    tf.set_random_seed(graph_seed)

    @wrap
    def blend(x):
        share = tf.random_uniform([5])
        return x * share, x * (1 - share)

    (a, b), (again, _) = blend(torch.ones(5)), blend(torch.ones(5))
    torch.testing.assert_close(a + b, torch.ones(5))
    assert not torch.equal(a, again)


def test_a_wrapped_function_is_traced_once_and_keeps_its_variables(tf):
    traced = []

    @as_torch
    def total(x, gain):
        traced.append(gain)
        return tf.assign_add(tf.Variable(0.0, trainable=False), tf.reduce_sum(x) * gain)

    assert [total(torch.ones(2) * k, 1).item() for k in (1, 2, 3)] == [2, 6, 12]
    assert total(torch.ones(2), 5).item() == 10
    assert traced == [1, 5]


def test_a_tensor_from_outside_the_arguments_is_never_stale(tf):
    weight = torch.ones(2, requires_grad=True)
    scale = as_torch(lambda x: x * (weight * 2))
    scale(torch.ones(2)).sum().backward()
    assert weight.grad.tolist() == [2, 2]
    weight.data += 1
    assert scale(torch.ones(2)).tolist() == [4, 4]


def test_an_op_leaves_nothing_in_the_graph(tf):
    tf.add_to_collection(tf.GraphKeys.LOSSES, tf.square(torch.ones(2)))
    assert tf.get_collection(tf.GraphKeys.LOSSES) == []
    assert len(tf.get_default_graph().trace.block.graph.nodes) == 1


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda tf, x: tf.layers.dense(x, 2), "Network"),
        (lambda tf, x: x + tf.placeholder(tf.float32, [2], "p"), "placeholder p"),
        (lambda tf, x: tf.gradients(x * x, x), "requires_grad_"),
    ],
)
def test_what_would_be_wrong_is_refused(tf, call, advice):
    with pytest.raises(torchtfutil.Error, match=advice):
        call(tf, torch.ones(2, 2))


def test_an_op_that_fails_names_its_line(tf):
    def pick(x, index):
        return tf.gather(x, index)

    with pytest.raises(tf.errors.InvalidArgumentError, match=r"test_torch_calls.py, line \d+"):
        as_torch(pick)(torch.ones(2), torch.tensor([5]))
