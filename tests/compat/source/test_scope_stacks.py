"""Torch code and traced source follow one set of rules for scopes, each on a stack of its own."""

import gc

import pytest
import torch
from support import load_source

import torchtfutil as tfutil


def test_source_does_not_see_the_scopes_of_its_caller():
    body = """
        scope = tf.get_variable_scope()
        with tf.name_scope('a') as first, tf.name_scope(None), tf.name_scope('a') as second:
            found = scope.name, scope.reuse is tf.AUTO_REUSE, first, second
        assert found == ('N', False, 'N/a/', 'N/a_1/'), found
        return x + 1
    """
    with tfutil.variable_scope("outer", reuse=tfutil.AUTO_REUSE), tfutil.name_scope("a"):
        assert load_source(body).module(torch.zeros(1, 3)).tolist() == [[1, 1, 1]]


def test_torch_code_does_not_see_the_scopes_of_source():
    seen = []

    class Watcher(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(tfutil.get_variable_scope().name_scope)
            return func(*args, **(kwargs or {}))

    body = """
        with tf.variable_scope('inner'):
            return x + tf.exp(tf.constant(1.0))
    """
    with tfutil.name_scope("outer"), Watcher():
        load_source(body)
    assert set(seen) == {"outer"}


def test_a_scope_that_source_leaves_open_never_ends_one_of_its_caller():
    header = """
        def stay():
            with tf.variable_scope('left'), tf.name_scope('open'):
                yield
    """
    body = """
        ring = [stay()]
        ring.append(ring)
        next(ring[0])
        return x + 1
    """
    gc.disable()
    try:
        load_source(body, header)
        assert tfutil.get_variable_scope().name_scope == ""
        with tfutil.variable_scope("mine") as mine:
            gc.collect()  # closes the generator, and with it the source's scopes
            assert tfutil.get_variable_scope() is mine
    finally:
        gc.enable()


def test_reuse_that_is_switched_on_outlasts_a_name_scope():
    body = """
        with tf.variable_scope('a', reuse=tf.AUTO_REUSE) as scope:
            with tf.name_scope('b'):
                assert tf.get_variable_scope() is scope
                scope.reuse_variables()
            with tf.variable_scope('c') as inner:
                assert (inner.name, inner.reuse) == ('N/a/c', True)
        return x + 1
    """
    assert load_source(body).module(torch.zeros(1, 3)).tolist() == [[1, 1, 1]]


@pytest.mark.parametrize("read", ["tf.get_variable_scope().record", "x.op.result", "x.op.home"])
def test_source_reaches_only_what_is_exposed(read):
    with pytest.raises(tfutil.Error, match="tried to read the attribute"):
        load_source(f"{read}\nreturn x")


def test_a_layer_lists_its_variables():
    body = """
        layer = tf.layers.Dense(2, use_bias=False)
        y = layer(x)
        assert [each.name for each in layer.variables] == ['N/dense/kernel:0']
        return y
    """
    net = load_source(body, variables=[("dense/kernel", torch.ones(3, 2).numpy())])
    assert net.module(torch.ones(1, 3)).tolist() == [[3, 3]]
