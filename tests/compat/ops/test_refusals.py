"""Calls that are wrong in TensorFlow are errors here too, and say why."""

import pytest
from support import legacy_pickle, op_source

import torchtfutil as tfutil

SHAPE = (2, 4, 4, 2)
HEADER = "ONES = [1, 1, 1, 1]"
WRONG = {
    "tf.sqrt(tf.to_int32(x))": "needs floating-point values",
    "tf.matmul(x, x, transpose_a=True, adjoint_a=True)": "transpose or its adjoint",
    "tf.matmul(x[0, 0, 0], x[0, 0, 0])": "needs matrices",
    "tf.reshape(x[0], [5, 5])": "cannot reshape",
    "tf.transpose(x, [0, 1, 1, 4])": "no permutation|out of range",
    "tf.squeeze(x, [1])": "cannot squeeze",
    "tf.tile(x, [1, 2])": "needs 4 multiples",
    "tf.unstack(x)[0]": "needs num=",
    "tf.split(x, 3, 1)[0]": "cannot split",
    "tf.pad(x, [[1, 1]])": "a pair of widths for each axis",
    "tf.pad(x, [[0, 0]] * 4, 'WRAP')": "not a padding mode",
    "x + tf.ones([3])": "cannot be broadcast",
    "x[0, 0, 0, 0, 0]": "too many indices",
    "x[:, 4]": "out of range",
    "tf.slice(x, [0], [1])": "a beginning and a size",
    "tf.cond(x[0, 0, 0, 0] > 0, lambda: x, lambda: (x, x))": "branches of tf.cond differ",
    "tf.switch_case(tf.constant(0), {0: lambda: x, 2: lambda: x})": "must be numbered",
    "tf.map_fn(tf.sin, x[0, 0, 0, 0])": "cannot take a scalar",
    "tf.nn.conv2d(x, tf.ones([1, 1, 2, 2]), ONES, 'FULL')": "SAME or VALID",
    "tf.nn.conv2d(x, tf.ones([1, 1, 2, 2]), [1, 0, 0, 1], 'SAME')": "must be positive",
    "tf.nn.conv2d(x, tf.ones([6, 6, 2, 2]), ONES, 'VALID')": "does not fit an image",
    "tf.nn.conv2d(x, tf.ones([1, 1, 3, 2]), ONES, 'SAME')": "has 2 channels",
    "tf.nn.conv2d(x, tf.ones([1, 1, 2, 2]), ONES, 'SAME', data_format='HWNC')": "data_format must",
    "tf.nn.pool(x, [2, 2], 'MIN', 'VALID')": "AVG or MAX",
    "tf.nn.dropout(x, 0.5, rate=0.5)": "one of rate and keep_prob",
    "tf.nn.dropout(x, rate=1.5)": "dropout rate must be",
    "tf.nn.embedding_lookup(x, [0.5])": "ids must be integers",
    "tf.nn.fused_batch_norm(x, [1.0, 1], [0.0, 0], is_training=False)[0]": "mean and variance",
    "tf.nn.sparse_softmax_cross_entropy_with_logits(labels=x[..., 0], logits=x)": "be integers",
    "x + tf.constant([1.0, 2, 3], shape=[2])": "does not fit shape",
    "tf.meshgrid([1.0], [2.0], indexing='yx')[0]": "'xy' or 'ij'",
    "tf.random_uniform([2], dtype=tf.int32)": "need maxval",
    "tf.gather(x, [[0]], axis=1, batch_dims=3)": "batch_dims 3 does not fit",
    "tf.gather_nd(x, [[0] * 5])": "do not fit",
    "tf.boolean_mask(x, True)": "cannot be a scalar",
    "tf.sort(x, direction='UP')": "neither 'ASCENDING'",
    "tf.space_to_depth(x, 3)": "does not divide into blocks",
    "tf.einsum('abcd,de->abce', x)": "no equation for 1 input",
    "tf.einsum('ab->a', x)": "does not fit a tensor of rank 4",
    "tf.einsum('abcd->e', x)": "only in its result",
    "tf.norm(x, 3, [1, 2])": "not a norm of matrices",
    "tf.norm(x, 'fro', 1)": "not a norm of vectors",
    "tf.linalg.det(x[0, 0, 0])": "expected matrices",
    "tf.complex(tf.to_int32(x), tf.to_int32(x))": "float32 or float64 parts",
    "tf.signal.fft(tf.to_int32(x))": "cannot take",
    "tf.signal.rfft2d(x, [4])": "needs 2 sizes",
    "tf.image.central_crop(x, 1.5)": "central_fraction must be",
    "tf.image.resize_bilinear(x, [2, 2, 2])": "height and width",
    "tf.image.resize_images(x, [2, 2], 9)": "not a resize method",
    "tf.image.crop_and_resize(x, [[0.0, 0, 1, 1]], [0], [2, 2], 'area')": "bilinear or nearest",
    "tf.gradients(x * x, x, unconnected_gradients='one')[0]": "'none' or 'zero'",
    "tf.gradients(tf.complex(x, x), x)[0]": "needs grad_ys",
    "tf.nest.pack_sequence_as([1, 2], [x])[0]": "structure of 2 values",
    "tf.get_variable('w')": "not fully known",
    "tf.get_variable('w', [None])": "not fully known",
    "tf.variance_scaling_initializer(distribution='cauchy')([2])": "no distribution",
    "tf.assign(x, x)": "only a variable",
    "with tf.variable_scope(None): pass": "needs a name",
    "with tf.control_dependencies([1.5]): pass": "tensors or operations",
    "x.shape.assert_is_fully_defined()": "not fully defined",
    "x.shape.with_rank(3)": "do not agree",
    "x.shape.with_rank_at_least(5)": "at least 5",
    "x.shape.with_rank_at_most(3)": "at most 3",
    "x.shape[1].merge_with(5)": "do not agree",
    "x.shape[4]": "has no axis 4",
    "tf.Dimension(-1)": "not a valid dimension",
}
# TensorFlow takes these. Computing something else in silence would be worse than an error.
UNSUPPORTED = {
    "tf.nn.max_pool(x, [1, 1, 1, 2], [1, 1, 1, 2], 'VALID')": "across the batch or the channels",
    "tf.nn.embedding_lookup([x[0], x[1]], [0])": "several partitions",
    "tf.layers.batch_normalization(x, renorm=True)": "renorm",
    "tf.contrib.layers.batch_norm(x, renorm=True)": "renorm",
    "tf.reduce_sum(x, tf.argmax(x[0, 0, 0]))": "only known at run time",
    "tf.get_variable_scope().set_partitioner(len)": "partitioned variables",
    "tf.get_default_graph().get_tensor_by_name(x.name)": "which is no variable",
}


def source(body):
    return op_source(f"{body}\nreturn x", HEADER, x=SHAPE)


@pytest.mark.parametrize("body", WRONG)
def test_what_tensorflow_refuses(body):
    from real_tensorflow import library, v1

    build = library.execute(source(body), v1)["build"]
    with v1.Graph().as_default():
        x = v1.placeholder("float32")
        with pytest.raises(Exception) as refusal:
            build(x)
    assert not refusal.errisinstance((NameError, ImportError))  # which would be the test's fault
    with pytest.raises(tfutil.Error, match=WRONG[body]):
        tfutil.load(legacy_pickle(source(body)))


@pytest.mark.parametrize("body", UNSUPPORTED)
def test_what_is_not_supported(body):
    with pytest.raises(tfutil.Error, match=f"{UNSUPPORTED[body]}.*not supported"):
        tfutil.load(legacy_pickle(source(body)))
