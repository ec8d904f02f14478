"""A TensorFlow 1 discriminator that has a `lod`, so that training grows it."""

import tensorflow as tf


def discriminator(images_in, **_):
    images_in.set_shape([None, 3, 8, 12])
    lod = tf.get_variable("lod", initializer=0.0, trainable=False)
    features = tf.reshape(images_in, [-1, 288]) @ tf.get_variable("weight", [288, 4])
    return tf.reduce_sum(tf.tanh(features), axis=1) / (1 + lod)
