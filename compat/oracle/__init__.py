"""Real TensorFlow, as `verify` and the tests use it. Nothing else may import this package.

`overlay`, `cuda_ops` and `library` also run under TensorFlow 1.15, in Python 3.7 and without
torch, so they import each other by relative names and nothing else of ours.
"""
