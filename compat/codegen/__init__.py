"""A traced network as Python source that needs only torch."""
