"""Everything that knows TensorFlow's formats and API. Internal: use `torchtfutil.load`."""
