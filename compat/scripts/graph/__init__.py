"""A program's graphs and sessions."""
