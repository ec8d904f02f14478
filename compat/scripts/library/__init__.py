"""`dnnlib` and `tfutil` for programs."""
