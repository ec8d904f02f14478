"""TensorFlow's and Python's file formats, read as inert data."""
