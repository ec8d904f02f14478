"""Sets of real images with their labels, fitted to a network."""
