"""TensorFlow's graph files as networks."""
