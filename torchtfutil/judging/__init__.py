"""Comparing pictures through a feature network: metrics and projection."""
