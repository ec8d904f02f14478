"""TensorFlow's checkpoint formats, and the array files that stand in for them."""
