"""`tf.train` and `tf.summary`."""
