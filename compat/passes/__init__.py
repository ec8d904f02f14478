"""Rewrites of traced graphs that keep their results. They match structure, never names."""
