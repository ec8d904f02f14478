"""What source asks and sets while it is traced: shapes, types, scopes and the default graph."""

import io

import pytest
from support import assert_matches, assert_op_parity, op_source

import torchtfutil as tfutil


@pytest.mark.parametrize(
    "facts",
    [
        "n.is_compatible_with(7), w.is_compatible_with(3), w.is_compatible_with(4)",
        "n.merge_with(5), w.merge_with(None), str(n) == '?', str(w) == '3', w == 'three'",
        "*(x.shape[1:] + [4]), *([5] + x.shape[1:]), *x.shape.concatenate([2]).with_rank(3)[1:]",
        "x.shape.concatenate(None).ndims is None, bool(x.shape), bool(tf.TensorShape(None))",
        "x.shape[1:].assert_is_fully_defined() is None, x.get_shape().ndims, x.shape[1:] == [3]",
        "x.dtype.is_compatible_with('float32'), x.dtype.is_compatible_with(tf.int32)",
        "x.dtype == 'no type', tf.as_dtype(float).size, str(x.dtype) == \"<dtype: 'float32'>\"",
        "x == x, x == x + 0, tf.TensorArray('float32', 2, element_shape=[4]).element_shape[0]",
    ],
)
def test_shapes_and_types(facts):
    body = f"""
        n, w = tf.Dimension(None), x.shape[1]
        return x[:, :1] * [int(fact) for fact in ({facts})]
    """
    assert_op_parity(body, gradients=False, x=(2, 3))


def test_a_scope_s_settings_reach_its_variables():
    body = """
        with tf.variable_scope('a') as scope:
            scope.set_dtype(tf.float64)
            scope.set_initializer(tf.constant_initializer(7))
            scope.set_regularizer(lambda w: tf.reduce_sum(w * w))
            scope.set_partitioner(None)
            w = tf.get_variable('w', [3])
            count = tf.get_variable('count', [], trainable=False)
            scope.reuse_variables()
            again = tf.get_variable('w')
        loss = tf.get_collection('regularization_losses')[0]
        return tf.to_double(x) * w * again + count + loss
    """
    assert_op_parity(body, gradients=False, x=(2, 3))


def test_custom_getters_nest_from_the_outside_in():
    body = """
        doubled = lambda getter, *args, **kwargs: 2 * getter(*args, **kwargs)
        raised = lambda getter, *args, **kwargs: 1 + getter(*args, **kwargs)
        with tf.variable_scope('outer') as scope:
            scope.set_custom_getter(doubled)
            with tf.variable_scope('inner', custom_getter=raised):
                return x * tf.get_variable('w', [3])
    """
    assert_op_parity(body, x=(2, 3))


def test_a_template_keeps_the_scope_in_which_it_was_made():
    body = """
        with tf.variable_scope('made'):
            layer = tf.make_template('layer', lambda x: x * tf.get_variable('w', [3]), True)
        assert layer.variable_scope.name.endswith('/made/layer')
        assert layer.variable_scope_name == layer.variable_scope.name + '/'
        with tf.variable_scope('used'):
            return layer(tf.sin(layer(x)))
    """
    assert_op_parity(body, x=(2, 3))


def test_absolute_scopes_leave_the_current_one():
    body = """
        home = tf.get_variable_scope().name
        other = tflib.absolute_variable_scope(home + '/b', reuse=tf.AUTO_REUSE)
        with tf.variable_scope('a'), other:
            w = tf.get_variable('w', [3])
            with tflib.absolute_name_scope(home + '/c'):
                assert tf.get_default_graph().get_name_scope() == home + '/c'
        return x * w
    """
    assert_op_parity(body, x=(2, 3))


def test_the_default_graph_numbers_names_and_finds_variables():
    body = """
        with tf.get_default_graph().as_default() as graph:
            names = [graph.unique_name('a', marks) for marks in (False, True, True, False)]
            assert [name.split('/')[-1] for name in names] == ['a', 'a', 'a_1', 'a_2']
            return x * graph.get_tensor_by_name(tf.get_variable('w', [3]).name)
    """
    assert_op_parity(body, x=(2, 3))


def test_a_component_with_a_loop_and_a_missing_input():
    from recording import record

    body = """
        parts = kwargs['components']
        if 'part' not in parts:
            parts.part = tflib.Network('part', 'part', turns=2)
        assert list(parts.part.trainables) == ['w'] and parts.part.static_kwargs['turns'] == 2
        (y,) = parts.part.get_output_for(x, None, return_as_list=True)
        return y + x
    """
    header = """
        def part(x, shift, turns=1, **kwargs):
            x.set_shape([None, 3])
            shift.set_shape([None, 3])
            w = tf.get_variable('w', [3])
            turn = lambda y: tf.sin(y) * w + shift
            return tf.while_loop(lambda y: True, turn, [x], maximum_iterations=turns)
    """
    pickled, recorded = record(
        op_source(body, header, x=(2, 3)), "build", [(2, 3)], gradients=False
    )
    net = tfutil.load(io.BytesIO(pickled))
    assert_matches(net, recorded)
    # Compiling moves the loop into the parent's graph, where it must still find its variable.
    assert_matches(net.compile(backend=lambda graph, _: graph), recorded)
