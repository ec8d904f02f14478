"""The parts of TensorFlow that are made for neural networks: tf.nn, tf.layers and tf.image."""

from torchtfutil.compat.ops.neural import (  # noqa: F401  (importing registers the operations)
    collections,
    connections,
    cross_entropy,
    normalization,
    pictures,
    plain_layers,
    resizes,
    slim_layers,
    slim_norms,
    tf_summaries,
    tflib,
    updates,
    volumes,
    windows,
)
