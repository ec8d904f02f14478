"""Networks on the parts of TensorFlow 1.15 that tensorflow-cpu lacks, or has changed."""

import tensorflow as tf


def _after_updates(*outputs):
    here = tf.get_default_graph().get_name_scope().split("/")[0]
    with tf.control_dependencies(tf.get_collection(tf.GraphKeys.UPDATE_OPS, here + "/")):
        return tuple(tf.identity(y) for y in outputs)


def layers(x, is_training=False, **kwargs):
    x.set_shape([None, 6, 6, 4])
    y = tf.layers.conv2d(x, 4, 3, padding="same", activation=tf.tanh)
    y = tf.layers.batch_normalization(y, momentum=0.5, epsilon=2.0, training=is_training)
    with tf.variable_scope("inner"):
        y = tf.layers.conv2d(y, 4, 1, use_bias=False, activation="tanh")
    y = tf.layers.conv2d(y, 4, (1, 2), padding="SAME", dilation_rate=2, trainable=False)
    y = tf.layers.conv2d_transpose(tf.layers.max_pooling2d(y, 2, 2), 3, 3, 2)
    y = tf.layers.separable_conv2d(tf.tanh(y), 2, 2, depth_multiplier=2, name="split")
    y = tf.layers.average_pooling2d(y, 3, 3, "same")
    row = tf.layers.conv1d(y[:, 0], 2, 2, padding="same")
    y = tf.layers.dense(tf.layers.flatten(y, data_format="channels_first"), 8)
    y = tf.layers.dense(tf.layers.dense(tf.tanh(y), 8), 8, reuse=True)
    shared = tf.layers.Dense(8, tf.tanh, name="dense")
    y = tf.layers.dropout(shared(shared.apply(y))) + tf.reduce_sum(shared.kernel)
    is_on = tf.logical_and(tf.reduce_max(x) > 0, is_training)
    y = tf.layers.batch_normalization(y, scale=False, epsilon=2.0, training=is_on)
    return _after_updates(y, row)


def slim(x, is_training=False, **kwargs):
    x.set_shape([None, 6, 6, 4])
    slim, norm = tf.contrib.slim, {"is_training": is_training, "decay": 0.5, "epsilon": 2.0}
    with slim.arg_scope([slim.conv2d, slim.fully_connected], activation_fn=tf.tanh):
        y = slim.conv2d(x, 4, 3, normalizer_fn=slim.batch_norm, normalizer_params=norm)
        y = slim.repeat(y, 2, slim.conv2d, 4, 1)
        y = slim.batch_norm(y, scale=True, **norm)
        y = slim.batch_norm(y, scale=True, updates_collections=None, **norm)
        y = slim.batch_norm(y, fused=False, updates_collections=None, data_format="NCHW", **norm)
        y = tf.contrib.layers.instance_norm(y, epsilon=0.1) + tf.contrib.layers.layer_norm(x)
        y += tf.contrib.layers.group_norm(x, 2) + slim.instance_norm(x, data_format="NCHW")
        y = slim.conv2d_transpose(slim.avg_pool2d(y, 2), 2, 2, 2, activation_fn=tf.tanh)
        y = slim.separable_conv2d(y, None, 2, 2, activation_fn=None)
        y = slim.stack(slim.flatten(slim.max_pool2d(y, 3)) / 4, slim.fully_connected, [3, 2])
        y = slim.batch_norm(slim.dropout(y, is_training=False), scale=True, **norm)
    return _after_updates(slim.unit_norm(y, 1))


def keras(x, **kwargs):
    x.set_shape([None, 6, 6, 4])
    k = tf.keras.layers
    y = x
    for layer in (
        k.Conv2D(3, 3, activation="tanh", kernel_initializer="he_normal"),
        k.UpSampling2D((2, 1)),
        k.ZeroPadding2D(((0, 1), (2, 1))),
        k.DepthwiseConv2D(2),
        k.BatchNormalization(epsilon=2.0),
        k.LeakyReLU(),
        k.UpSampling2D(2, "channels_first", "bilinear"),
        k.Cropping2D((1, 2)),
        k.Conv2DTranspose(2, 3, 2, "same", output_padding=1),
        k.ReLU(1.5, 0.1, 0.2),
        k.MaxPool2D(),
        k.LayerNormalization(epsilon=0.1),
        k.Conv2D(2, 1),
        k.Reshape([-1, 4]),
        k.Conv1D(3, 2, padding="causal"),
        k.ELU(0.5),
        k.GlobalAveragePooling1D(),
        k.Dense(2, name="head"),
    ):
        y = layer(y)
    return y + tf.Variable([1.0, 2.0]) * tf.Variable(0.5, name="gain")
