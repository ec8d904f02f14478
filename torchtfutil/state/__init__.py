"""What TensorFlow kept in its default graph and session: variables, scopes and summaries."""
