"""Stored TensorFlow 1 source as networks."""
