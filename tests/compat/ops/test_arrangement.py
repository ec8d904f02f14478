import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from support import assert_op_parity, legacy_pickle, op_source, randn

import torchtfutil as tfutil


@pytest.mark.parametrize(
    "body",
    [
        "tf.reshape(x, [-1, 5, 3]), tf.reshape(x, [tf.shape(x)[0], x.shape[1] * 5])",
        "tf.reshape(x[:, :0], [-1, 0, 5])[:2]",
        "tf.transpose(x, [0, 2, 1]), tf.transpose(tf.transpose(x))",
        "tf.expand_dims(x, -1), tf.squeeze(x[:, :1], 1), tf.squeeze(x[0, :1]) + x",
        "tf.tile(x, [1, 2, 3]), tf.tile(x[0][None], [tf.shape(x)[0], 1, 1])",
        "tf.broadcast_to(x[:, :1], [tf.shape(x)[0], 4, 5])",
        "tf.concat([x, 2 * x[:, :1]], -2), tf.concat([x], 0), tf.stack([x, -x], 2)",
        "tuple(tf.unstack(x, axis=1))",
        "tuple(tf.split(x, 3, 1)) + tuple(tf.split(x, [1, -1, 2], 2))",
        "tf.pad(x, [[0, 0], [1, 2], [3, 0]], constant_values=1.5)",
        "tf.pad(x, [[0, 0], [1, 2], [3, 0]], 'REFLECT')",
        "tf.pad(x, np.array([[0, 0], [3, 2], [0, 5]]), mode='symmetric')",
        "x[:, 1], x[..., -2:], x[:, ::-1, 3:0:-2], x[:, None, ::2, tf.newaxis], x[::-1]",
        "x + x[tf.shape(x)[0] - 1], x[:, tf.argmax(x[0, :, 0], output_type='int32')]",
        "tf.slice(x, [0, 1, 2], [-1, 2, -1]), tf.reverse(x, [1, -1])",
        "x * tf.cast(tf.shape(x)[0] * 2 // 3 + tf.reduce_prod(tf.shape(x)), x.dtype)",
        "tf.zeros_like(x), tf.ones_like(x, 'int32'), tf.fill([tf.shape(x)[0], 2], x[0, 0, 0])",
        "x + tf.constant([1.0, 2.0], shape=[3, 5]), x + tf.constant(2, 'float32', [5])",
        "x + tf.zeros([3, 1]) + tf.ones(x.shape[1:]) + tf.convert_to_tensor([[x[0, 0, 0]]])",
        "tf.range(tf.shape(x)[0]), x + tf.range(1, 2, 0.2), x + tf.to_float(tf.range(9, 0, -2))",
        "tf.one_hot(tf.to_int32(x * 2), 3), tf.one_hot(tf.argmax(x, 1), 4, 2, -1, axis=1)",
    ],
)
def test_matches_tensorflow(body):
    assert_op_parity(body, x=(2, 3, 5))


def test_shape_vectors_can_be_sliced_and_joined():
    body = """
        y = tf.ones(tf.concat([tf.shape(x)[:1], [2] * tf.shape(x)[-1:]], 0))
        y.set_shape([None, 10])
        return y
    """
    assert_op_parity(body, x=(2, 3, 5))


def test_dimensions_behave_as_in_tensorflow_1():
    body = """
        n, h, w = x.shape
        if kwargs.get('is_template_graph'):
            assert n.value is (n * 2).value is (n == 2) is None and not x.shape.is_fully_defined()
        facts = [h == 3, h < w, 7 - h]
        facts += [w // 2, 2 * h, w % h, np.prod(x.shape[1:]), len(x.shape), x.shape.ndims]
        facts += [x.shape[1:] == [3, 5], x.shape[1:].num_elements()]
        facts += [x.dtype == 'float32', x.dtype == np.float32, x.dtype != tf.float16]
        return x[:, :1, 0] * [int(fact) for fact in facts]
    """
    assert_op_parity(body, x=(2, 3, 5))


@given(st.data(), hnp.array_shapes(min_dims=1, max_dims=3, max_side=5))
def test_indexing_agrees_with_numpy(data, shape):
    index = data.draw(hnp.basic_indices(shape, allow_newaxis=True))
    index = index if isinstance(index, tuple) else (index,)
    source = op_source(f"x[(slice(None),) + {index!r}]", x=(1, *shape))
    net, x = tfutil.load(legacy_pickle(source)), randn(2, *shape)
    expected = x[(slice(None), *index)]
    assert net.output_shape == [None, *expected.shape[1:]]
    np.testing.assert_array_equal(net.run(x), expected)
