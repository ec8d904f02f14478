"""`tf.data`, queues, records and strings."""
