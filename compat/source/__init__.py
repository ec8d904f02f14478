"""Running stored TensorFlow 1 source under the guard."""
