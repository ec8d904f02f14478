"""The parts of TensorFlow that are made for neural networks: tf.nn, tf.layers and tf.image."""
