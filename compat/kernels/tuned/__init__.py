"""The kernels that the passes put into graphs."""
