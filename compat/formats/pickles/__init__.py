"""Reading legacy pickles without running them."""
