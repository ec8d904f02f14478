"""The parts of TensorFlow that are made for neural networks: tf.nn, tf.layers and tf.image."""

from torchtfutil.compat.ops.neural import (  # noqa: F401  (importing registers the operations)
    collections,
    connections,
    cross_entropy,
    normalization,
    reporting,
    resizing,
    tflib,
    updates,
    volumes,
    windows,
    plain_layers,
    slim_layers,
    slim_norms,
)
