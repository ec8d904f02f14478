"""Opening and writing the files that hold networks."""
