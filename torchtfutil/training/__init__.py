"""`Optimizer`, and what keeps the ranks of a run alike."""
