"""Compiling and running traced graphs, and the `nn.Module` around them."""
