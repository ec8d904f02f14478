"""Symbolic tensors, and the torch.fx graphs that they record."""
