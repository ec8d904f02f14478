"""Help with a port: a module of the user's own that is to compute what a legacy network does."""
